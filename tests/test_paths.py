from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import fmlab
from fmlab import METHODS, GaussianMixture, GaussianPath, Method, OTPath, VEPath, VPPath
from tests.helpers import CosinePath

PATHS = [OTPath(), OTPath(0.1), VPPath(), VEPath(), CosinePath()]
KINDS = ["velocity", "score", "noise", "data"]


def number(value):
    return torch.tensor([value], dtype=torch.float64)


def test_worked_values():
    ot, vp = OTPath(0.1), VPPath()
    assert ot.interpolate(0.5, number(2), number(5)).item() == approx(3.6)
    assert ot.target("velocity", 0.5, number(2), number(5)).item() == approx(3.2)
    assert [vp.schedule(t)[0].item() for t in (0.0, 0.5)] == approx([0.0065716, 0.2811829], abs=1e-7)
    assert vp.interpolate(0.6, number(-1.3), number(0.7)).item() == approx(-0.8564556)
    assert vp.target("velocity", 0.6, number(-1.3), number(0.7)).item() == approx(2.3895978)
    assert vp.schedule(1 - 1e-5)[1].item() == approx(1.0004971e-3)
    assert GaussianMixture([[2.0, 2.0]], 0.5).log_prob([[2.0, 2.0]]).item() == approx(-0.4515827)
    assert GaussianMixture([[0.0]], 1.0).loss_floor(METHODS["fm-ot"], 400_000) == approx(torch.pi / 2, abs=0.01)
    board = fmlab.TOYS["checkerboard"]
    assert -board.log_prob(board.sample(1000)).mean().item() == approx(3.67646, abs=1e-5)


@given(st.sampled_from(PATHS), st.floats(0.02, 0.98))
def test_velocity_is_the_slope_of_the_path(path, t):
    x0, x1 = number(-1.3), number(0.7)
    slope = (path.interpolate(t + 1e-6, x0, x1) - path.interpolate(t - 1e-6, x0, x1)) / 2e-6
    with torch.inference_mode():
        assert path.target("velocity", t, x0, x1).item() == approx(slope.item(), rel=1e-5, abs=1e-6)


@given(st.sampled_from(PATHS), st.floats(0.02, 0.98))
def test_any_quantity_converts_to_any_other(path, t):
    x0, x1 = number(0.4), number(-2.0)
    for have, want in product(KINDS, KINDS):
        converted = path.convert(path.target(have, t, x0, x1), have, want, t, path.interpolate(t, x0, x1))
        assert converted.item() == approx(path.target(want, t, x0, x1).item(), rel=1e-7, abs=1e-9)


@pytest.mark.parametrize("shape", [(2, 2), (3, 2), (2, 3, 4, 4)])
@pytest.mark.parametrize("method", METHODS.values())
def test_a_time_per_row_agrees_with_a_loop(shape, method):
    x0, x1, t = torch.randn(shape), torch.randn(shape), torch.linspace(0.2, 0.8, shape[0])

    def net(t, x):
        return x.sin()

    looped = torch.cat([method.loss(net, t[i], x0[i : i + 1], x1[i : i + 1]) for i in range(shape[0])])
    torch.testing.assert_close(method.loss(net, t, x0, x1), looped)


def test_weights_are_the_papers():
    t, x0, x1 = number(0.6), number(-1.3)[None], number(0.7)[None]
    loss = {name: method.loss(lambda t, x: 0 * x, t, x0, x1).item() for name, method in METHODS.items()}
    expected = {"fm-ot": 4, "fm-diff": 2.3895978**2, "sm": 1.69, "ddpm": 1.69, "scoreflow": 4 / 8.06 * 2.3895978**2}
    assert loss == approx(expected)


@pytest.mark.parametrize("path, kind", list(product([OTPath(), CosinePath()], KINDS)))
def test_a_field_is_finite_over_its_span(path, kind):
    method = Method(path, kind)
    assert all(method.field(lambda t, x: x + 1)(t, torch.ones(2, 2)).abs().max() < 1e6 for t in method.t_span)


@pytest.mark.parametrize("path, leak", list(zip(PATHS, [0, 0, 0.0065717, 0.02, 0], strict=True)))
def test_check_path_accepts_good_paths_and_reports_the_leak(path, leak):
    assert fmlab.check_path(path).leak == approx(leak, abs=1e-6)


@pytest.mark.parametrize(
    "schedule, failed",
    [
        (lambda t: (1 - t, t), "end point"),
        (lambda t: (t / 2, 1 - t), "end point"),
        (lambda t: (t.sqrt(), 1 - t), "finiteness"),
        (lambda t: (t, (1 - t).detach()), "continuity"),
        (lambda t: (t + 0.4 * torch.sin(2 * torch.pi * t), 1 - t), "transport"),
        (lambda t: (1.0, 1 - t), "shape"),
    ],
)
def test_check_path_names_the_test_that_failed(schedule, failed):
    with pytest.raises(ValueError, match=failed):
        fmlab.check_path(type("Bad", (GaussianPath,), {"schedule": staticmethod(schedule)})())
