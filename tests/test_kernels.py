"""The Triton kernels against their torch references: under the interpreter on a CPU, and compiled on a GPU."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fmlab import UNet
from fmlab.nets.kernels import reference
from fmlab.runtime.backends import use_ieee_float32
from tests.helpers import perturb_weights

pytest.importorskip("triton")
from fmlab.nets.kernels import elementwise, fused, normalization

DTYPES = st.sampled_from([torch.float32, torch.float16])  # the interpreter truncates to bf16 where a GPU rounds
SIDES = st.integers(2, 11)


def assert_matches_reference(kernel, *arguments):
    error = fused.measure_error(kernel, getattr(reference, kernel.__name__), arguments)
    assert error < fused.TOLERANCES[arguments[0].dtype] / 3


def make_tensor(device, dtype, *shape):
    return torch.empty(shape, dtype=dtype, device=device, requires_grad=True)


@settings(max_examples=20)
@given(
    st.sampled_from([(8, 2), (40, 2), (48, 4), (64, 16), (96, 8), (144, 8), (168, 4)]),
    SIDES,
    SIDES,
    st.sampled_from([0, 1, 2]),
    st.booleans(),
    st.booleans(),
    DTYPES,
)
def test_normalize_values_and_gradients(device, grouping, height, width, time_parts, has_bias, silu, dtype):
    channel_count, group_count = grouping
    x = make_tensor(device, dtype, 2, channel_count, height, width)
    vector = make_tensor(device, torch.float32, channel_count)
    time = make_tensor(device, dtype, 2, time_parts * channel_count) if time_parts else None
    arguments = (x, vector, vector, vector if has_bias else None, time, group_count, silu)
    assert normalization.can_normalize(*arguments)
    assert_matches_reference(normalization.normalize, *arguments)


def test_normalize_keeps_its_digits_under_a_large_mean(device):
    x = (1e4 + torch.randn(1, 16, 12, 12, generator=torch.Generator().manual_seed(0))).to(device)
    ones = torch.ones(16, device=device)
    actual, _ = normalization.normalize(x, ones, 0 * ones, None, None, 4, False)
    torch.testing.assert_close(actual.double(), torch.nn.functional.group_norm(x.double(), 4), atol=3e-3, rtol=0)


@settings(max_examples=10)
@given(st.sampled_from([8, 64, 72]), st.sampled_from([8, 80]), SIDES, SIDES, st.booleans(), DTYPES)
def test_elementwise_values_and_gradients(device, first_count, second_count, height, width, flag, dtype):
    x, other = (make_tensor(device, dtype, 2, count, 2 * height, 2 * width) for count in (first_count, second_count))
    assert_matches_reference(elementwise.add, x, x if flag else None, make_tensor(device, torch.float32, first_count))
    assert_matches_reference(elementwise.resample, x, flag)
    assert_matches_reference(elementwise.concatenate, x, other)


def compute_output_and_gradients(net, x, **keywords):
    x = x.clone().requires_grad_()
    with use_ieee_float32():
        y = net(torch.tensor([0.3], device=x.device), x, **keywords)
        return [y, *torch.autograd.grad(y.square().sum(), [x, *net.parameters()])]


@pytest.mark.parametrize(
    "width, light, recompute, size", [(16, False, True, (4, 4)), (16, True, False, (5, 6)), (12, False, False, (5, 4))]
)
def test_fused_unet_matches_the_reference(device, width, light, recompute, size):
    """Odd sizes and channel counts that are no multiple of 8 mix kernels with their references."""
    torch.manual_seed(0)
    net = perturb_weights(UNet(3, width, (1, 2), 1, light=light)).to(device)
    net.recompute = recompute
    x = torch.randn(1, 3, *size, device=device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The fused")
        actual = compute_output_and_gradients(net, x, kernels=fused.FUSED)
    assert normalization.normalize in fused.FUSED.normalize.implementations.values()
    for value, expected in zip(actual, compute_output_and_gradients(net, x), strict=True):
        assert (value - expected).norm() <= 1e-3 * expected.norm() + 1e-4


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, up):
        return reference.resample(x, up)

    @staticmethod
    def backward(ctx, gradient):
        return reference.resample(gradient, False), None


@pytest.mark.parametrize(
    "kernel, message",
    [
        (lambda x, up: 1.01 * reference.resample(x, up), "relative error 0.01"),
        (lambda x, up: torch.nan * reference.resample(x, up), "relative error nan"),
        (WrongGradient.apply, "relative error 0.75"),
        (lambda x, up: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_reference_replaces_a_faulty_kernel(device, kernel, message):
    checked = fused.CheckedKernel(kernel, reference.resample, lambda *_: True)
    x = torch.randn(1, 8, 2, 2, device=device, requires_grad=True)
    with pytest.warns(UserWarning, match=message):
        y = checked(x, True)
    assert torch.equal(y, reference.resample(x, True))
    assert (torch.autograd.grad(y.sum(), x)[0] == 4).all()
