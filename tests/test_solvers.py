import math

import pytest
import torch
import torchdiffeq
from hypothesis import given
from hypothesis import strategies as st

import fmlab
from fmlab import GaussianMixture, OTPath, SolverError, VEPath, VPPath, solve
from fmlab.evaluation import solver_errors
from fmlab.samplers import solvers
from fmlab.samplers.straight import Straightened
from tests.helpers import CosinePath

ORDERS = {"euler": (1, 1), "midpoint": (2, 2), "heun": (2, 2), "rk4": (4, 4)}
X0 = torch.ones(2, 1, dtype=torch.float64)


class Recorder:
    def __init__(self, field=lambda t, x: torch.ones_like(x)):
        self.field, self.times, self.dtypes = field, [], set()

    def __call__(self, t, x):
        self.times.append(float(t))
        self.dtypes.add(x.dtype)
        return self.field(t, x)


@pytest.mark.parametrize("solver", ORDERS)
def test_convergence_order(solver):
    order, cost = ORDERS[solver]
    coarse, fine = (
        solve(lambda t, x: x * t.cos(), X0, solver=solver, nfe=n * cost).x[0, 0] - math.exp(math.sin(1))
        for n in (16, 32)
    )
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.2)


@given(st.sampled_from(list(ORDERS)), st.sampled_from([1, 7, 61, 109]), st.booleans())
def test_a_budget_is_used_exactly(solver, steps, backwards):
    field, nfe = Recorder(), steps * ORDERS[solver][1]
    result = solve(field, X0, solver=solver, nfe=nfe, t_span=(1, 0) if backwards else (0, 1), trajectory=True)
    assert len(field.times) == result.nfe == nfe and len(result.trajectory) == len(result.times) == steps + 1
    assert result.x[0, 0] == pytest.approx(0 if backwards else 2, abs=1e-12)


@pytest.mark.parametrize("span", [(0, 1 - 1e-5), (1 - 1e-5, 0), (0.3, 0.31)])
@pytest.mark.parametrize("solver, nfe", [("dopri5", None), ("rk4", 12), ("heun", 14)])
def test_no_call_leaves_the_interval_and_time_keeps_its_digits(span, solver, nfe):
    field = Recorder()
    result = solve(field, X0.bfloat16(), solver=solver, nfe=nfe, t_span=span)
    assert min(span) <= min(field.times) <= min(span) + 1e-12 and max(span) - 1e-12 <= max(field.times) <= max(span)
    assert field.dtypes == {torch.float32} and result.x[0, 0] == pytest.approx(1 + span[1] - span[0], abs=1e-6)


def test_tolerance_holds_for_the_worst_sample():
    rate = torch.cat([torch.tensor([[30.0]]), torch.zeros(9999, 1)]).double()

    def error(**options):
        x = solve(lambda t, x: rate * (rate * t).cos(), 0 * rate, solver="dopri5", **options).x
        return abs(x[0, 0] - math.sin(30))

    assert error() < 1e-4 and error(norm=solvers.compute_batch_norm) > 10 * error()


def test_result_references_no_other_state():
    result = solve(Recorder(), X0, solver="euler", nfe=50)
    assert result.trajectory is None and result.x.untyped_storage().nbytes() == X0.nbytes


def test_faults_name_the_time_and_the_solver(monkeypatch):
    with pytest.raises(SolverError, match=r"t = 0\.5, where euler"):
        solve(lambda t, x: x / (t < 0.5), X0, solver="euler", nfe=4)
    monkeypatch.setattr(solvers, "MAX_ADAPTIVE_NFE", 300)
    with pytest.raises(SolverError, match="dopri5 was still at t = .* 300 evaluations"):
        solve(lambda t, x: 100 * torch.randn_like(x), X0, solver="dopri5")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"solver": "rk4", "nfe": 10}, "try 8 or 12"),
        ({"solver": "euler"}, "needs nfe"),
        ({"solver": "euler", "nfe": 0}, "needs nfe"),
        ({"solver": "dopri5", "nfe": 10}, "tolerance"),
        ({"solver": "rk45"}, "choose from"),
    ],
)
def test_bad_choices_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        solve(Recorder(), X0, **options)
    with pytest.raises(ValueError, match=message):
        fmlab.Flow(Recorder(), OTPath(), (1,)).sample(2, **options)


@pytest.mark.parametrize("path", [OTPath(), VPPath(), VEPath()])
def test_multistep_converges_and_a_fitted_solver_beats_it_on_unseen_noise(path):
    flow = GaussianMixture([[-1.0, 0.5], [1.0, 0.0]], 0.5).flow(path)
    errors = solver_errors(flow, [6, 32], ["euler", "multistep"], n=200)
    assert errors["multistep"][32] < min(errors["multistep"][6] / 20, errors["euler"][32] / 10)
    assert solver_errors(flow, [6], ["fitted"], n=200)["fitted"][6] < errors["multistep"][6]


