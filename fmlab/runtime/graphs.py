"""CUDA graphs: a function's kernels, recorded once and then launched together, with no Python between them."""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

MAX_GRAPHS = 4
"""Per function. Each holds memory, so the one that was used least recently is dropped."""
BRANCH_COUNT = 8
TOLERANCE = 0.05
"""Relative to the eager call's effect. Only kernels that accumulate in any order, like attention's gradient, differ."""


def _get_default_generator(device: torch.device) -> torch.Generator:
    """The one that dropout draws from, on the current CUDA device or the CPU."""
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[torch.cuda.current_device()] if is_cuda else torch.default_generator


@cache
def _get_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(1 + BRANCH_COUNT)]


def run_independently(tasks: Sequence[Callable[[], None]], device: torch.device) -> None:
    """Run tasks that share no tensor that they write. In a graph they become branches that overlap."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        for task in tasks:
            task()
        return
    trunk = torch.cuda.current_stream(device)
    branches = _get_streams(device)[1 : 1 + len(tasks)]
    for branch in branches:
        branch.wait_stream(trunk)
    try:
        for task, branch in zip(tasks, cycle(branches)):
            with torch.cuda.stream(branch):
                task()
    finally:  # a branch that is not joined would invalidate the capture
        for branch in branches:
            trunk.wait_stream(branch)


@contextmanager
def record_synchronizations() -> Iterator[list[str]]:
    """Yields a list that, on exit, holds the source location of each call that made the host wait for the GPU."""
    locations: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield locations
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    locations += [f"{r.filename}:{r.lineno}" for r in records if "called a synchronizing" in str(r.message)]


@dataclass
class Recording:
    """A graph with the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    output: Tensor | None

    def replay(self, inputs: dict[str, Tensor]) -> Tensor | None:
        for name, value in inputs.items():
            self.inputs[name].copy_(value)
        self.graph.replay()
        return None if self.output is None else self.output.clone()


def _capture(function: Callable[[], Tensor | None], device: torch.device) -> tuple[torch.cuda.CUDAGraph, Tensor | None]:
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with torch.cuda.stream(_get_streams(device)[0]):
        graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads load batches meanwhile
        try:
            output = function()
        finally:
            try:
                graph.capture_end()
            except RuntimeError:
                # After an invalid capture, torch 2.11 leaves the allocator and the generator in capture mode.
                with suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
                    torch._C._cuda_releasePool(torch.cuda.current_device(), pool)
                valid_graph = torch.cuda.CUDAGraph()
                valid_graph.capture_begin(capture_error_mode="thread_local")
                torch.zeros((), device=device)
                valid_graph.capture_end()
                raise
    return graph, output


def record_graph(function: Callable[..., Tensor | None], inputs: dict[str, Tensor], device: torch.device) -> Recording:
    """Capture `function(**inputs)` without running it."""
    with torch.inference_mode(False):
        static_inputs = {name: torch.zeros_like(value) for name, value in inputs.items()}
    was_collecting = gc.isenabled()
    gc.disable()  # collecting another graph is an illegal call during capture
    torch.cuda.synchronize(device)
    # cuBLAS's workspaces must come from this graph's own pool: torch may free those that it shares with another.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()  # the eager call's activations, which the graph's pool cannot reuse
    try:
        graph, output = _capture(lambda: function(**static_inputs), device)
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_collecting:
            gc.enable()
    return Recording(graph, static_inputs, output)


@dataclass
class _Entry:
    call_count: int = 0
    recording: Recording | None = None


class GraphedFunction:
    """`function`, replayed as a CUDA graph once it has been called `eager_call_count` times with the same shapes.

    Every call has the effect of exactly one eager call. The last eager one must not wait for the GPU. It is then
    captured and replayed from the same state, and the two results must agree. No eager call follows the capture, so
    activations never need memory twice. After any failure the function stays eager, with a warning.

    Args:
        function: Takes tensors by keyword, and returns a tensor or None. Python values are frozen at capture.
        list_state: Returns the tensors that `function` changes in place.
    """

    def __init__(
        self,
        function: Callable[..., Tensor | None],
        device: torch.device,
        description: str,
        list_state: Callable[[], list[Tensor]] = list,
        eager_call_count: int = 2,
    ) -> None:
        self.function = function
        self.device = device
        self.description = description
        self.list_state = list_state
        self.eager_call_count = eager_call_count
        self.has_failed = False
        self.entries: dict[tuple[Any, ...], _Entry] = {}

    def __call__(self, **inputs: Tensor) -> Any:
        if self.has_failed:
            return self.function(**inputs)
        signature = tuple((name, value.shape, value.dtype) for name, value in inputs.items())
        entry = self.entries.pop(signature, _Entry())
        self.entries[signature] = entry
        if len(self.entries) > MAX_GRAPHS:
            del self.entries[next(iter(self.entries))]
        if entry.recording:
            return entry.recording.replay(inputs)
        entry.call_count += 1
        if entry.call_count < self.eager_call_count:
            return self.function(**inputs)
        return self._call_and_record(entry, inputs)

    def _disable(self, reason: str) -> None:
        self.has_failed = True
        self.entries.clear()
        warnings.warn(f"{self.description} runs without a CUDA graph, which is slower: {reason}", stacklevel=2)

    def _call_and_record(self, entry: _Entry, inputs: dict[str, Tensor]) -> Tensor | None:
        state = [tensor.detach() for tensor in self.list_state()]
        try:
            initial = [tensor.clone() for tensor in state]
            expected = [torch.empty_like(tensor) for tensor in state]
        except torch.OutOfMemoryError:
            self._disable("there is no memory to verify one.")
            return self.function(**inputs)
        generator = _get_default_generator(self.device)
        initial_random_state = generator.get_state()
        with record_synchronizations() as locations:
            output = self.function(**inputs)
        if locations:
            self._disable(f"{locations[0]} waits for the GPU.")
            return output

        final_random_state = generator.get_state()
        _copy_tensors(expected, state)
        try:
            recording = record_graph(self.function, inputs, self.device)
            _copy_tensors(state, initial)
            generator.set_state(initial_random_state)
            replayed_output = recording.replay(inputs)
            triples = list(zip(state, expected, initial, strict=True))
            if output is not None and replayed_output is not None:
                triples.append((replayed_output, output, torch.zeros_like(output)))
            if torch.stack([_differs(*triple) for triple in triples]).any():
                self._disable("its replay disagreed with the eager result.")
            else:
                entry.recording = recording
        except RuntimeError as error:
            self._disable(f"capture raised {error}")
        finally:
            _copy_tensors(state, expected)
            generator.set_state(final_random_state)
        return output


def _copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _differs(actual: Tensor, expected: Tensor, initial: Tensor) -> Tensor:
    """A result that is not finite even eagerly is no fault of the graph's."""
    error = (actual - expected).abs().float().norm()
    effect = (expected - initial).abs().float().norm()
    return effect.isfinite() & ~(error <= TOLERANCE * effect)
