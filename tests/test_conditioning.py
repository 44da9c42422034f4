from itertools import permutations

import numpy as np
import pytest
import torch
from PIL import Image

import fmlab
from fmlab.conditioning import Upscaling
from fmlab.evaluation import sliced_wasserstein
from fmlab.training.couplings import find_optimal_order
from tests.helpers import TINY, draw_noise_images, on_cpu_only, read_weights


def test_samples_follow_their_class_name():
    points = fmlab.GaussianMixture([[-2.0, 0.0], [2.0, 0.0]], 0.3).sample(5000).numpy()
    flow = fmlab.train(points, labels=np.where(points[:, 0] < 0, "west", "east"), steps=200, batch_size=256)
    east = {label: (flow.sample(300, labels=label, nfe=10).x[:, 0] > 0).mean() for label in ("east", "west", None)}
    assert east["east"] > 0.97 and east["west"] < 0.03 and 0.3 < east[None] < 0.7
    assert flow.log_prob([[2.0, 0.0]], labels="east") > flow.log_prob([[2.0, 0.0]], labels="west") + 3


def test_guidance_extrapolates_and_its_calls_are_counted():
    calls = []

    def field(t, x, labels=None):
        calls.append(len(x))
        return torch.ones_like(x) * (1 if labels is None else 3)

    flow = fmlab.Flow(field, fmlab.OTPath(), (1,), classes=["a"])
    samples = flow.sample(noise=torch.zeros(5, 1), labels="a", guidance=2.5, nfe=8)
    assert samples.x == pytest.approx(1 + 2.5 * 2) and samples.nfe == 8 == sum(calls) / 5


@pytest.mark.parametrize("factor, small", [(2, 12), (3, 8), (1.5, 16)])
def test_small_images_are_pillows_bicubic(factor, small):
    image = draw_noise_images(1, 24) // 2 + 64
    ours = Upscaling(fmlab.Pixels((3, 24, 24)), factor).shrink(torch.from_numpy(image))[0].numpy()
    assert (
        abs(ours.astype(int) - np.asarray(Image.fromarray(image[0]).resize((small, small), Image.BICUBIC))).max() <= 1
    )


def test_super_resolution_follows_its_input_and_is_scored_beside_bicubic():
    flow = fmlab.train("digits", upscale=2, steps=60, net=TINY)
    real = flow.data.held_out.some(16).rows
    made = flow.sample(**flow.conditions_of(real, None), nfe=8).x.astype(float)
    assert abs(made - real).mean() < 0.75 * abs(made[::-1] - real).mean()
    scores = fmlab.evaluate(flow, n=32, n_likelihood=2, nfe=4, tolerance=1e-3)
    assert scores.loc[["PSNR", "SSIM"], ["value", "bicubic"]].gt(0).all(axis=None)
    assert fmlab.explore(flow).picture().width > 100
    with pytest.raises(ValueError, match="Pass low_res="):
        flow.sample(2)


def test_the_coupling_is_optimal_and_stays_within_classes():
    x0, x1 = torch.randn(2, 6, 2, generator=torch.Generator().manual_seed(0))
    best = min(permutations(range(6)), key=lambda order: (x0[list(order)] - x1).square().sum())
    assert find_optimal_order(x0, x1, None).tolist() == list(best)
    labels = torch.tensor([0, 1, 0, 1, 0, 1])
    assert torch.equal(labels[find_optimal_order(x0, x1, labels)], labels)


@pytest.mark.slow
def test_coupling_and_reflow_straighten(moons_flow):
    real = fmlab.TOYS["moons"].sample(4000)
    coupled = fmlab.train("moons", steps=200, batch_size=256, coupling="ot")
    again = fmlab.train("moons", steps=200, reflow=moons_flow.run, pairs=10_000)
    plain, *straight = (
        sliced_wasserstein(real, flow.sample(4000, solver="euler", nfe=1).x) for flow in (moons_flow, coupled, again)
    )
    assert max(straight) < plain / 4


@on_cpu_only
def test_a_labelled_reflow_resumes_and_is_evaluated(digits_flow, tmp_path):
    settings = {"reflow": digits_flow, "pairs": 40, "steps": 6}
    fmlab.train("digits", run=tmp_path, stop_after=0, **settings)
    flow = fmlab.train("digits", run=tmp_path, **settings)
    assert torch.equal(
        read_weights(tmp_path), read_weights(fmlab.train("digits", **settings).run)
    ) and flow.classes == list(range(10))
    assert fmlab.evaluate(flow, metrics="samples", n=20, nfe=4, guidance=2)["nfe"].eq(4).all()
    with pytest.raises(ValueError, match="needs the data"):
        fmlab.train("moons", **settings)
