"""How close each image is to its original, for super-resolution. Images are (N, H, W, C) in [0, 255]."""

import numpy as np
import torch
import torch.nn.functional as F


def compute_psnr(images: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Decibels per image. The error is at least that of rounding, so that a perfect copy stays finite."""
    error = np.square(images.astype(np.float64) - originals).mean((1, 2, 3))
    return np.asarray(10 * np.log10(255**2 / np.maximum(error, 1 / 12)))


def compute_ssim(images: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Wang et al.'s (2004) index per image: an 11-pixel Gaussian window of width 1.5, averaged over channels."""
    x, y = (torch.tensor(array, dtype=torch.float64).permute(0, 3, 1, 2) for array in (images, originals))
    radius = min(5, (min(x.shape[2:]) - 1) // 2)
    bell = torch.exp(-(torch.arange(-radius, radius + 1).double() ** 2) / (2 * 1.5**2))
    window = (torch.outer(bell, bell) / bell.sum() ** 2).expand(x.shape[1], 1, -1, -1)
    mx, my, xx, yy, xy = (F.conv2d(value, window, groups=x.shape[1]) for value in (x, y, x * x, y * y, x * y))
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    index = (2 * mx * my + c1) * (2 * (xy - mx * my) + c2) / ((mx**2 + my**2 + c1) * (xx - mx**2 + yy - my**2 + c2))
    return index.mean((1, 2, 3)).numpy()
