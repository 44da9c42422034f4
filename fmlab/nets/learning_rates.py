"""The peak learning rate of each network under the fast recipe."""

import math
from typing import Any


def choose_fast_lr(net: dict[str, Any], steps: int, batch_size: int) -> float:
    """Measured on small networks and short runs, and lowered as the square root of each departure from them."""
    if net["type"] == "diffusers":
        return 4e-4
    if net["type"] in ("unet", "transformer"):
        widest = net["width"] * (max(net.get("multipliers", [2])) if net["type"] == "unet" else 1)
        shares = (64 / widest, 2000 / steps, batch_size / 32)
        return float(f"{1e-2 * math.prod(min(1, share) for share in shares) ** 0.5:.2g}")
    return float(f"{(3e-3 if net['type'] == 'own' else 1e-2) * math.sqrt(min(1, 6000 / steps)):.2g}")
