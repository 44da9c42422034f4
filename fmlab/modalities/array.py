"""Series, fields, volumes and latents: a convolutional network around a stationary Gaussian."""

import math
from typing import Any

import numpy as np
import torch

from fmlab.codecs import Channels, as_array
from fmlab.codecs.spectrum import compute_band_power, expand_bands, to_spatial_spectrum
from fmlab.config.presets import SIZES
from fmlab.config.settings import Settings
from fmlab.datasets import Dataset
from fmlab.datasets.arrays import build_array_dataset
from fmlab.messages import describe_unknown_name
from fmlab.modalities.base import Defaults, FeatureExtractor, Modality
from fmlab.modalities.transformer import configure_transformer, needs_data_prediction, requests_transformer
from fmlab.objectives.preconditioning import GaussianSkip
from fmlab.runtime.randomness import Purpose, draw_rows

MAX_FITTED_VALUES = 2**23
PRIOR_EXAMPLE_COUNT = 10  # a frequency's variance leans towards its band's, as if by this many examples
MIN_VARIANCE = 1e-8
MAX_FEATURE_CHANNELS = 32


def _build_spectral_features(codec: Channels, device: torch.device) -> FeatureExtractor:
    """Per channel: log power by half-octave, and the mean, skewness and kurtosis, which a spectrum cannot show."""

    def compute_features(packed: np.ndarray) -> np.ndarray:
        x = torch.tensor(packed, dtype=torch.float32)
        values = x.flatten(2)
        mean = values.mean(2, keepdim=True)
        standard = (values - mean) / (values.std(2, correction=0, keepdim=True) + 1e-6)
        moments = [mean, standard.pow(3).mean(2, keepdim=True), standard.pow(4).mean(2, keepdim=True).log1p()]
        features = torch.cat([(compute_band_power(x) + MIN_VARIANCE).log10(), *moments], dim=2)
        pooled = torch.nn.functional.adaptive_avg_pool1d(features.mT, min(codec.shape[0], MAX_FEATURE_CHANNELS))
        return pooled.flatten(1).numpy()

    return compute_features


class ArrayModality(Modality):
    feature_extractors = {"spectra": _build_spectral_features}

    def build_dataset(self, name: str, data: Any, labels: Any) -> Dataset:
        return build_array_dataset(name, as_array(data), labels)

    def choose_defaults(
        self, request: dict[str, Any], data: Dataset, device: torch.device, rank_count: int
    ) -> Defaults:
        if "upscale" in request or request.get("flip"):
            raise ValueError(f"upscale and flip are for images, but {data.name} was read as arrays.")
        on_cpu = device.type == "cpu"
        named = None if requests_transformer(request) else request.get("net")
        size_name = named if isinstance(named, str) else "tiny" if on_cpu else "medium"
        if size_name not in SIZES:
            raise ValueError(describe_unknown_name("net", size_name, [*SIZES, "transformer"]))
        size = SIZES[size_name]
        channels, *sizes = data.units.shape
        width = max(size.width // (1 if len(sizes) == 1 else 2), 8 * math.ceil(channels / 4))
        levels = max(1, math.ceil(math.log2(max(sizes) / 8)) + 1)  # down to 8 values a side, or fewer
        net = {"channels": channels, "rank": len(sizes), "width": width, "levels": levels, "blocks": size.blocks}
        record = configure_transformer(data.units.shape, size_name) if requests_transformer(request) else None
        return Defaults(record or {"type": "array", **net}, size.batch_size, steps=2000 if on_cpu else 20_000)

    def fit_preconditioning(self, data: Dataset, settings: Settings) -> GaussianSkip:
        shape = data.units.shape
        packed = torch.from_numpy(data.train.some(max(16, MAX_FITTED_VALUES // math.prod(shape))).rows)
        x = data.units.encode(packed, draw_rows(0, Purpose.DEQUANTISE, range(len(packed)), shape))
        spectrum = to_spatial_spectrum(x)
        mean = spectrum.mean(0, keepdim=True)
        mean *= mean.square() > 9 * spectrum.var(0) / len(x)  # only what lies 3 standard errors from 0
        mean = to_spatial_spectrum(mean, inverse=True)
        band_variance = expand_bands(compute_band_power(x - mean).mean(0), shape[1:])
        total = to_spatial_spectrum(x - mean).square().sum(0) + PRIOR_EXAMPLE_COUNT * band_variance
        variance = (total / (len(x) + PRIOR_EXAMPLE_COUNT)).clamp(min=MIN_VARIANCE)
        return GaussianSkip(
            mean[0], variance, separate_channels=True, predicts_data=needs_data_prediction(settings.net)
        )