@pytest.mark.parametrize("classes", [(), ("a", "b")])
def test_a_fitted_solver_makes_exactly_the_calls_that_it_reports(classes):
    exact, times = GaussianMixture([[-1.0, 0.5], [1.0, 0.0]], 0.5).flow(OTPath()), []
    flow = fmlab.Flow(lambda t, x, **given: times.append(t) or exact.field(t, x), OTPath(), (2,), classes=classes)
    solver = flow.fit_solver(3, trajectories=64)
    times.clear()
    assert flow.sample(4, solver=solver).nfe == len(times) == 3
    assert (times[0] == 0) == bool(classes)  # a class's mean is not known without the network


@pytest.mark.parametrize("fingerprint", ["fixed", None])
def test_further_budgets_reuse_the_converged_solves_of_a_flow_that_cannot_change(fingerprint):
    exact, times = GaussianMixture([[-1.0, 0.5], [1.0, 0.0]], 0.5).flow(OTPath()), []
    flow = fmlab.Flow(lambda t, x, **given: times.append(t) or exact.field(t, x), OTPath(), (2,), classes=("a", "b"))
    flow.fingerprint = fingerprint

    def fit(nfe, **options):
        times.clear()
        return repr(flow.fit_solver(nfe, **{"trajectories": 32} | options)), len(times)

    solver, calls = fit(4)
    fit(3)
    assert fit(4) == (solver, 4 if fingerprint else calls)
    for other in ({"seed": 1}, {"trajectories": 33}, {"labels": "a"}):
        assert fit(4, **other)[1] == fit(4)[1] == calls > 4


@pytest.mark.parametrize("tolerance", [1e-3, 1e-5])
@pytest.mark.parametrize("std", [0.003, 0.5])
def test_the_likelihood_adapts_to_narrow_data_and_to_its_tolerance(std, tolerance):
    mixture = GaussianMixture([[-1.0, 0.5], [1.0, 0.0]], std)
    x = mixture.sample(50, seed=0)
    result = mixture.flow(OTPath()).likelihood(x.numpy(), tolerance=tolerance)
    assert abs(result.log_prob - mixture.log_prob(x).numpy()).mean() / 2 < 6 * tolerance
    assert result.nfe < 12 * tolerance**-0.25


@pytest.mark.parametrize("solver, theirs", [("midpoint", "midpoint"), ("heun", "heun2"), ("rk4", "rk4")])
def test_fixed_steps_agree_with_torchdiffeq(solver, theirs):
    field, x0 = GaussianMixture([[-1.0, 0.5], [1.0, 0.0]], 0.2).flow(OTPath()).field, torch.randn(8, 2).double()
    ours = solve(field, x0, solver=solver, nfe=12, trajectory=True)
    torch.testing.assert_close(ours.trajectory, torchdiffeq.odeint(field, x0, ours.times, method=theirs))


@given(st.integers(0, 99), st.sampled_from([1e-3, 1e-5]), st.sampled_from([(0.0, 1.0), (1.0, 0.0)]))
def test_dopri5_takes_the_steps_of_torchdiffeq(seed, tolerance, span):
    """The paper's NFE column counts torchdiffeq's evaluations."""
    field = Recorder(lambda t, x: 5 * torch.sin(9 * t + x))
    x0 = torch.randn(4, 3, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    ours = solve(
        field, x0, solver="dopri5", t_span=span, tolerance=tolerance, norm=solvers.compute_batch_norm, trajectory=True
    )
    options = {"step_t": ours.times[-1:], "first_step": 1 / 20}
    theirs = torchdiffeq.odeint(field, x0, ours.times, rtol=tolerance, atol=tolerance, options=options)
    assert len(field.times) == 2 * ours.nfe
    torch.testing.assert_close(ours.x, theirs[-1])
    torch.testing.assert_close(ours.trajectory, theirs, atol=30 * tolerance, rtol=0)


@given(st.sampled_from([OTPath(0.1), VPPath(), VEPath(), CosinePath()]), st.floats(0, 1))
def test_straight_time_inverts_tau(path, share):
    straight = Straightened(None, path, (0, path.t_max))
    tau = float(straight.tau(share * path.t_max))
    assert float(straight.tau(straight.time(tau))) == pytest.approx(tau, abs=1e-8)


def test_a_fitted_solver_is_kept_with_the_run_and_tied_to_its_weights(moons_flow, digits_flow):
    solver = moons_flow.fit_solver(4)
    reopened = fmlab.load(moons_flow.run)
    reopened.field = None  # a second fit would call it
    assert reopened.fit_solver(4).times == solver.times and moons_flow.sample(5, solver=solver).nfe == 4
    assert repr(moons_flow.at_step(25).fit_solver(4)) != repr(solver)
    with pytest.raises(ValueError, match="fitted for nfe=4"):
        moons_flow.sample(5, solver=solver, nfe=8)
    with pytest.raises(ValueError, match="another shape"):
        digits_flow.sample(5, solver=solver)
