"""FID's Inception network and published statistics, in clean-fid's `legacy_pytorch` mode."""

import hashlib
import socket
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from http.client import HTTPException
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fmlab.files import hold_lock, home, is_intact_archive, make_writable_directory
from fmlab.runtime.backends import override_attribute

MODE = "legacy_pytorch"
INPUT_SIZE = (299, 299)
WEIGHTS_URL = (
    "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/pt_inception-2015-12-05-6726825d.pth"
)
CIFAR10_STATISTICS_URL = f"https://www.cs.cmu.edu/~clean-fid/stats/cifar10_{MODE}_train_32.npz"
DOWNLOAD_TIMEOUT_SECONDS = 30


def get_weights_hash() -> str:
    """The SHA-256 prefix, which by torch.hub's convention ends the file's name."""
    return Path(WEIGHTS_URL).stem.rpartition("-")[2]


def _has_hash(path: Path, hash_prefix: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(hash_prefix)


def _download(url: str, path: Path, hash_prefix: str | None) -> None:
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(DOWNLOAD_TIMEOUT_SECONDS)  # torch.hub has no timeout of its own
    try:
        torch.hub.download_url_to_file(url, str(path), hash_prefix, progress=False)
        if not hash_prefix and not is_intact_archive(path):
            path.unlink()
            raise OSError("the archive is truncated or damaged")
    except (OSError, RuntimeError, HTTPException) as error:
        raise OSError(
            f"Could not download {url} ({error}). Download it elsewhere and save it as {path}, "
            "or pass features='dinov2', or features='random', which needs no download."
        ) from error
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _fetch_file(url: str, hash_prefix: str | None = None) -> Path:
    """The local copy of `url`, verified on every use: by `hash_prefix`, or else by its zip CRCs."""
    path = home() / "data" / "inception" / url.rpartition("/")[2]
    is_writable = make_writable_directory(path.parent)
    # One rank downloads. The lookup is inside the lock because NFS caches failed lookups.
    with hold_lock(path.parent / ".lock", f"downloading {path.name}") if is_writable else nullcontext():
        if not path.exists():
            _download(url, path, hash_prefix)
    if not (_has_hash(path, hash_prefix) if hash_prefix else is_intact_archive(path)):
        problem = f"its SHA-256 does not start with {hash_prefix}" if hash_prefix else "it is not an intact archive"
        raise OSError(f"{path} is not the published file: {problem}. Replace it with {url}.")
    return path


def load_inception(device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function from (N, 3, H, W) floats in [0, 255] on `device` to (N, 2048) features."""
    weights = torch.load(_fetch_file(WEIGHTS_URL, get_weights_hash()), map_location="cpu", weights_only=True)
    from cleanfid import inception_pytorch

    # The constructor accepts no weights, and would download them with no hash check. It also draws initial ones.
    with (
        override_attribute(inception_pytorch, "load_state_dict_from_url", lambda *_, **__: weights),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore", category=UserWarning),  # it passes torchvision a deprecated argument
    ):
        model = inception_pytorch.InceptionV3(resize_input=False).to(device).eval()

    def compute_features(images: Tensor) -> Tensor:
        # clean-fid's resizer for this mode, batched. Its own takes one image on the CPU, and silences all warnings.
        resized = F.interpolate(images, size=INPUT_SIZE, mode="bilinear", align_corners=False).clamp(0, 255)
        return model(resized / 255)[0].flatten(1)

    return compute_features


def load_cifar10_statistics() -> tuple[np.ndarray, np.ndarray]:
    """The mean and covariance of the features of its 50,000 training images."""
    with np.load(_fetch_file(CIFAR10_STATISTICS_URL)) as statistics:
        return statistics["mu"].astype(np.float64), statistics["sigma"].astype(np.float64)
