"""Locations on the sphere, or rows of angles, as a data set."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fmlab.codecs import as_array
from fmlab.codecs.angles import ManifoldCodec, SphereCoordinates
from fmlab.datasets.affine_tables import MIN_ROWS, separate_labels
from fmlab.datasets.dataset import Dataset, Split, compute_fingerprint, draw_held_out_mask
from fmlab.manifolds import Torus

RADII = 2.0 ** np.arange(-13, 3)  # radians. The first is 780 m on Earth: float32 resolves no finer waves or times.
MAX_RESOLUTION = 0.5
MIN_WEIGHT = 0.15
PENALTY = 0.05  # nats for each factor of e by which a radius is smaller; without it, sampling noise would decide
QUERY_COUNT = 512
REFERENCE_COUNT = 8192
EM_ITERATIONS = 50


def _measure_distances(points: np.ndarray, is_periodic: bool) -> tuple[Tensor, np.ndarray]:
    """From some `points` to many others; and the volume of a ball of each of RADII, up to a common factor."""
    references = torch.from_numpy(points)
    if not is_periodic:  # the area within a chord's length is proportional to its square
        distances = torch.cdist(references[:QUERY_COUNT], references, compute_mode="donot_use_mm_for_euclid_dist")
        return distances, RADII.clip(max=2) ** 2
    # The network's waves involve two angles each, so the two most concentrated angles set the scale.
    concentration = abs(np.exp(1j * points).mean(0))
    references = references[:, np.argsort(-concentration)[:2]]
    distances = Torus().compute_log_map(references[:QUERY_COUNT, None], references).abs().amax(-1)
    return distances, RADII.clip(max=math.pi) ** references.shape[1]


def estimate_resolution(train: Split, is_periodic: bool) -> float:
    """The smallest scale, in radians, at which the rows predict one another.

    Uniform kernels of every radius are mixed, with the weights of highest penalised leave-one-out likelihood. The
    result is the radius at which their cumulative weight reaches MIN_WEIGHT. Exact duplicates are ignored.
    """
    distances, volumes = _measure_distances(train.some(REFERENCE_COUNT).rows, is_periodic)
    bins = (distances / RADII[0]).log2().ceil().clamp(0, len(RADII) - 1).long()
    counts = torch.zeros(len(distances), len(RADII)).scatter_add(1, bins, (distances > 0).float())
    densities = counts.cumsum(1).numpy() / volumes * RADII**PENALTY + 1e-30
    weights = np.full(len(RADII), 1 / len(RADII))
    for _ in range(EM_ITERATIONS):
        weights = weights * (densities / (densities @ weights)[:, None]).mean(0)
    return min(float(RADII[np.searchsorted(weights.cumsum(), MIN_WEIGHT)]), MAX_RESOLUTION)


def build_manifold_dataset(name: str, data: Any, labels: Any, kind: type[ManifoldCodec]) -> Dataset:
    """`data` is a DataFrame or an array; `labels` is None, a column's name or one label per row."""
    import pandas as pd

    if not hasattr(data, "columns") and (data := as_array(data)).dtype.names:
        data = pd.DataFrame(data)
    if data.ndim not in (1, 2):
        raise ValueError(f"modality={kind.modality!r} takes one row per example, not shape {data.shape}.")
    table = separate_labels(name, data, labels)
    data = table.cells
    codec = kind.fit(data)
    values = codec.read_values(data)
    is_complete = np.isfinite(values).all(1)
    if is_complete.sum() < MIN_ROWS:
        raise ValueError(f"{name} has {is_complete.sum()} complete rows; training needs {MIN_ROWS} or more.")

    notes = [codec.describe_values(values[is_complete])]
    if codec.names and (unused := [column for column in map(str, data.columns) if column not in codec.names]):
        notes.append(f"Other columns stay out of the density ({len(unused)}): {unused}.")
    if not is_complete.all():
        notes.append(f"Rows with missing values stay out of training ({(~is_complete).sum():,} of {len(values):,}).")
    complete = Split(codec.pack(data), table.class_indices).take(np.flatnonzero(is_complete))
    is_held_out = draw_held_out_mask(len(complete))
    train, held_out = (complete.take(np.flatnonzero(mask)) for mask in (~is_held_out, is_held_out))
    resolution = estimate_resolution(train, is_periodic=kind is not SphereCoordinates)
    codec = replace(codec, resolution=resolution, label=table.label)
    fingerprint = compute_fingerprint(values[is_complete])
    return Dataset(name, codec, train, held_out, fingerprint, table.classes, notes=notes, kept_rows=is_complete)
