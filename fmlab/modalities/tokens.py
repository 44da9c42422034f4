"""Token sequences: a transformer, trained by discrete flow matching."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from fmlab.codecs.tokens import Tokens
from fmlab.config.settings import Settings
from fmlab.config.types import NetRecord
from fmlab.datasets import Dataset, table_files
from fmlab.datasets.tokens import build_token_dataset, read_text_lines
from fmlab.flows.discrete import DiscreteDynamics
from fmlab.modalities.base import Defaults, FeatureExtractor, Modality
from fmlab.modalities.transformer import NET_TYPE, configure_transformer
from fmlab.nets import Transformer
from fmlab.objectives.discrete import SOURCES, DiscreteObjective
from fmlab.objectives.methods import Method

NGRAM_ORDERS = 3
FEATURES_PER_ORDER = 32
CPU_BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 16_384
STRUCTURED_SUFFIXES = {*table_files.SUFFIXES, ".npy", ".npz"} - {".txt"}
MEANINGLESS_SETTINGS = {
    "preset": "presets are for images",
    "upscale": "it is for images",
    "flip": "it is for images",
    "skip": "it fits a Gaussian to real values",
    "reflow": "it needs a deterministic map from noise to data",
}


def _build_ngram_features(codec: Tokens, device: torch.device) -> FeatureExtractor:
    """Random projections of a sequence's counts of 1-, 2- and 3-grams: each n-gram is a product of sign vectors."""
    shape = (NGRAM_ORDERS, codec.vocabulary_size, FEATURES_PER_ORDER)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), shape)

    def compute_features(packed: np.ndarray) -> np.ndarray:
        ngrams = signs[0][packed]
        counts = [ngrams.sum(1)]
        for offset in range(1, NGRAM_ORDERS):
            ngrams = ngrams[:, :-1] * signs[offset][packed[:, offset:]]
            counts.append(ngrams.sum(1))
        return np.concatenate(counts, axis=1, dtype=np.float32) / np.float32(packed.shape[1] ** 0.5)

    return compute_features


def _check_request(request: dict[str, Any]) -> None:
    for name, reason in MEANINGLESS_SETTINGS.items():
        if request.get(name) and not (name == "skip" and "init" in request):  # init passes on the recipe's
            raise ValueError(f"{name} has no meaning for tokens: {reason}.")
    if request.get("coupling", "independent") != "independent":
        raise ValueError("coupling has no meaning for tokens: it pairs examples by their Euclidean distance.")
    if request["method"]["name"] != "fm-ot":
        raise ValueError("method has no meaning for tokens, which follow the mixture path. Choose its source instead.")


def _check_net(requested: Any, default: NetRecord) -> None:
    """A transformer that the user built, or that `init` brings, must suit the vocabulary and the source."""
    record = requested.config if isinstance(requested, Transformer) else requested
    if not isinstance(record, dict) or record.get("type") == "own":
        return
    if record.get("type", NET_TYPE) != NET_TYPE:
        raise ValueError(f"Tokens need the transformer or a module of your own, not a net of type {record['type']!r}.")
    for name in ("vocabulary_size", "extra_tokens"):
        if record.get(name, default[name]) != default[name]:
            raise ValueError(
                f"The net has {name}={record[name]}, but this data and source need {default[name]}. "
                "With init, pass the source that its flow was trained with."
            )


class TokenModality(Modality):
    draw_group_size = 4096
    early_stopping_row_count = 256
    cpu_likelihood_row_count = 256
    named_sources = tuple(SOURCES)
    feature_extractors = {"ngrams": _build_ngram_features}

    def read_file(self, path: Path) -> Any:
        return None if path.suffix.lower() in STRUCTURED_SUFFIXES else read_text_lines(path)

    def build_dataset(self, name: str, data: Any, labels: Any) -> Dataset:
        return build_token_dataset(name, data, labels)

    def choose_defaults(
        self, request: dict[str, Any], data: Dataset, device: torch.device, rank_count: int
    ) -> Defaults:
        _check_request(request)
        assert isinstance(data.units, Tokens)
        is_cpu = device.type == "cpu"
        size_name = request.get("net")
        if not isinstance(size_name, str) or size_name == NET_TYPE:
            size_name = "tiny" if is_cpu else "medium"
        objective = self._create_objective(data.units, request.get("source"))
        net = configure_transformer(
            data.units.shape, size_name, vocabulary_size=objective.vocabulary_size, extra_tokens=objective.extra_tokens
        )
        _check_net(request.get("net"), net)
        batch_size = min(max((CPU_BATCH_TOKENS if is_cpu else GPU_BATCH_TOKENS) // data.units.shape[0], 8), 1024)
        return Defaults(net, batch_size, steps=2000 if is_cpu else 20_000)

    def _create_objective(self, codec: Tokens, source: str | None) -> DiscreteObjective:
        return SOURCES[source or self.named_sources[0]](codec.vocabulary_size)

    def get_method_name(self, settings: Settings) -> str:
        return f"discrete-{settings.source or self.named_sources[0]}"

    def build_objective(self, codec: Tokens, method: Method, settings: Settings) -> DiscreteObjective:
        return self._create_objective(codec, settings.source)

    def build_dynamics(self, codec: Tokens, method: Method, settings: Settings) -> DiscreteDynamics:
        objective = self.build_objective(codec, method, settings)
        return DiscreteDynamics(codec, objective.t_span, objective)

    def fit_preconditioning(self, data: Dataset, settings: Settings) -> None:
        return None
