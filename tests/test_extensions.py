"""A modality, a condition and a solver that are defined outside the package."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from scipy.stats import lognorm

import fmlab
from fmlab.datasets import Dataset, Split
from fmlab.datasets.dataset import compute_fingerprint
from fmlab.modalities import Defaults
from fmlab.schema import Schema


@dataclass(frozen=True)
class Logarithm(fmlab.Codec):
    stored_type = "test-logarithm"
    modality = "positive"
    schema = Schema("shape", log_offset="offset")

    offset: float

    def pack(self, data):
        return (np.log(data) - self.offset).astype(np.float32)

    def decode(self, x):
        return np.exp(x.cpu().numpy() + self.offset)


class PositiveModality(fmlab.Modality):
    def build_dataset(self, name, data, labels):
        codec = Logarithm(data.shape[1:], float(np.log(data).mean()))
        train, held_out = (Split(rows, np.full(len(rows), -1)) for rows in np.split(codec.pack(data), [-100]))
        return Dataset(name, codec, train, held_out, compute_fingerprint(data))

    def choose_defaults(self, request, data, device, rank_count):
        return Defaults({"type": "mlp", "dim": data.units.shape[0], "width": 16}, batch_size=128, steps=150)


class IsLarge(fmlab.Condition):
    name = "is_large"

    def derive(self, examples):
        return (examples.packed[:, 0] > 0).float()


class ConditionalNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 2))

    def forward(self, t, x, is_large):
        return self.layers(torch.cat([t[:, None], is_large[:, None], x], 1))


@dataclass
class Ralston(fmlab.Solver):
    evaluations_per_step = 2

    def step(self, field, t, next_t, x):
        size, first = next_t - t, field(t, x)
        return x + size * (first + 3 * field(t + 2 * size / 3, x + 2 * size / 3 * first)) / 4


DATA = lognorm(1, scale=50).rvs((3000, 2), random_state=0)


@pytest.fixture(autouse=True)
def register_modality(monkeypatch):
    monkeypatch.setitem(fmlab.MODALITIES, "positive", PositiveModality())


def test_external_modality_trains_reopens_and_is_scored_with_an_external_solver():
    flow = fmlab.load(fmlab.train(DATA, modality="positive").run)
    samples = flow.sample(1000, solver=Ralston(), nfe=32)
    assert samples.nfe == 32 and np.median(samples.x) == pytest.approx(50, rel=0.15) and samples.x.min() > 0
    np.testing.assert_allclose(samples.x[:20], flow.sample(20).x, rtol=0.02)
    scores = fmlab.evaluate(flow, DATA, metrics="samples", n=200, solver=Ralston(), nfe=8)
    assert scores.loc["Fréchet distance (values)", "value"] < 0.1 and flow.run.list_previews()
    with pytest.raises(ValueError, match="try 4 or 6"):
        flow.sample(2, solver=Ralston(), nfe=5)


def test_external_condition_steers_samples_and_densities():
    torch.manual_seed(0)
    own = {"net": ConditionalNet(), "conditions": [IsLarge()]}
    run = fmlab.train(DATA, modality="positive", steps=300, lr=0.02, **own).run
    flow = fmlab.load(run, **own)
    small, large = (flow.sample(200, solver=Ralston(), nfe=16, is_large=value).x for value in (0, 1))
    assert (small[:, 0] < 50).mean() > 0.85 and (large[:, 0] > 50).mean() > 0.85
    assert flow.log_prob(large[:20], is_large=1).mean() > flow.log_prob(large[:20], is_large=0).mean() + 1
    with pytest.raises(ValueError, match="Pass is_large="):
        flow.sample(2)
    with pytest.raises(TypeError, match="Did you mean 'is_large'"):
        flow.sample(2, is_larg=1)
    with pytest.raises(ValueError, match="Pass conditions="):
        fmlab.load(run, net=own["net"])
