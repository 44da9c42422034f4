"""CUDA graph semantics on a CPU: a replay repeats the recorded operations on the same tensors, with no Python."""

from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fmlab.runtime import graphs
from fmlab.runtime.policy import ExecutionPolicy, Task
from fmlab.runtime.traits import get_traits


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class SimulatedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []
        self.overwritten = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        values = dict(zip((parameter.name for parameter in operator._schema.arguments), arguments, strict=False))
        for parameter in operator._schema.arguments:
            if parameter.alias_info and parameter.alias_info.is_write:
                written = list_tensors((values | keywords).get(parameter.name))
                self.overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = operator(*arguments, **keywords)
        if not operator.is_view and operator.namespace == "aten":
            self.operations.append((operator, arguments, keywords, list_tensors(result)))
        return result

    @torch.no_grad()
    def replay(self):
        for operator, arguments, keywords, outputs in self.operations:
            for output, value in zip(outputs, list_tensors(operator(*arguments, **keywords)), strict=True):
                output.data.copy_(value)


def record_graph(function, inputs, device):
    static_inputs = {name: value.clone() for name, value in inputs.items()}
    with torch.random.fork_rng([]), SimulatedGraph() as graph:
        output = function(**static_inputs)
    for tensor, value in reversed(graph.overwritten):  # a real capture runs nothing
        tensor.data.copy_(value)
    return graphs.Recording(graph, static_inputs, output)


@contextmanager
def record_synchronizations():
    with SimulatedGraph() as graph:
        yield (locations := [])
    locations += [str(operator) for operator, *_ in graph.operations if "_local_scalar_dense" in str(operator)]


def simulate_graphs(monkeypatch):
    choose_execution = ExecutionPolicy.choose_execution

    def choose_with_graphs(policy, task, net, tolerance=None):
        uses_graphs = get_traits(net).graph_safe and policy.compile is not False and task is not Task.LIKELIHOOD
        return replace(choose_execution(policy, task, net, tolerance), graphs=uses_graphs)

    monkeypatch.setattr(ExecutionPolicy, "choose_execution", choose_with_graphs)
    monkeypatch.setattr(graphs, "record_graph", record_graph)
    monkeypatch.setattr(graphs, "record_synchronizations", record_synchronizations)
