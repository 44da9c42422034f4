"""Flows that are conditional on a context, against a Gaussian posterior."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.stats import multivariate_normal

import fmlab
from fmlab import cli
from fmlab.codecs import Features
from tests.helpers import TINY, draw_noise_images, on_cpu_only, read_weights

RANDOM = np.random.default_rng(0)
MIXING = np.array([[1.0, 0.5, 0.0], [0.0, 2.0, -1.0]])
THETA = RANDOM.normal([5, -300], [1, 100], (4000, 2))
X = 40 + (THETA - [5, -300]) / [1, 100] @ MIXING + 0.3 * RANDOM.normal(size=(4000, 3))
OBSERVATION = np.array([41.0, 39.0, 40.5])


def compute_posterior(observation):
    covariance = np.linalg.inv(np.eye(2) + MIXING @ MIXING.T / 0.09)
    mean = covariance @ MIXING @ (observation - 40) / 0.09
    return multivariate_normal([5, -300] + mean * [1, 100], covariance * np.outer([1, 100], [1, 100]))


@pytest.fixture(scope="module")
def flow():
    return fmlab.train(THETA, context=X, steps=50)


def test_samples_and_density_match_the_gaussian_posterior(flow):
    exact, samples = compute_posterior(OBSERVATION), fmlab.load(flow.run).sample(2000, context=OBSERVATION).x
    std = np.sqrt(np.diag(exact.cov))
    assert abs((samples.mean(0) - exact.mean) / std).max() < 0.15
    np.testing.assert_allclose(samples.std(0), std, rtol=0.1)
    assert abs(flow.log_prob(samples[:200], context=OBSERVATION) - exact.logpdf(samples[:200])).mean() < 0.15


def test_one_context_per_row_equals_separate_calls(flow):
    together = flow.sample(context=X[:3], nfe=8).x
    apart = [flow.sample(1, context=X[index], nfe=8, start=index).x[0] for index in range(3)]
    np.testing.assert_allclose(together, apart, rtol=1e-4)
    assert len(flow.sample(context=OBSERVATION, nfe=1)) == 16


def test_guidance_moves_from_the_prior_to_a_sharper_posterior(flow):
    prior, plain, guided = (flow.sample(500, context=OBSERVATION, guidance=w, nfe=24).x.std(0) for w in (0, 1, 2))
    np.testing.assert_allclose(prior, [1, 100], rtol=0.15)
    assert (guided < plain).all()


def test_calibration_tells_a_right_flow_from_an_overconfident_one(flow):
    options = {"metrics": "calibration", "n": 200, "nfe": 12}
    right, wrong = fmlab.evaluate(flow, **options), fmlab.evaluate(flow, guidance=3, **options)
    assert right.loc["coverage of 90% intervals", "value"] == pytest.approx(0.9, abs=0.05)
    assert right.loc["rank uniformity (p-value)", "value"] > 0.01 > wrong.loc["rank uniformity (p-value)", "value"]
    assert np.sum(right.attrs["calibration"].histograms) == 400 and right.attrs["calibration"].picture().width > 400
    reopened = fmlab.evaluate(fmlab.load(flow.run), THETA, context=X, **options)
    assert reopened["value"].tolist() == right["value"].tolist()


def test_distribution_has_the_posteriors_score_in_the_value_and_in_the_context(flow):
    exact, observation = compute_posterior(OBSERVATION), torch.tensor(OBSERVATION, requires_grad=True)
    value = torch.tensor(exact.mean + np.sqrt(np.diag(exact.cov)), requires_grad=True)
    flow.to_distribution(observation, nfe=32).log_prob(value).backward()
    expected = -np.linalg.solve(exact.cov, value.detach().numpy() - exact.mean)
    np.testing.assert_allclose(value.grad, expected, rtol=0.25)
    shifted = [compute_posterior(OBSERVATION + 1e-4 * axis).logpdf(value.detach()) for axis in np.eye(3)]
    expected = (np.array(shifted) - exact.logpdf(value.detach())) / 1e-4
    assert np.linalg.norm(observation.grad.numpy() - expected) < 0.25 * np.linalg.norm(expected)
    assert flow.to_distribution(X[:5], nfe=4).rsample((3,)).shape == (3, 5, 2)


def test_a_table_supplies_its_own_context_columns(tmp_path):
    sex, age = RANDOM.choice(["f", "m"], 1500), RANDOM.uniform(20, 60, 1500)
    table = pd.DataFrame({"Age": age, "sex": sex, "height": 165 + 15 * (sex == "m") + RANDOM.normal(size=1500)})
    table["weight"] = 40 + age + RANDOM.normal(size=1500)
    table.to_csv(tmp_path / "people.csv", index=False)
    flow = fmlab.load(fmlab.train(tmp_path / "people.csv", context=["age", "sex"], steps=40).run)
    samples = flow.sample(300, context={"age": 30, "sex": "m"}, nfe=8).x
    assert list(samples) == ["height", "weight"] and samples.mean().tolist() == pytest.approx([180, 70], abs=1)
    assert (flow.log_prob(table[:5]) > flow.log_prob(table[:5].assign(Age=100)) + 5).all()
    assert "coverage of 50% intervals" in fmlab.evaluate(flow, metrics="calibration", n=10, nfe=2).index
    assert fmlab.explore(flow, n=50, nfe=2).picture()
    with pytest.raises(ValueError, match="'x', which is not among"):
        flow.sample(context={"age": 30, "sex": "x"})


def test_a_series_as_context_informs_a_parameter_that_no_regression_finds():
    scale = np.exp(RANDOM.normal(size=(3000, 1)) / 2)
    series = (scale * RANDOM.normal(size=(3000, 32)))[..., None]
    flow = fmlab.train(np.log(scale), context=series, steps=120, batch_size=64, keep_best=False)
    estimates = flow.sample(context=series[:200], nfe=8).x
    assert np.corrcoef(estimates[:, 0], np.log(scale[:200, 0]))[0, 1] > 0.7


def test_an_image_as_context_enters_pixel_by_pixel():
    images = (draw_noise_images(300, channels=1) > 127).astype(np.uint8) * 255
    flow = fmlab.train(255 - images, context=images, net=TINY, steps=120, batch_size=16)
    unseen = (draw_noise_images(8, channels=1, seed=1) > 127).astype(np.uint8) * 255
    assert (flow.sample(context=unseen, nfe=8).x == 255 - unseen).mean() > 0.85


@on_cpu_only
def test_a_resumed_run_equals_an_unbroken_one_and_refuses_another_context(tmp_path):
    settings = {"context": X, "steps": 6, "schedule": "constant", "keep_best": False}
    fmlab.train(THETA, run=tmp_path / "a", **settings)
    fmlab.train(THETA, run=tmp_path / "b", **settings | {"steps": 3})
    fmlab.train(THETA, run=tmp_path / "b", **settings)
    assert torch.equal(read_weights(tmp_path / "a"), read_weights(tmp_path / "b"))
    with pytest.raises(ValueError, match="data: was"):
        fmlab.train(THETA, run=tmp_path / "b", **settings | {"context": X[::-1]})


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda flow: flow.sample(2), "Pass context="),
        (lambda flow: flow.sample(context=[1.0, 2.0]), "Expected 3 values"),
        (lambda flow: flow.sample(3, context=X[:2]), "Got 2 context for 3 rows"),
        (lambda flow: fmlab.evaluate(flow, THETA[:50]), "Pass context= with data"),
        (lambda flow: fmlab.train(THETA, context=X[:10]), "each of the 4,000 rows"),
        (lambda flow: fmlab.train(THETA, context=["a"]), "not a table"),
        (lambda flow: fmlab.train("digits", context=X), "already split"),
        (lambda flow: fmlab.train(THETA, context=X, coupling="ot"), "no pairs to exchange"),
    ],
)
def test_a_bad_context_is_refused(flow, call, message):
    with pytest.raises(ValueError, match=message):
        call(flow)


@given(arrays(np.float64, (30, 2), elements=st.floats(-1e6, 1e6, width=32)), st.floats(-1e12, 1e12))
def test_features_round_trip_and_are_finite_outside_the_training_range(values, outlier):
    codec = Features.fit(values)
    np.testing.assert_allclose(
        codec.decode(torch.from_numpy(codec.pack(values))), values, atol=1e-4 * abs(values).max()
    )
    assert not np.isnan(codec.pack(np.full((1, 2), outlier))).any()


def test_missing_constant_and_date_columns_are_a_context():
    days = pd.date_range("2020-01-01", periods=200)
    table = pd.DataFrame({"day": days, "setting": 0.3, "y": np.arange(200) + RANDOM.normal(size=200)})
    table.loc[::7, ["day", "setting"]] = None
    flow = fmlab.train(table.assign(setting=table.setting.astype(float)), context=["day", "setting"], steps=2)
    samples = flow.sample(200, context={"day": "2020-06-01", "setting": np.float32(0.3)}, nfe=4).x
    assert samples["y"].median() == pytest.approx(152, abs=15)
    assert np.isfinite(flow.log_prob(table[:2], tolerance=0.1)).all() and fmlab.explore(flow, n=30, nfe=2).picture()


def test_command_line_takes_one_context_per_sample_from_a_file(flow, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X[:1100])
    for words in (
        f"save {flow.run.folder} --out {tmp_path}/flow.safetensors",
        f"sample {tmp_path}/flow.safetensors --out {tmp_path}/out --n 1100 --nfe 4 --context {tmp_path}/x.npy",
    ):
        monkeypatch.setattr("sys.argv", ["fmlab", *words.split()])
        cli.main()
    expected = flow.sample(context=X[:1100], nfe=4).x[1000:]
    np.testing.assert_allclose(np.load(tmp_path / "out/samples-00001000.npy"), expected, rtol=1e-4)


def test_fine_tuning_and_reflow_keep_the_codec_of_the_context(flow):
    shifted = {"context": X + [1, 0.5, 0], "steps": 1}
    tuned = fmlab.train(THETA + [1, 0], init=flow, **shifted)
    reflowed = fmlab.train(THETA + [1, 0], reflow=tuned, pairs=40, **shifted)
    assert reflowed.record.data.context.units == flow.record.data.context.units
    with pytest.raises(ValueError, match="far outside the range"):
        fmlab.train(THETA + [100, 0], init=flow, context=X)
    with pytest.raises(ValueError, match="has no column"):
        fmlab.train(np.column_stack([THETA, X[:, 0]]), init=flow, context=X)
