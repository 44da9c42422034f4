"""torchcfm's U-Net in the shape of a preset: its training step and its sampler, as its own examples write them."""

import copy

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.measure import build_torchcfm_unet
from fmlab import UNet
from fmlab.config.presets import PRESETS
from fmlab.runtime.devices import select_device


def draw_images(preset: str) -> np.ndarray:
    size = PRESETS[preset].size
    return np.random.default_rng(0).integers(0, 256, (1024, size, size, 3), dtype=np.uint8)


def count_forward_flops(preset: str) -> float:
    size = PRESETS[preset].size
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        UNet(**PRESETS[preset].net)(torch.zeros(1), torch.zeros(1, 3, size, size))
    return counter.get_total_flops()


class Peer:
    """Under bf16 autocast on a GPU, and in float32 on a CPU."""

    def __init__(self, preset: str, *, compiled: bool = False) -> None:
        shape = PRESETS[preset]
        light = shape.net.get("light", False)
        options = {"num_head_channels": 64, "use_scale_shift_norm": not light, "resblock_updown": not light}
        attention = [shape.size // side for side in shape.attention_at]
        arguments = (shape.size, 3, shape.width, 3, shape.blocks, attention, shape.net.get("dropout", 0))
        self.device = select_device()
        self.net = build_torchcfm_unet(*arguments, shape.multipliers, **options).to(self.device)
        self.ema_net = copy.deepcopy(self.net).eval().requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.net.parameters(), 1e-4)
        images = torch.from_numpy(draw_images(preset)).to(self.device)
        self.data = images.permute(0, 3, 1, 2).contiguous() / 127.5 - 1
        torch.backends.cudnn.benchmark = True
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda")
        self.call_net = autocast(torch.compile(self.net) if compiled else self.net)
        self.call_ema_net = autocast(self.ema_net)

    def run_training_step(self, batch_size: int) -> None:
        """With Adam, clipping and an EMA."""
        x1 = self.data[torch.randint(len(self.data), (batch_size,), device=self.device)]
        x0 = torch.randn_like(x1)
        t = torch.rand(batch_size, device=self.device)
        (self.call_net(t, torch.lerp(x0, x1, t[:, None, None, None])) - (x1 - x0)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(self.net.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for averaged, weight in zip(self.ema_net.parameters(), self.net.parameters(), strict=True):
            averaged.lerp_(weight.detach(), 1e-4)

    @torch.no_grad()
    def sample_batch(self, batch_size: int, nfe: int) -> Tensor:
        """By Euler's method."""
        x = torch.randn(batch_size, *self.data.shape[1:], device=self.device)
        for step in range(nfe):
            x = x + self.call_ema_net(x.new_full((batch_size,), step / nfe), x) / nfe
        return (x * 127.5 + 128).clamp(0, 255).byte().cpu()
