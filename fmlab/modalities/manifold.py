"""Locations on the sphere and angles on a torus: geodesic paths from the uniform distribution."""

from typing import Any

import numpy as np
import torch

from fmlab.codecs.angles import ManifoldCodec, SphereCoordinates, TorusAngles
from fmlab.config.settings import Settings
from fmlab.datasets import Dataset
from fmlab.datasets.angles import build_manifold_dataset
from fmlab.flows.geodesic import GeodesicDynamics
from fmlab.modalities.base import Defaults, Modality
from fmlab.objectives.geodesic import GeodesicObjective, LogarithmicTime
from fmlab.objectives.methods import Method

WAVE_COUNT = 96
MAX_STEPS = 3000


def _check_request(request: dict[str, Any], data: Dataset) -> None:
    needs_gaussian_path = {
        "method": request["method"]["name"] != "fm-ot",
        "coupling": request.get("coupling", "independent") != "independent",
        "skip": request.get("skip") and "init" not in request,
        "reflow": "reflow" in request,
    }
    modality = f"modality={data.units.modality!r}"
    for name in filter(needs_gaussian_path.get, needs_gaussian_path):
        raise ValueError(f"{name} is for Gaussian paths, and {modality} follows geodesics from uniform noise. Omit it.")
    for name in filter(request.get, ("preset", "upscale", "flip")):
        raise ValueError(f"{name} is for images, so it cannot be combined with {modality}.")
    if isinstance(request.get("net"), str):
        raise ValueError(f"Named sizes of net are for images. With {modality}, pass a dict such as {{'width': 128}}.")


class ManifoldModality(Modality):
    draw_group_size = 4096
    early_stopping_row_count = 8192
    cpu_likelihood_row_count = 2000
    caches_features = False
    named_sources = ("uniform",)

    codec_type: type[ManifoldCodec]

    def build_dataset(self, name: str, data: Any, labels: Any) -> Dataset:
        return build_manifold_dataset(name, data, labels, self.codec_type)

    def choose_defaults(
        self, request: dict[str, Any], data: Dataset, device: torch.device, rank_count: int
    ) -> Defaults:
        _check_request(request, data)
        codec = data.units
        assert isinstance(codec, ManifoldCodec)
        (dim,) = codec.shape
        row_count = len(data.train)
        is_torus = isinstance(codec, TorusAngles)
        is_surface = dim <= 2 or not is_torus
        net = {
            "type": "manifold",
            "dim": dim,
            "periodic": is_torus,
            "width": max(64, 2 * dim),
            # In more dimensions rows lie far apart, and each wave is a way to memorise them.
            "fourier": WAVE_COUNT if is_surface else min(WAVE_COUNT, row_count // 1000),
            "max_frequency": 4 / codec.resolution,
        }
        steps = min(MAX_STEPS, max(300 if is_surface else 1200, row_count * 3 // 10))
        # The held-out loss rises before the likelihood stops improving, so it stops only runs that can memorise.
        is_long = "minutes" in request or request.get("steps", steps) > 2 * steps
        stops_early = is_long or row_count < 1000 or not is_surface
        return Defaults(net, 1024 if row_count >= 4000 else 256, steps, stops_early=stops_early, lr_scale=2.0)

    def get_method_name(self, settings: Settings) -> str:
        return "geodesic"

    def build_objective(self, codec: ManifoldCodec, method: Method, settings: Settings) -> GeodesicObjective:
        return GeodesicObjective(codec.manifold, LogarithmicTime(codec.resolution / 4))

    def build_dynamics(self, codec: ManifoldCodec, method: Method, settings: Settings) -> GeodesicDynamics:
        objective = self.build_objective(codec, method, settings)
        return GeodesicDynamics(codec, objective.t_span, objective.manifold, objective.time)

    def fit_preconditioning(self, data: Dataset, settings: Settings) -> None:
        return None


class SphereModality(ManifoldModality):
    codec_type = SphereCoordinates


def _embed_angles(packed: np.ndarray) -> np.ndarray:
    return np.concatenate([np.cos(packed), np.sin(packed)], axis=1, dtype=np.float32)


class TorusModality(ManifoldModality):
    codec_type = TorusAngles
    feature_extractors = {"values": lambda codec, device: _embed_angles}  # distances must not see the seam at ±π
