import math
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.special
import torch
from hypothesis import given
from hypothesis import strategies as st

import fmlab
from fmlab import METHODS, Flow, GaussianMixture, OTPath, Pixels, VEPath, VPPath
from fmlab.samplers.likelihood import compute_divergence
from tests.helpers import CosinePath, perturb_weights

MIXTURE = GaussianMixture([[-1.0, 0.5], [1.5, 0.0]], [0.3, 0.6], [1, 3])
PATHS = [OTPath(), VPPath(), VEPath(), CosinePath()]


@given(st.sampled_from(PATHS), st.floats(0, 1))
def test_round_and_full_components_agree_and_the_score_is_the_gradient(path, share):
    t, x = share * path.t_max, MIXTURE.sample(5).requires_grad_()
    full = GaussianMixture(
        MIXTURE.means, weights=[1, 3], covariances=torch.stack([torch.eye(2).double() * s**2 for s in (0.3, 0.6)])
    )
    (gradient,) = torch.autograd.grad(MIXTURE.log_prob(x, path, t).sum(), x)
    torch.testing.assert_close(MIXTURE.expected("score", path, t, x), gradient)
    torch.testing.assert_close(MIXTURE.expected("velocity", path, t, x), full.expected("velocity", path, t, x))


@pytest.mark.parametrize("path", PATHS)
def test_a_finite_set_of_points_is_reached(path):
    points = np.array([[0.0, 2.0], [3.0, -1.0], [-2.0, -2.0]])
    distances = np.linalg.norm(GaussianMixture(points).flow(path).sample(60).x[:, None] - points, axis=2)
    assert distances.min(1).max() < 0.05 and len(set(distances.argmin(1))) == 3


@pytest.mark.parametrize("path, slack", list(zip(PATHS, [2e-3, 0.03, 0.08, 2e-3], strict=True)))
def test_log_prob_is_the_true_density(path, slack):
    x = MIXTURE.sample(50)
    assert abs(MIXTURE.flow(path).log_prob(x) - MIXTURE.log_prob(x).numpy()).max() < slack


def test_a_flow_stopped_early_has_the_density_of_that_time():
    x = MIXTURE.sample(20)
    np.testing.assert_allclose(MIXTURE.flow().until(0.6).log_prob(x), MIXTURE.log_prob(x, OTPath(), 0.6), atol=1e-3)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_divergence_in_any_grad_mode(mode):
    with mode():
        x, t = torch.randn(2, 3, 4, 4), torch.tensor(0.5)
        assert compute_divergence(lambda t, x: -x, t, x)[1].tolist() == [-48, -48]
        assert compute_divergence(lambda t, x: -x, t, x, x.sign())[1].tolist() == [-48, -48]
        assert compute_divergence(lambda t, x: torch.ones_like(x), t, x)[1].tolist() == [0, 0]
        log_prob = Flow(lambda t, x: -x, OTPath(), (3, 4, 4)).log_prob(x / 3)
    np.testing.assert_allclose(
        log_prob, torch.distributions.Normal(0, 1 / math.e).log_prob(x / 3).sum((1, 2, 3)), atol=0.01
    )


@pytest.mark.parametrize("name", METHODS)
def test_bits_per_dim_of_a_correlated_gaussian_matches_the_closed_form(name):
    shape, method, position = (3, 4, 4), METHODS[name], torch.arange(48).double()
    covariance = 0.2**2 * 0.6 ** (position[:, None] - position).abs()
    gaussian, units = GaussianMixture(torch.full((1, *shape), 0.05), covariances=covariance), Pixels(shape)
    field = method.field(lambda t, x: gaussian.expected(method.predicts, method.path, t, x))
    flow, x = Flow(field, method.path, shape, units=units, dtype=torch.float64), gaussian.sample(512)
    truth = -torch.distributions.MultivariateNormal(gaussian.means[0], covariance).log_prob(x.flatten(1)).mean()
    assert flow.bits_per_dim(units.decode(x)).mean() == pytest.approx(truth.item() / (48 * math.log(2)) + 7, abs=0.01)


@pytest.mark.parametrize(
    "units", [Pixels((1, 1, 1)), Pixels((1, 1, 1), centred=True), Pixels((1, 1, 1), 17, 16), Pixels((1, 1, 1), 17)]
)
@pytest.mark.parametrize("u", [0.001, 0.5, 0.999])
def test_every_level_survives_a_round_trip(units, u):
    images = np.linspace(0, units.white, units.levels).round().astype(np.uint8).reshape(-1, 1, 1, 1)
    assert (units.decode(units.encode(torch.from_numpy(units.pack(images)), u)) == images).all()


def test_pixel_scales():
    ends = torch.tensor([0, 255], dtype=torch.uint8).reshape(2, 1, 1, 1)
    assert Pixels((1, 1, 1)).encode(ends, 0.0).flatten().tolist() == [-1, 127 / 128]
    assert Pixels((1, 1, 1), centred=True).encode(ends, 0.5).flatten().tolist() == [-1, 1]


@given(st.integers(1, 200), st.integers(1, 70))
def test_a_samples_noise_depends_on_the_seed_and_its_position_alone(n, batch_size):
    still = Flow(lambda t, x: 0 * x, OTPath(), (3,))
    assert (still.sample(n, nfe=1, batch_size=batch_size, seed=4).x == still.sample(200, nfe=1, seed=4).x[:n]).all()
    assert (still.sample(n, nfe=1, seed=5).x != still.sample(n, nfe=1, seed=4).x).all()


