"""The error of an fp16 network, emulated on a CPU. Argument: an .npz file of CIFAR-10 `images`."""

import sys

import numpy as np
from torch import Tensor, nn

import fmlab
from fmlab.samplers.plans import SOLVERS, Plan
from fmlab.samplers.solvers import compute_batch_norm


def round_to_fp16(x: Tensor) -> Tensor:
    return x.half().float()  # its gradient is rounded too


def emulate_fp16(net: nn.Module) -> None:
    for module in net.modules():
        is_layer = isinstance(module, nn.Conv2d | nn.Linear)
        if is_layer:
            module.weight.data = round_to_fp16(module.weight.data)
            module.register_forward_pre_hook(lambda _, inputs: round_to_fp16(inputs[0]))
        if is_layer or type(module).__name__ in ("ResnetBlock2D", "Attention"):
            module.register_forward_hook(lambda _, inputs, output: round_to_fp16(output))


def main() -> None:
    flow = fmlab.load("google/ddpm-cifar10-32", device="cpu")
    images, x0 = np.load(sys.argv[1])["images"][:3], flow.noise(3)
    reference = flow.transport(x0, Plan(SOLVERS["adaptive"], tolerance=3e-6)).x
    dopri5 = [Plan(SOLVERS["dopri5"], tolerance=tolerance, norm=compute_batch_norm) for tolerance in (1e-5, 1e-4, 1e-3)]
    others = [
        Plan(SOLVERS["adaptive"], tolerance=1e-4),
        Plan(SOLVERS["adaptive"], tolerance=1e-3),
        Plan(SOLVERS["multistep"], calls=48),
    ]
    for precision, plans in (("float32", dopri5[:1]), ("fp16", dopri5 + others)):
        if precision == "fp16":
            emulate_fp16(flow.executor.net)
        print(f"{precision}: bits/dim {flow.bits_per_dim(images).round(4)}", flush=True)
        for plan in plans:
            solution = flow.transport(x0, plan)
            levels = 128 * (solution.x - reference).flatten(1).square().mean(1).sqrt()
            name = next(name for name, solver in SOLVERS.items() if solver is plan.solver)
            print(f"  {name}, {plan.calls or plan.tolerance}: NFE {solution.nfe}, {levels.numpy().round(2)}")


if __name__ == "__main__":
    main()
