import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fmlab import MLP, UNet
from fmlab.config.presets import PRESETS
from fmlab.training.muon import orthogonalise
from tests.helpers import perturb_weights

PARAMETERS = {
    "cifar10": 171_268_099,
    "imagenet32": 228_149_507,
    "imagenet64": 295_131_267,
    "imagenet128": 542_804_483,
    "cifar10-small": 35_746_307,
}


@pytest.mark.parametrize("preset", PARAMETERS)
def test_presets_have_the_published_sizes(preset):
    with torch.device("meta"):
        assert sum(weight.numel() for weight in UNet(**PRESETS[preset].net).parameters()) == PARAMETERS[preset]


@given(st.integers(4, 21), st.integers(4, 21), st.sampled_from([1, 2]), st.booleans())
def test_any_image_size_works(height, width, patch, light):
    x = torch.randn(2, 3, height, width)
    y = perturb_weights(UNet(3, 8, (1, 2, 2), 1, patch=patch, light=light))(torch.rand(2), x)
    assert y.shape == x.shape and y.isfinite().all() and y.std() > 0


@pytest.mark.parametrize("net, shape", [(UNet(3, 8, (1, 2), 1, (1,), classes=3), (3, 8, 8)), (MLP(2, classes=3), (2,))])
def test_rows_are_independent_and_see_their_time_and_label(net, shape):
    net, t, x, labels = perturb_weights(net), torch.rand(3), torch.randn(3, *shape), torch.tensor([0, 2, 3])
    y = net(t, x, labels=labels)
    torch.testing.assert_close(y[1:2], net(t[1], x[1:2], labels=labels[1:2]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(y[2], net(t, x)[2])
    assert not torch.allclose(y[0], net(t, x)[0]) and not torch.allclose(y, net(t / 2, x, labels=labels))


def test_mlp_high_frequencies_are_damped_at_high_noise():
    net, x = perturb_weights(MLP(2, fourier=8, bandwidth=30.0, octaves=2)), torch.randn(5, 2)
    before = [net(torch.tensor(t), x) for t in (0.3, 1.0)]
    net.waves.neg_()
    torch.testing.assert_close(net(torch.tensor(0.3), x), before[0])
    assert not torch.allclose(net(torch.tensor(1.0), x), before[1], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_the_unet_compiles_as_one_graph_under_autocast(recompute):
    net = perturb_weights(UNet(3, 8, (1, 2), 1, (1,), classes=3, low_res=True))
    net.recompute = recompute
    t, x = torch.rand(2), torch.randn(2, 3, 8, 8)
    given = {"labels": torch.tensor([0, 1]), "low_res": x}
    with torch.autocast("cpu", torch.bfloat16):
        y = torch.compile(net, fullgraph=True, backend="aot_eager")(t, x, **given)
    y.float().sum().backward()
    assert y.dtype == torch.bfloat16 and all(weight.grad is not None for weight in net.parameters())
    assert (y - net(t, x, **given)).norm() < 0.05 * y.float().norm()


@pytest.mark.parametrize("shape", [(8, 30), (30, 8), (8, 12)])
def test_muon_keeps_singular_vectors_and_flattens_values(shape):
    matrix = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    u, _, vt = torch.linalg.svd(matrix[0], full_matrices=False)
    core = u.T @ orthogonalise(matrix)[0] @ vt.T
    assert (core - torch.eye(8)).abs().max() < 0.35 and (core - core.diag().diag()).abs().max() < 1e-4


@pytest.mark.parametrize("rank", [1, 3, 64])
@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_muon_is_stable_on_kernels_of_any_rank(rank, precision):
    random = torch.Generator().manual_seed(rank)
    values = torch.logspace(0, -6, rank)
    matrix = (torch.randn(4, 64, rank, generator=random) * values) @ torch.randn(4, rank, 1152, generator=random)
    torch.set_float32_matmul_precision(precision)
    try:
        flattened = orthogonalise(matrix)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert 0.6 < torch.linalg.matrix_norm(flattened, 2).min() <= torch.linalg.matrix_norm(flattened, 2).max() < 1.3
