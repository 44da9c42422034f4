import errno
import hashlib
import os
import sys
import time
import warnings
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

import fmlab
from fmlab.runs.run import Run

ROOT = Path(__file__).parents[1]
PROGRAMS = Path(sys.executable).parent
TINY = {"width": 8, "multipliers": [1, 2]}
on_cpu_only = pytest.mark.skipif("config.getoption('--device') != 'cpu'", reason="bit-exactness is promised on the CPU")


def draw_noise_images(n, size=8, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (n, size, size, channels), dtype=np.uint8)


def write_photo_directory(directory, n=5, size=(20, 16)):
    directory.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(draw_noise_images(n, seed=len(directory.name))):
        Image.fromarray(pixels).resize(size).save(directory / f"{number:04d}.png")
    return directory


def perturb_weights(net):
    """A zero output layer would make most tests vacuous."""
    source = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in net.parameters():
            weight += 0.1 * torch.randn(weight.shape, generator=source)
    return net


def read_weights(run):
    state = Run(run).read_newest_checkpoint()
    return torch.cat([value.flatten() for kind in ("net", "average") for value in state[kind].values()])


def read_losses(run):
    return [(line["step"], line["loss"], line["held_out"]) for line in Run(run).log()]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def read_files(directory):
    """The content of every file by relative path, except lock files."""
    paths = (path for path in directory.rglob("*") if path.is_file() and not path.name.startswith(".lock"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@cache
def _install_write_guard():
    """Returns the list of protected directories. An audit hook cannot be removed, so there is only one."""
    directories = []

    def deny_writes(event, arguments):
        if not directories or event not in ("open", "os.mkdir", "os.rename", "os.remove"):
            return
        is_write = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        path = Path(os.fsdecode(arguments[0])) if is_write and not isinstance(arguments[0], int) else None
        if path and any(map(path.is_relative_to, directories)):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))

    sys.addaudithook(deny_writes)
    return directories


@contextmanager
def simulate_read_only(directory):
    """chmod would not restrict root, and tests often run as root."""
    _install_write_guard().append(directory)
    try:
        yield
    finally:
        _install_write_guard().remove(directory)


def write_random_inception_weights(directory):
    """Seeded weights for FID's Inception, in a file named by its hash. Set `inception.WEIGHTS_URL` to its URI."""
    from cleanfid import inception_pytorch

    with (
        patch.object(inception_pytorch, "load_state_dict_from_url"),
        patch.object(torch.nn.Module, "load_state_dict"),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        model = inception_pytorch.fid_inception_v3()
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(module.weight)  # under the default, features ignore the image
    torch.save(model.state_dict(), path := directory / "inception.pth")
    return path.rename(directory / f"inception-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")


class CosinePath(fmlab.GaussianPath):
    def schedule(self, t):
        return torch.sin(torch.pi / 2 * t), torch.cos(torch.pi / 2 * t)
