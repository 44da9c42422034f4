"""The SDE sampler and inpainting, against an exact mixture."""

import numpy as np
import pytest
import torch
from scipy.stats import kstest, norm

import fmlab
from tests.helpers import draw_noise_images

MEANS, WEIGHTS = np.array([[-2.0, -1.0], [2.0, 1.0]]), np.array([0.3, 0.7])
COVARIANCES = np.array([[[0.5, 0.4], [0.4, 1.0]], [[0.3, -0.3], [-0.3, 0.8]]])
MIXTURE = fmlab.GaussianMixture(MEANS, weights=WEIGHTS, covariances=COVARIANCES)


def measure_distance(values, weights, means, variances):
    return kstest(values, lambda x: norm.cdf(x[:, None], means, np.sqrt(variances)) @ weights).statistic


@pytest.mark.parametrize("path", [fmlab.OTPath(), fmlab.VPPath()])
@pytest.mark.parametrize("t", [0.6, 1.0])
def test_sde_has_the_marginals_of_the_path(path, t):
    flow = MIXTURE.flow(path).until(t)
    alpha, sigma = map(float, path.schedule(torch.tensor(flow.t_span[1]).double()))
    x = flow.sample(4000, solver="sde", nfe=48).x
    assert measure_distance(x[:, 0], WEIGHTS, alpha * MEANS[:, 0], alpha**2 * COVARIANCES[:, 0, 0] + sigma**2) < 0.03


def test_sde_noise_depends_on_the_seed_and_the_index_alone():
    flow, options = MIXTURE.flow(), {"solver": "sde", "nfe": 8}
    whole = flow.sample(100, **options).x
    np.testing.assert_allclose(flow.sample(30, start=70, batch_size=7, **options).x, whole[70:])
    assert abs(flow.sample(noise=flow.noise(100), seed=1, **options).x - whole).mean() > 0.5


@pytest.mark.parametrize("known", [-1.0, 0.0])
def test_inpainting_draws_the_conditional_of_a_mixture(known):
    x = MIXTURE.flow().sample(2000, observed=[np.nan, known]).x
    weights = WEIGHTS * norm.pdf(known, MEANS[:, 1], np.sqrt(COVARIANCES[:, 1, 1]))
    slopes = COVARIANCES[:, 0, 1] / COVARIANCES[:, 1, 1]
    means, variances = (
        MEANS[:, 0] + slopes * (known - MEANS[:, 1]),
        COVARIANCES[:, 0, 0] - slopes * COVARIANCES[:, 0, 1],
    )
    assert (x[:, 1] == known).all()
    assert measure_distance(x[:, 0], weights / weights.sum(), means, variances) < 0.05


def test_inpainting_recovers_the_image_that_its_visible_half_belongs_to():
    images, units = draw_noise_images(6, size=4), fmlab.Pixels((3, 4, 4))
    flow = fmlab.GaussianMixture(units.encode(torch.from_numpy(images), 0.5), std=0.01).flow(units=units)
    mask = np.arange(4) < np.full((4, 1), 2)
    completed = flow.sample(observed=images * mask[..., None], mask=mask).x
    assert np.array_equal(completed[:, :, :2], images[:, :, :2])
    assert abs(completed.astype(int) - images).mean() < 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({"mask": [True, False]}, "needs observed"),
        ({"observed": [1.0, 2.0]}, "no unknown value"),
        ({"observed": [1.0, 2.0], "mask": [0.5, 1]}, "only True"),
        ({"observed": [1.0, 2.0, np.nan]}, "must have shape"),
        ({"observed": [np.nan, 2.0], "mask": [True, False]}, "NaN or infinity where mask"),
        ({"observed": [[1.0, np.nan]] * 2, "n": 3}, "2 examples for n=3"),
        ({"solver": "sde", "nfe": 4, "return_log_prob": True}, "own ODE"),
    ],
)
def test_a_bad_request_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MIXTURE.flow().sample(**options)
