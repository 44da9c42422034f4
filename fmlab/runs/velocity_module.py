"""A flow's whole velocity field as a module that `torch.export` can trace."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from fmlab.objectives.methods import Method
from fmlab.objectives.preconditioning import GaussianSkip, build_predictor
from fmlab.paths import GaussianPath, Row, Time, as_time

TIME_STEP = 1e-7


class _DifferencedPath(GaussianPath):
    """`path`, with rates by central differences in float64: a tracer cannot follow autograd."""

    def __init__(self, path: GaussianPath) -> None:
        self.path = path

    def schedule(self, t: Tensor) -> tuple[Tensor, Tensor]:
        return self.path.schedule(t)

    def rates(self, t: Time) -> Row:
        t = as_time(t)
        later, earlier = (torch.stack(self.schedule(t.double() + step)) for step in (TIME_STEP, -TIME_STEP))
        rates = ((later - earlier) / (2 * TIME_STEP)).to(t.dtype)
        return rates[0], rates[1]


class VelocityModule(nn.Module):
    def __init__(self, net: nn.Module, method: Method, skip: GaussianSkip | None) -> None:
        super().__init__()
        self.net = copy.deepcopy(net)
        self.method = Method(_DifferencedPath(method.path), method.predicts)
        self.skip = skip
        for name, value in skip.list_tensors().items() if skip else ():
            self.register_buffer(name, value.clone())

    def forward(self, t: Tensor, x: Tensor, **conditions: Tensor) -> Tensor:
        skip = self.skip and replace(self.skip, **dict(self.named_buffers(recurse=False)))  # type: ignore[arg-type]
        t = t.reshape(-1).expand(x.shape[0])
        prediction = build_predictor(self.net, self.method, skip)(t.to(x), x, **conditions)
        return self.method.path.convert(prediction, self.method.predicts, "velocity", t.double(), x)
