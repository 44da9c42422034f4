"""The execution policy, its fallbacks and the backend flags, as far as a CPU can check them."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import fmlab
from fmlab.runtime import policy
from fmlab.runtime.policy import ExecutionPolicy, Task
from fmlab.runtime.traits import get_traits
from fmlab.training.step import TrainStep
from tests.helpers import TINY, draw_noise_images, on_cpu_only, read_losses, read_weights

UNET, MLP = fmlab.UNet(3, **TINY), fmlab.MLP()
ACCELERATED = "fused kernels, CUDA graphs"


@pytest.mark.parametrize(
    "capability, options, net, task, tolerance, expected",
    [
        (9, {}, UNET, Task.TRAINING, None, f"bf16, {ACCELERATED}"),
        (9, {}, UNET, Task.BUDGET_SOLVE, None, f"fp16, {ACCELERATED}"),
        (9, {}, UNET, Task.CONVERGED_SOLVE, 1e-3, f"fp16, {ACCELERATED}"),
        (9, {}, UNET, Task.CONVERGED_SOLVE, 1e-7, f"float32, {ACCELERATED}"),
        (9, {}, UNET, Task.LIKELIHOOD, 1e-3, "fp16, fused kernels"),
        (9, {}, UNET, Task.REFERENCE, None, f"float32, {ACCELERATED}"),
        (9, {"precision": "bf16"}, UNET, Task.BUDGET_SOLVE, None, f"bf16, {ACCELERATED}"),
        (9, {"precision": "bf16"}, UNET, Task.LIKELIHOOD, 1e-3, "fp16, fused kernels"),
        (9, {"precision": "float32", "compile": False}, UNET, Task.BUDGET_SOLVE, None, "float32"),
        (9, {"compile": True}, UNET, Task.TRAINING, None, f"bf16, {ACCELERATED}"),
        (7, {}, UNET, Task.TRAINING, None, "float32, CUDA graphs"),
        (9, {}, MLP, Task.TRAINING, None, "float32, CUDA graphs"),
        (9, {}, torch.nn.Linear(2, 2), Task.TRAINING, None, "float32"),
        (9, {"compile": True}, torch.nn.Linear(2, 2), Task.CONVERGED_SOLVE, None, "float32, compiled"),
    ],
)
def test_choices_on_a_gpu(monkeypatch, capability, options, net, task, tolerance, expected):
    pytest.importorskip("triton")
    monkeypatch.setattr(policy, "get_compute_capability", lambda device: capability)
    assert str(ExecutionPolicy(torch.device("cuda"), **options).choose_execution(task, net, tolerance)) == expected


def test_subclasses_and_hooks_are_never_frozen_into_a_graph():
    class Subclass(fmlab.UNet):
        pass

    hooked = fmlab.UNet(3, **TINY)
    assert get_traits(hooked).graph_safe
    hooked.stem.register_forward_hook(lambda *_: None)
    assert (
        get_traits(hooked)
        == get_traits(Subclass(3, **TINY))
        == replace(UNET.traits, graph_safe=False, load_kernels=None)
    )


def test_precision_applies_to_sampling_and_is_validated(moons_flow):
    exact, rounded = (fmlab.load(moons_flow.run, precision=name) for name in ("float32", "bf16"))
    assert 1e-5 < abs(rounded.sample(64, nfe=8).x - exact.sample(64, nfe=8).x).mean() < 0.05
    assert (rounded.sample(4).x == exact.sample(4).x).all()
    with pytest.raises(ValueError, match="precision must be one of"):
        fmlab.load(moons_flow.run, precision="fp8")


def test_a_solve_that_overflows_fp16_repeats_in_float32(moons_flow, monkeypatch):
    flow = fmlab.load(moons_flow.run)
    flow.net.stem.weight.mul_(1e6)
    flow.net.hidden[0].weight.mul_(1e-6)
    expected = flow.sample(4, nfe=4).x
    choose = ExecutionPolicy.choose_execution
    monkeypatch.setattr(ExecutionPolicy, "choose_execution", lambda *a: replace(choose(*a), dtype=torch.float16))
    with pytest.warns(UserWarning, match="range of fp16"):
        np.testing.assert_allclose(flow.sample(4, nfe=4).x, expected)
    assert flow.executor.choose_execution(Task.BUDGET_SOLVE).dtype == torch.float32


@on_cpu_only
def test_training_retries_with_a_smaller_micro_batch_when_memory_runs_out(monkeypatch, capsys):
    images, settings = draw_noise_images(40), {"steps": 4, "batch_size": 8, "net": TINY | {"dropout": 0.2}}
    expected = fmlab.train(images, micro_batch=2, **settings).run
    accumulate_pass = TrainStep._accumulate_pass

    def accumulate_within_limit(self, **batch):
        loss = accumulate_pass(self, **batch)  # its gradients must not survive the failure
        if len(batch["t"]) > limit:
            raise torch.OutOfMemoryError
        return loss

    monkeypatch.setattr(TrainStep, "_accumulate_pass", accumulate_within_limit)
    limit = 2
    run = fmlab.train(images, **settings).run
    assert "ran out of memory at micro_batch=4. Retrying with 2." in capsys.readouterr().out
    assert torch.equal(read_weights(run), read_weights(expected)) and read_losses(run) == read_losses(expected)
    limit = 0
    with pytest.raises(MemoryError, match="micro_batch=1"):
        fmlab.train(images, **settings)


FLAGS_PROGRAM = """
import torch
from fmlab.runtime.backends import use_ieee_float32

backends = torch.backends

def read_flags():
    flags = [backend.fp32_precision for backend in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv)]
    for getter in (torch.get_float32_matmul_precision, lambda: backends.cuda.matmul.allow_tf32):
        try:
            flags.append(getter())
        except RuntimeError:
            flags.append("raises")
    return flags

for statement in (
    "pass",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
):
    exec(statement)
    before = read_flags()
    with use_ieee_float32():
        assert set(read_flags()) <= {"none", "ieee", "highest", False}, (statement, read_flags())
    assert read_flags() == before, (statement, before, read_flags())
"""


def test_tf32_is_suspended_and_every_flag_is_restored():
    subprocess.run([sys.executable, "-c", FLAGS_PROGRAM], check=True)  # the flags are global to a process


def test_a_solve_runs_without_tf32():
    seen = set()
    fmlab.Flow(lambda t, x: seen.add(torch.backends.cudnn.conv.fp32_precision) or -x, fmlab.OTPath(), (1,)).sample(1)
    assert seen == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_scores_name_their_precision_and_count_nfe_at_the_papers_tolerance(moons_flow, monkeypatch):
    def evaluate(precision=None, **options):
        flow = fmlab.load(moons_flow.run, precision=precision)
        return fmlab.evaluate(flow, metrics="samples", n=32, **options).iloc[0]

    assert evaluate("bf16", nfe=4)["value"] != evaluate("float32", nfe=4)["value"]
    paper, loose = evaluate(), evaluate(tolerance=0.1)
    monkeypatch.setattr(ExecutionPolicy, "choose_tolerance", lambda *_: 0.1)
    default = evaluate()
    assert default["value"] == loose["value"] != paper["value"] and default["nfe"] == paper["nfe"] > loose["nfe"]
