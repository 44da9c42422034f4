"""Discrete paths, samplers and bounds, against enumeration and against flow_matching."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import chi2_contingency, chisquare

import fmlab
from fmlab.codecs.tokens import Tokens
from fmlab.flows.discrete import DiscreteDynamics
from fmlab.objectives.discrete import SOURCES, sample_mixture_path

SIZE, LENGTH = 2, 3
STATES = torch.tensor(list(itertools.product(range(SIZE), repeat=LENGTH)))
TRUTH = torch.tensor([0.35, 0.02, 0.03, 0.1, 0.05, 0.15, 0.05, 0.25])
each_source = pytest.mark.parametrize("source", SOURCES)


def build_exact_net(source):
    """log q(x1_i | x_t without i), by enumeration."""

    def compute_logits(t, x):
        x, t = x[:, None], t[:, None, None]
        if source == "masked":
            evidence = ((x == STATES) | (x == SIZE)) + 1e-12
        else:
            evidence = torch.where(x < SIZE, t * (x == STATES) + (1 - t) / SIZE, (x - SIZE == STATES) + 1e-12)
        weights = TRUTH[:, None] * evidence.prod(2, keepdim=True) / evidence
        return torch.einsum("nsl,slv->nlv", weights, F.one_hot(STATES).float()).log()

    return compute_logits


def build_flow(source, net=None):
    objective = SOURCES[source](SIZE)
    units = Tokens((LENGTH,), list(range(SIZE)), "array", False)
    dynamics = DiscreteDynamics(units, objective.t_span, objective)
    field = objective.field(net or build_exact_net(source))
    return fmlab.Flow(field, fmlab.OTPath(), units.shape, units=units, dynamics=dynamics)


def build_inconsistent_net(source):
    """Random conditionals, which belong to no one distribution."""
    source_tokens = SIZE + SOURCES[source](SIZE).extra_tokens
    table = torch.randn(source_tokens**LENGTH, LENGTH, SIZE, generator=torch.Generator().manual_seed(0))
    scale = 1.0 if source == "masked" else 0.5
    return lambda t, x: scale * table[(x * source_tokens ** torch.arange(LENGTH)).sum(1)]


def count_states(samples):
    return np.bincount(np.asarray(samples) @ SIZE ** np.arange(LENGTH)[::-1], minlength=len(STATES))


def assert_distribution(samples, expected):
    counts, expected = count_states(samples), np.asarray(expected, float)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0] / expected.sum() * counts.sum()).pvalue > 1e-3


@each_source
def test_default_sampler_draws_the_exact_distribution(source):
    assert_distribution(build_flow(source).sample(3000).x, TRUTH)


@each_source
def test_one_step_draws_the_product_of_marginals(source):
    marginals = torch.einsum("s,slv->lv", TRUTH, F.one_hot(STATES).float())
    assert_distribution(build_flow(source).sample(3000, nfe=1).x, marginals.gather(1, STATES.T).prod(0))


@each_source
def test_infilling_draws_the_exact_conditional(source):
    samples = build_flow(source).sample(2000, observed=[0, 1, 0], mask=[False, True, False], nfe=48)
    assert_distribution(samples.x, TRUTH * (STATES[:, 1] == 1))


def test_masked_bound_of_the_exact_posterior_is_the_log_probability():
    np.testing.assert_allclose(build_flow("masked").log_prob(STATES), TRUTH.log(), atol=1e-5)


def test_uniform_bound_of_the_exact_posterior_is_tight():
    bounds = build_flow("uniform").log_prob(STATES.repeat(64, 1)).reshape(64, -1).mean(0)
    np.testing.assert_allclose(bounds, TRUTH.log(), atol=0.06)


@each_source
def test_bound_sums_to_at_most_one_and_its_exponential_is_unbiased(source):
    flow = build_flow(source, build_inconsistent_net(source))
    bounds = flow.log_prob(STATES.repeat(512, 1)).reshape(512, -1)
    probabilities = np.exp(bounds).mean(0)
    assert np.exp(bounds.mean(0)).sum() < 0.98
    assert probabilities.sum() == pytest.approx(1, abs=0.05)
    np.testing.assert_allclose(count_states(flow.sample(4000).x) / 4000, probabilities, atol=0.03)


@each_source
def test_samples_depend_on_seed_and_index_alone_and_use_the_budget(source):
    calls = []

    def count_calls(t, x):
        calls.append(len(x))
        return build_exact_net(source)(t, x)

    flow = build_flow(source, count_calls)
    samples = flow.sample(40, nfe=5)
    assert (samples.nfe, calls) == (5, [40] * 5)
    np.testing.assert_array_equal(flow.sample(30, nfe=5, start=10, batch_size=7).x, samples.x[10:])
    assert (flow.sample(40, nfe=5, seed=1).x != samples.x).any()


@each_source
def test_loss_is_stationary_at_the_exact_posterior(source):
    objective, count = SOURCES[source](SIZE), 40_000
    torch.manual_seed(0)
    x1 = STATES[torch.multinomial(TRUTH, count, replacement=True)]
    extras = {"uniform": torch.rand(count, objective.noise_count, LENGTH)} if objective.noise_count else {}
    batch = torch.rand(count), torch.randn(count, LENGTH), x1

    def compute_slope(scale):
        scale = torch.tensor(scale, requires_grad=True)
        losses = objective.estimate_loss(lambda t, x: scale * build_exact_net(source)(t, x), *batch, **extras)
        return float(torch.autograd.grad(losses.mean(), scale)[0])

    assert compute_slope(0.9) < 0 < compute_slope(1.1)


def test_non_finite_logits_raise_solver_error():
    flow = build_flow("masked", lambda t, x: torch.full((*x.shape, SIZE), math.nan))
    for call in (lambda: flow.sample(2), lambda: flow.log_prob(STATES)):
        with pytest.raises(fmlab.SolverError, match="not finite"):
            call()


@pytest.fixture(scope="module")
def peer_path():
    pytest.importorskip("flow_matching")
    from flow_matching.path import MixtureDiscreteProbPath
    from flow_matching.path.scheduler import PolynomialConvexScheduler

    return MixtureDiscreteProbPath(PolynomialConvexScheduler(1.0))


def test_path_equals_flow_matching_on_the_same_random_numbers(peer_path):
    torch.manual_seed(0)
    t, (x0, x1) = torch.rand(50), torch.randint(9, (2, 50, 20))
    torch.manual_seed(1)
    expected = peer_path.sample(x_0=x0, x_1=x1, t=t).x_t
    torch.manual_seed(1)
    assert torch.equal(sample_mixture_path(t, x0, x1, torch.rand(x1.shape)), expected)


@each_source
def test_euler_has_the_distribution_of_flow_matchings_solver(source, peer_path):
    from flow_matching.solver import MixtureDiscreteEulerSolver

    torch.manual_seed(0)
    objective = SOURCES[source](SIZE)
    flow = build_flow(source)
    mask_count = int(source == "masked")

    def compute_posterior(x, t):
        return F.pad(objective.compute_posterior(t, x, flow.field(t, x)), (0, mask_count))

    solver = MixtureDiscreteEulerSolver(compute_posterior, peer_path, SIZE + mask_count)
    x0 = objective.draw_source(torch.randn(20_000, LENGTH))
    expected = count_states(solver.sample(x0, None, time_grid=torch.linspace(0, 1, 4)))
    # The discretization error is large enough to tell three steps from two.
    for nfe, agrees in {3: True, 2: False}.items():
        actual = count_states(flow.sample(20_000, nfe=nfe, solver="euler").x)
        assert (chi2_contingency([actual, expected]).pvalue > 1e-3) == agrees


def test_uniform_posterior_equals_bayes_rule():
    t = torch.full((len(STATES),), 0.6)
    evidence = (0.6 * (STATES[:, None] == STATES) + 0.4 / SIZE).prod(2) * TRUTH
    expected = torch.einsum("ns,slv->nlv", evidence / evidence.sum(1, keepdim=True), F.one_hot(STATES).float())
    posterior = SOURCES["uniform"](SIZE).compute_posterior(t, STATES, build_exact_net("uniform")(t, STATES))
    torch.testing.assert_close(posterior, expected)
