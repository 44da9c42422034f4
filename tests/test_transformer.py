import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fmlab
from fmlab.modalities.transformer import configure_transformer
from fmlab.nets.transformer import join_patches, split_patches
from fmlab.objectives.preconditioning import MAX_RESIDUAL_VARIANCE, GaussianSkip
from tests.helpers import draw_noise_images, perturb_weights

SMALL = {"type": "transformer", "width": 16, "depth": 1}


@given(st.lists(st.tuples(st.integers(1, 7), st.integers(1, 4)), min_size=1, max_size=3))
def test_patches_hold_adjacent_values_and_round_trip(axes):
    sizes, patch = zip(*axes, strict=True)
    x = 1 + torch.rand(2, 3, *sizes)
    patches = split_patches(x, patch)
    first = patches.flatten(1, -2)[1, 0]
    assert torch.equal(first[first > 0], x[1, :, *map(slice, patch)].flatten())
    assert torch.equal(join_patches(patches, patch, sizes), x)


@pytest.mark.parametrize("shape", [(2, 13), (3, 7, 5), (1, 5, 3, 4)])
def test_every_input_reaches_its_own_row_only(shape):
    options = {"patch": 2, "classes": 3, "context_shape": shape, "aligned": True, "low_res": True}
    net = perturb_weights(fmlab.Transformer(shape, 16, 2, **options))
    x, context, low_res = torch.randn(3, 2, *shape)
    inputs = {"t": torch.rand(2), "x": x, "labels": torch.tensor([0, 1]), "context": context, "low_res": low_res}
    output = net(**inputs)
    assert output.shape == x.shape
    for name, value in inputs.items():
        changed = net(**inputs | {name: value[[1, 1]]})
        assert not torch.allclose(changed[0], output[0])
        torch.testing.assert_close(changed[1], output[1])
    missing = net(**inputs | {"context": torch.full_like(context, torch.nan), "labels": torch.tensor([3, 3])})
    torch.testing.assert_close(net(**inputs | {"context": None, "labels": None}), missing)


def test_rotary_attention_depends_on_the_offset_alone():
    net = perturb_weights(fmlab.Transformer((1, 6, 6), 16, 1))
    block, outputs = net.blocks[0], []
    for corner in ((0, 0), (3, 2)):
        h = torch.zeros(1, 6, 6, 16)
        h[0, corner[0] : corner[0] + 2, corner[1] : corner[1] + 3] = torch.arange(96.0).sin().reshape(2, 3, 16)
        block.qkv.bias.data.zero_()
        outputs.append(block._attend(4 * h, net.cos, net.sin)[0, *corner])
    torch.testing.assert_close(*outputs)
    assert not torch.allclose(outputs[1], block._attend(4 * h, net.cos**0, 0 * net.sin)[0, *corner], atol=1e-3)


def test_recomputation_and_autocast_keep_the_gradients():
    net, x = perturb_weights(fmlab.Transformer((2, 9), 16, 2)), torch.randn(3, 2, 9)
    gradients = []
    for net.recompute, is_autocast in ((False, False), (True, False), (False, True)):
        with torch.autocast("cpu", enabled=is_autocast):
            loss = net(torch.tensor(0.3), x).float().square().sum()
        gradients.append(torch.cat([part.flatten() for part in torch.autograd.grad(loss, net.list_hidden_matrices())]))
    torch.testing.assert_close(gradients[1], gradients[0])
    assert (gradients[2] - gradients[0]).norm() < 0.1 * gradients[0].norm()


def test_default_patches_bound_the_positions():
    shapes = [(1, 8, 8), (3, 32, 32), (1, 28, 28), (2, 1001), (1, 9, 65, 65)]
    patches = [configure_transformer(shape, "tiny")["patch"] for shape in shapes]
    assert patches == [[1, 1], [4, 4], [4, 4], [16], [4, 32, 32]]


def test_data_prediction_is_the_exact_field_of_a_narrow_gaussian_at_the_networks_output():
    method, mean = fmlab.METHODS["fm-ot"], torch.randn(1, 1, 6)
    skip = GaussianSkip(torch.zeros(1, 1, 6), torch.full((1, 1, 6), 4.0), separate_channels=True, predicts_data=True)
    t, x = torch.tensor(0.8), torch.randn(5, 1, 6)
    gain = (t * MAX_RESIDUAL_VARIANCE - (1 - t)) / (t**2 * MAX_RESIDUAL_VARIANCE + (1 - t) ** 2)
    actual = skip.wrap_network(lambda t, x: mean / 2, method)(t, x)
    torch.testing.assert_close(actual, mean + gain * (x - t * mean), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("patch", "predicts_data"), [(4, False), (32, True)])
def test_learns_two_modes_of_a_series(patch, predicts_data, tmp_path):
    generator = np.random.default_rng(0)
    wave = np.sin(np.arange(31) / 2)
    series = generator.choice([-1, 1], (500, 1)) * wave + 0.05 * generator.standard_normal((500, 31))
    fmlab.train(series[..., None], net=SMALL | {"patch": patch}, steps=200, lr=0.03, run=tmp_path / "run")
    flow = fmlab.load(tmp_path / "run")
    amplitudes = flow.sample(100, nfe=12).x[..., 0] @ wave / (wave @ wave)
    assert flow.skip.predicts_data == predicts_data
    assert (abs(abs(amplitudes) - 1) < 0.3).mean() > 0.7  # a Gaussian gives 0.29


def test_name_selects_it_for_labelled_super_resolution():
    images = draw_noise_images(20, size=6)
    flow = fmlab.train(images, net="transformer", labels=np.arange(20) % 2, upscale=2, steps=1, batch_size=4)
    assert isinstance(flow.net, fmlab.Transformer)
    assert flow.sample(low_res=images[:2, ::2, ::2], labels=1, nfe=2).x.shape == (2, 6, 6, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"heads": 3}, "multiple of 2"), ({"patch": [2]}, "one value or 2"), ({"widht": 8}, "width")],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        fmlab.train("digits", net=SMALL | arguments)
