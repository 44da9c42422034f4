"""How work runs on a device: precision, kernels and CUDA graphs."""
