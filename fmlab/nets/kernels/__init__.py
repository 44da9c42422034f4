"""The operations between a U-Net's convolutions: `reference` in torch, and `fused` in Triton."""
