"""Flows from source data, against the closed forms between Gaussians."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import sqrtm
from scipy.stats import multivariate_normal
from torch import distributions

import fmlab
from fmlab import cli
from fmlab.flows.sources import build_distribution, describe_distribution
from fmlab.training.couplings import add_bridge_noise, draw_sinkhorn_order
from tests.helpers import TINY, draw_noise_images, write_photo_directory

RANDOM = np.random.default_rng(0)
START = multivariate_normal([10, 0], [[4, 1.6], [1.6, 1]])
END = multivariate_normal([0, 1], [[9, -1], [-1, 0.3]])
SOURCE, TARGET = START.rvs(5000, RANDOM), END.rvs(6000, RANDOM)
QUICK = {"net": {"width": 32, "depth": 3}, "steps": 200}


def test_ot_coupling_learns_the_monge_map_in_the_users_units():
    flow = fmlab.load(fmlab.train(TARGET, source=SOURCE, coupling="ot", batch_size=128, **QUICK).run)
    root = sqrtm(START.cov)
    matrix = np.linalg.inv(root) @ sqrtm(root @ END.cov @ root) @ np.linalg.inv(root)
    expected = END.mean + (SOURCE[:500] - START.mean) @ matrix
    assert np.sqrt(np.square(flow.translate(SOURCE[:500]) - expected).mean()) < 0.3
    np.testing.assert_allclose(flow.sample(2000, nfe=8).x.mean(0), END.mean, atol=0.25)
    assert "NLL (nats)" not in fmlab.evaluate(flow, TARGET, n=100, nfe=2).index
    for call, message in [
        (lambda: flow.log_prob(TARGET[:2]), "no density"),
        (lambda: flow.sample(2, solver="sde", nfe=4), "needs the score"),
        (lambda: flow.sample(observed=[1.0, np.nan]), "needs the score"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_paired_coupling_learns_the_pairing_and_not_the_shortest_one():
    flow = fmlab.train(SOURCE @ [[0, 1], [-1, 0]], source=SOURCE, coupling="paired", **QUICK)
    assert abs(flow.translate(SOURCE[:200]) - SOURCE[:200] @ [[0, 1], [-1, 0]]).mean() < 0.2


def test_sinkhorn_plan_has_the_covariance_of_the_gaussian_bridge():
    generator, sigma, products = torch.Generator().manual_seed(0), 1.0, []
    for _ in range(20):
        x0, x1 = torch.randn(2, 256, 1, generator=generator) * torch.tensor([1.0, 2.0])[:, None, None]
        order = draw_sinkhorn_order(x0, x1, None, sigma, torch.rand(256, generator=generator).double())
        products.append(float((x0[order] * x1).mean()))
    assert np.mean(products) == pytest.approx((np.sqrt(4 * 4 + sigma**4) - sigma**2) / 2, rel=0.05)


def test_bridge_noise_gives_the_position_and_velocity_of_a_brownian_bridge():
    x0, x1, noise = torch.randn(3, 5, 2, generator=torch.Generator().manual_seed(0))
    t = torch.linspace(0.1, 0.9, 5)[:, None]
    start, end = add_bridge_noise(t[:, 0], x0, x1, noise)
    offset = (t * (1 - t)).sqrt() * noise
    torch.testing.assert_close(start.lerp(end, t), x0.lerp(x1, t) + offset)
    torch.testing.assert_close(end - start, x1 - x0 + (1 - 2 * t) / (2 * t * (1 - t)) * offset)


def test_sinkhorn_flow_has_the_midpoint_variance_of_the_schrodinger_bridge():
    random = np.random.default_rng(1)
    source, target, sigma = random.normal(0, 1, (4000, 1)), random.normal(5, 2, (4000, 1)), 3.0
    flow = fmlab.train(target, source=source, coupling="sinkhorn", bridge_noise=sigma, **QUICK | {"steps": 1000})
    covariance = (np.sqrt(16 + sigma**4) - sigma**2) / 2
    assert flow.until(0.5).sample(3000).x.var() == pytest.approx((1 + 4 + 2 * covariance + sigma**2) / 4, rel=0.12)
    assert flow.sample(3000).x.std() == pytest.approx(2, rel=0.1)


def test_log_prob_uses_the_density_of_the_source():
    source = distributions.Laplace(torch.tensor([3.0, -1.0]), torch.tensor([2.0, 0.5]))
    flow = fmlab.load(fmlab.train(TARGET, source=source, **QUICK | {"steps": 400}).run)
    assert (flow.log_prob(TARGET[:300]) - END.logpdf(TARGET[:300])).mean() == pytest.approx(0, abs=0.15)
    samples = flow.sample(20, return_log_prob=True)
    np.testing.assert_allclose(samples.log_prob, flow.log_prob(samples.x), atol=0.02)


def test_a_distribution_of_the_users_own_is_passed_again_for_densities():
    class Own(distributions.Normal):
        pass

    source = Own(torch.zeros(2), torch.ones(2))
    run = fmlab.train(TARGET, source=source, steps=1).run
    with pytest.raises(ValueError, match="source_distribution"):
        fmlab.load(run).log_prob(TARGET[:2])
    assert np.isfinite(fmlab.load(run, source_distribution=source).log_prob(TARGET[:2])).all()


@pytest.mark.parametrize(
    "distribution",
    [
        distributions.MultivariateNormal(torch.ones(2), torch.tensor([[2.0, 1.0], [1.0, 3.0]])),
        distributions.Independent(distributions.StudentT(3.0, torch.zeros(2), 2.0), 1),
        distributions.MixtureSameFamily(
            distributions.Categorical(logits=torch.tensor([0.0, 1.0])), distributions.Normal(torch.arange(2.0), 1.0)
        ),
    ],
)
def test_torch_distributions_are_stored_without_code(distribution):
    x = distribution.sample((4,))
    torch.testing.assert_close(
        build_distribution(describe_distribution(distribution)).log_prob(x), distribution.log_prob(x)
    )
    with pytest.raises(ValueError, match="not a distribution"):
        build_distribution(["kl_divergence"])


def test_images_translate_to_their_pairs():
    dark = draw_noise_images(200) // 2
    flow = fmlab.train(dark + 100, source=dark, coupling="paired", net=TINY, steps=60, batch_size=16)
    assert abs(flow.translate(dark[:4], nfe=4).astype(int) - dark[:4] - 100).mean() < 10


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"coupling": "paired"}, "needs data as source"),
        ({"source": SOURCE, "coupling": "paired"}, "one row of source for each"),
        ({"source": SOURCE[:, :1]}, "source has rows of shape"),
        ({"source": SOURCE * np.nan}, "no missing"),
        ({"source": SOURCE, "method": "fm-diff"}, "need method='fm-ot'"),
        ({"bridge_noise": 1}, "needs coupling='sinkhorn'"),
    ],
)
def test_a_meaningless_transport_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fmlab.train(TARGET, **settings)


def test_a_run_on_a_file_reopens_its_data_and_translates_from_the_command_line(tmp_path, monkeypatch):
    for name, rows in (("target", TARGET), ("source", SOURCE)):
        pd.DataFrame(rows[:100], columns=["a", "b"]).assign(c=1.0).to_csv(tmp_path / f"{name}.csv", index=False)
    flow = fmlab.load(fmlab.train(tmp_path / "target.csv", source=tmp_path / "source.csv", steps=1).run)
    assert flow.data.units == flow.units
    words = f"fmlab translate {flow.run.folder} {tmp_path}/source.csv --out {tmp_path}/out.csv --nfe 2"
    monkeypatch.setattr("sys.argv", words.split())
    cli.main()
    pd.testing.assert_frame_equal(
        pd.read_csv(tmp_path / "out.csv"), flow.translate(pd.read_csv(tmp_path / "source.csv"), nfe=2)
    )
    with pytest.raises(SystemExit, match="exists"):
        cli.main()


def test_paired_directories_whose_names_sort_differently_are_refused(tmp_path):
    for name, suffix in (("a", ""), ("b", "_out")):
        for file in sorted(write_photo_directory(tmp_path / name, 12).iterdir()):
            file.rename(file.with_name(f"{int(file.stem)}{suffix}.png"))
    with pytest.raises(ValueError, match="would pair '1.png' with '10_out.png'"):
        fmlab.train(tmp_path / "a", source=tmp_path / "b", coupling="paired")
