"""ScoreFlow's objective, and the importance-sampled estimate that training uses for it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fmlab import METHODS, GaussianMixture, Method, OTPath, VEPath, VPPath
from fmlab.objectives.methods import likelihood_weight, velocity_likelihood_weight

SCOREFLOW = METHODS["scoreflow"]
LIKELIHOOD_WEIGHTED = {
    "scoreflow": SCOREFLOW,
    "score": Method(VPPath(), "score", lambda path, t: path.beta(t)),
    "noise": Method(VPPath(0.2, 10), "noise", lambda path, t: path.beta(t) / path.schedule(t)[1] ** 2),
    "ot": Method(OTPath(), "score", likelihood_weight),
    "ve": Method(VEPath(), "score", likelihood_weight),
}


def make_uniform_times(method, count, dtype=torch.float64):
    start, end = method.t_span
    return (start + (end - start) * (torch.arange(count, dtype=torch.float64) + 0.5) / count).to(dtype)


def draw_normal_pair(count, dimension, dtype=torch.float64):
    return torch.randn(2, count, dimension, dtype=dtype, generator=torch.Generator().manual_seed(0)).unbind()


def predict_sine(t, x):
    return (x + t[:, None]).sin()


def test_scoreflow_loss_is_beta_times_the_squared_error_of_the_implied_score():
    path, t, (x0, x1) = SCOREFLOW.path, make_uniform_times(SCOREFLOW, 50), draw_normal_pair(50, 3)
    x, beta, sigma = path.interpolate(t, x0, x1), path.beta(t), path.schedule(t)[1]
    score = 2 * SCOREFLOW.field(predict_sine)(t, x) / beta[:, None] - x
    expected = beta * (score + x0 / sigma[:, None]).square().mean(1)
    torch.testing.assert_close(SCOREFLOW.loss(predict_sine, t, x0, x1), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", LIKELIHOOD_WEIGHTED)
def test_estimate_is_unbiased(name, dtype):
    method, count = LIKELIHOOD_WEIGHTED[name], 50_000
    (start, end), (x0, x1) = method.t_span, (x.expand(count, 3) for x in draw_normal_pair(1, 3))
    grid = start + (end - start) * torch.linspace(-25, 25, count, dtype=torch.float64).sigmoid()
    expected = torch.trapezoid(method.loss(predict_sine, grid, x0, x1), grid) / (end - start)
    estimates = method.estimate_loss(predict_sine, make_uniform_times(method, count, dtype), x0.to(dtype), x1.to(dtype))
    assert estimates.dtype == dtype
    assert estimates.mean().item() == pytest.approx(expected.item(), rel=5e-4)


@pytest.mark.parametrize("name", ["scoreflow", "score", "noise", "ot"])
def test_estimate_has_far_lower_variance_than_uniform_times(name):
    method, data = LIKELIHOOD_WEIGHTED[name], GaussianMixture([[0.0] * 8], 1.0)
    t, (x0, x1) = make_uniform_times(method, 100_000, torch.float32), draw_normal_pair(100_000, 8, torch.float32)

    def predict_exactly(t, x):
        return data.expected(method.predicts, method.path, t.double(), x.double()).float()

    estimates = method.estimate_loss(predict_exactly, t, x0, x1)
    assert estimates.var() < method.loss(predict_exactly, t, x0, x1).var() / 50
    assert estimates.std() < 1.5 * estimates.mean()


@pytest.mark.parametrize("name", LIKELIHOOD_WEIGHTED)
def test_sampled_times_cover_t_span_and_stay_inside_it(name):
    method, sampled_times = LIKELIHOOD_WEIGHTED[name], []
    t = torch.tensor(method.t_span)
    estimates = method.estimate_loss(lambda t, x: sampled_times.append(t) or x, t, torch.ones(2, 1), torch.ones(2, 1))
    assert estimates.isfinite().all()
    torch.testing.assert_close(sampled_times[0], t, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "method",
    [
        *(METHODS[name] for name in ("fm-ot", "fm-diff", "sm", "ddpm")),
        Method(VPPath(), "noise", likelihood_weight),  # beta on the noise error is another objective
        Method(OTPath(), "velocity", velocity_likelihood_weight),  # log(alpha / sigma) is unbounded on t_span
    ],
)
def test_other_methods_keep_uniform_times(method):
    t, (x0, x1) = make_uniform_times(method, 64, torch.float32), draw_normal_pair(64, 3, torch.float32)
    assert torch.equal(method.estimate_loss(predict_sine, t, x0, x1), method.loss(predict_sine, t, x0, x1))


def test_estimate_neither_uses_the_host_nor_draws_after_the_first_call():
    """As a CUDA graph requires. A meta tensor has no values, so reading one on the host raises."""
    t, x, operations = torch.empty(8, device="meta"), torch.empty(8, 3, device="meta"), []

    class OperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            operations.append((operation, [value.device.type for value in args if isinstance(value, torch.Tensor)]))
            return operation(*args, **(kwargs or {}))

    SCOREFLOW.estimate_loss(predict_sine, t, x, x)
    with OperationRecorder():
        SCOREFLOW.estimate_loss(predict_sine, t, x, x)
    assert {device for _, devices in operations for device in devices} == {"meta"}
    assert not any(torch.Tag.nondeterministic_seeded in operation.tags for operation, _ in operations)