@pytest.mark.parametrize("path", PATHS)
def test_invert_undoes_sample(path):
    flow = MIXTURE.flow(path)
    np.testing.assert_allclose(flow.invert(flow.sample(20, seed=3).x), flow.noise(20, seed=3), atol=5e-3)


def test_a_flow_of_a_module_level_function_can_be_pickled():
    flow = Flow(torch.mul, OTPath(), (2,))
    assert (pickle.loads(pickle.dumps(flow)).sample(2, nfe=2).x == flow.sample(2, nfe=2).x).all()


def test_any_module_is_a_flow():
    class Joined(torch.nn.Linear):
        def forward(self, t, x):
            return super().forward(torch.cat([x, t.expand(len(x), 1)], 1))

    for module in (Joined(3, 2), perturb_weights(fmlab.MLP(2, 8))):
        flow = Flow(module, OTPath(), (2,))
        assert np.isfinite(flow.log_prob(flow.sample(4).x)).all()


def test_dequantisation_draws_share_one_probe():
    """Under v = A x, Hutchinson's estimate depends on the probe alone, and widely; pixels barely depend on the draw."""
    units, matrix = Pixels((1, 6, 6)), 0.3 * torch.randn(36, 36, generator=torch.Generator().manual_seed(0))
    flow = Flow(lambda t, x: (x.flatten(1) @ matrix).reshape(x.shape), OTPath(), units.shape, units=units)
    images = np.full((8, 6, 6, 1), 128, np.uint8)
    log_probs = flow.likelihood(images, k=4).log_probs
    assert 0 < np.ptp(log_probs, axis=0).min() <= np.ptp(log_probs, axis=0).max() < 0.1 < 2 < np.ptp(log_probs[0])


def test_more_draws_average_likelihoods_and_keep_the_first(digits_flow):
    images = digits_flow.data.held_out.rows[:4]
    result = digits_flow.likelihood(images, k=3, tolerance=1e-3)
    np.testing.assert_allclose(result.log_probs[0], digits_flow.log_prob(images, tolerance=1e-3))
    np.testing.assert_allclose(result.log_prob, scipy.special.logsumexp(result.log_probs, 0, b=1 / 3))


@pytest.mark.parametrize("wrap", [lambda net: net, METHODS["fm-ot"].field])
def test_a_network_with_dropout_samples_repeatably_and_keeps_its_mode(wrap):
    net = perturb_weights(fmlab.MLP(2, 8, dropout=0.5))
    net.stem.eval()
    flow = Flow(wrap(net), OTPath(), (2,))
    assert (flow.sample(4, nfe=3).x == flow.sample(4, nfe=3).x).all()
    assert net.training and net.head.training and not net.stem.training


def test_samples_are_in_the_users_units_and_show_themselves(digits_flow, moons_flow):
    samples = digits_flow.sample(3, nfe=2)
    assert (samples.x.shape, samples.x.dtype, samples.nfe) == ((3, 8, 8, 1), np.uint8, 2) and samples.x.max() <= 16
    for shown in (samples, moons_flow.sample(50, nfe=2)):
        assert shown._repr_mimebundle_()["image/png"].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda flow: flow.sample(0), "n must be"),
        (lambda flow: flow.sample(10**10), "n=10,000,000,000 exceeds the limit"),
        (lambda flow: flow.sample(2, nfe=10**9), "nfe=1,000,000,000 exceeds the limit"),
        (lambda flow: flow.sample(2, batch_size=10**9), "batch_size=1,000,000,000 exceeds the limit"),
        (lambda flow: flow.trajectory(10**8), "values in memory"),
        (lambda flow: flow.fit_solver(4, trajectories=10**8), "values in memory"),
        (lambda flow: flow.sample(2, noise=torch.zeros(2, 64)), "noise must have shape"),
        (lambda flow: flow.bits_per_dim(np.full((1, 8, 8), 0.5)), "whole numbers"),
        (lambda flow: flow.bits_per_dim(np.full((1, 8, 8), 200)), "17 levels"),
        (lambda flow: flow.log_prob(np.zeros((1, 9, 9))), "8 x 8 x 1"),
        (lambda flow: flow.sample(2, labels=11), "Unknown class 11"),
        (lambda flow: flow.sample(3, labels=[1, 2]), "2 labels for 3 rows"),
        (lambda flow: flow.sample(2, guidance=2), "needs labels"),
        (lambda flow: flow.sample(2, labels=1, guidance=2, nfe=5), "try 4 or 6"),
        (lambda flow: flow.sample(low_res=np.zeros((1, 4, 4))), "trained without upscale"),
    ],
)
def test_bad_requests_name_their_cause(digits_flow, call, message):
    with pytest.raises(ValueError, match=message):
        call(digits_flow)


def test_path_or_single_row_argument_is_refused_with_advice(moons_flow):
    with pytest.raises(TypeError, match="read_table"):
        moons_flow.log_prob("points.csv")
    with pytest.raises(ValueError, match="keep both axes"):
        moons_flow.log_prob(np.zeros(2))
    for call in (fmlab.evaluate, fmlab.memorisation):
        with pytest.raises(TypeError, match="fmlab.load"):
            call(str(moons_flow.run))
    assert (np.asarray(samples := moons_flow.sample(3, nfe=2)) == samples.x).all()
