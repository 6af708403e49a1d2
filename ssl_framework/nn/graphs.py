"""Runs a function as a CUDA graph, for as long as that gives what the function itself would.

A graph repeats the device's work on fixed addresses, and none of the Python. So a function is first watched for what a
graph would miss, and its first replays are compared with plain calls from the same state and seed.
"""

import pickle
import random
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ssl_framework.console import announce
from ssl_framework.errors import first_line
from ssl_framework.nn.state import Name, State

Results = dict[str, Any]
"""By name, a tensor or a list of tensors. Inputs and results are copied between calls, so their shapes are fixed."""

_Watching = Callable[[list[str]], AbstractContextManager[None]]

_WARM_UPS, _CHECKS = 2, 3
_CHECK_EVERY, _MOST_CHANGES, _MOST_GRAPHS = 1000, 4, 64
_TOLERANCE, _LIST_TOLERANCE = 1e-3, 5e-2  # a GPU adds up gradients in any order, and maybe in 16 bits


class Unfit(Exception):
    """Says why a graph can't stand in for a function."""


class Recorder:
    """CUDA's part, for all graphs of a run. The current stream mustn't be the default one.

    The graphs run in turn, so they share their memory, and cuBLAS's workspace. Freeing one could free those, so they
    all stay until `close`.
    """

    def __init__(self) -> None:
        self.is_closed = False
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, work: Callable[[], Results]) -> tuple[Callable[[], None], Results]:
        """A function that repeats `work`, and the tensors into which it writes the results."""
        pool, number = self._graphs[0].pool() if self._graphs else None, len(self._graphs)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        # Other threads go on pinning the loader's batches.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            results = work()
        self._graphs.append(graph)
        return lambda: self._graphs[number].replay(), results

    def close(self) -> None:
        self.is_closed = True
        self._graphs.clear()

    @contextmanager
    def noting_reads(self, faults: list[str]) -> Iterator[None]:
        """A read would break off a recording, after which CUDA's random numbers can be unusable."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        reads = (each for each in caught if "called a synchronizing" in str(each.message))
        faults += [f"it waits for the device at {read.filename}:{read.lineno}" for read in reads]


@dataclass
class _Graph:
    facts: dict[Name, Hashable]
    changes: int = 0
    calls: int = 0
    inputs: list[Tensor] = field(default_factory=list)
    results: Results = field(default_factory=dict)
    replay: Callable[[], None] = lambda: None

    def run(self, tensors: list[Tensor]) -> Results:
        torch._foreach_copy_(self.inputs, tensors)
        self.replay()
        return self.results


class Graphed:
    """The graphs of one function: one for each `phase` and each shape of its inputs. `title` names it in notes.

    Attributes:
        state: All that the function reads or changes beside its inputs. Each call refreshes it first.
        refusal: Why the function runs plainly from now on, or None.
        replays: How many calls a graph has answered alone.
    """

    def __init__(self, title: str, recorder: Recorder, state: State) -> None:
        self.title, self.state, self.replays, self._recorder = title, state, 0, recorder
        self.refusal: str | None = None
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(
        self,
        function: Callable[..., Results],
        inputs: tuple[Any, ...],
        phase: Hashable = None,
        watching: _Watching = lambda _: nullcontext(),
    ) -> Results:
        """`function(*inputs)`. The next call overwrites its results. `watching` notes more that a graph would miss."""
        self.state.refresh()
        if not self.is_on:
            return function(*inputs)
        taken: list[Results] = []  # a plain call counts as the step, whatever is found afterwards
        try:
            return self._call(function, inputs, phase, watching, taken)
        except Unfit as error:
            self.refusal = first_line(error)
        except torch.OutOfMemoryError:
            self.refusal = "the device hasn't the memory, for this or any other part"
            self._recorder.close()
        self.release()
        announce(f"{self.title} goes on without a CUDA graph, because {self.refusal}.")
        return taken[0] if taken else function(*inputs)

    @property
    def is_on(self) -> bool:
        return not (self.refusal or self._recorder.is_closed)

    def release(self) -> None:
        self._graphs.clear()

    def _call(
        self,
        function: Callable[..., Results],
        inputs: tuple[Any, ...],
        phase: Hashable,
        watching: _Watching,
        taken: list[Results],
    ) -> Results:
        leaves, layout = tree_flatten(inputs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        shapes = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        graph, device = self._graph_for((phase, shapes)), tensors[0].device
        graph.calls += 1
        if graph.calls > _WARM_UPS + _CHECKS and graph.calls % _CHECK_EVERY:
            self.replays += 1
            return graph.run(tensors)
        if graph.calls < _WARM_UPS:  # this one allocates, compiles and chooses kernels
            return function(*inputs)
        if graph.calls == _WARM_UPS:
            faults: list[str] = []
            with watching(faults), _noting_draws(faults, device), self._recorder.noting_reads(faults):
                taken.append(function(*inputs))
            if faults:
                raise Unfit(faults[0])
            return taken[0]
        if not graph.inputs:
            copies = tree_map_only(Tensor, Tensor.clone, leaves)
            graph.inputs = [leaf for leaf in copies if isinstance(leaf, Tensor)]
            with _undone(self.state, device):
                graph.replay, graph.results = self._recorder.record(lambda: function(*tree_unflatten(copies, layout)))
        with _undone(self.state, device) as (changed, before):
            replayed = tree_map_only(Tensor, Tensor.clone, changed | graph.run(tensors))
        taken.append(function(*inputs))
        _require_same(replayed, changed | taken[0], before)
        return taken[0]

    def _graph_for(self, key: Hashable) -> _Graph:
        """A graph holds the Python values and the addresses that it was recorded with, so a change starts a new one."""
        facts = self.state.facts
        if (graph := self._graphs.get(key)) is None:
            if len(self._graphs) == _MOST_GRAPHS:
                raise Unfit(f"it has over {_MOST_GRAPHS} phases and shapes")
            graph = self._graphs[key] = _Graph(facts)
        elif facts is not graph.facts and facts != graph.facts:
            if graph.changes == _MOST_CHANGES:
                name = next(name for name in facts | graph.facts if facts.get(name) != graph.facts.get(name))
                raise Unfit(f"{_spelt(name)} keeps being replaced. Keep it in a tensor, and change that in place")
            graph = self._graphs[key] = _Graph(facts, graph.changes + 1)
        graph.facts = facts
        return graph


def _spelt(name: Name) -> str:
    return ".".join(filter(None, name))


@contextmanager
def _noting_draws(faults: list[str], device: torch.device) -> Iterator[None]:
    def generators() -> bytes:
        of_torch = None if device.type == "cpu" else torch.get_rng_state().numpy()
        return pickle.dumps([random.getstate(), np.random.get_state(), of_torch])

    before = generators()
    yield
    faults += ["it draws random numbers on the host"] * (generators() != before)


@contextmanager
def _undone(state: State, device: torch.device) -> Iterator[tuple[dict[str, Tensor], dict[str, Tensor]]]:
    """Put the tensors and the random numbers back after a trial. Gives the tensors and their earlier values."""
    named = {_spelt(name): value for name, value in state.values.items() if isinstance(value, Tensor)}
    tensors = {name: value.detach() for name, value in named.items() if not value.is_inference()}
    before = {name: value.clone() for name, value in tensors.items()}
    try:
        with torch.random.fork_rng([device] * (device.type == "cuda")):
            yield tensors, before
    except (Unfit, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        raise Unfit(f"recording it failed: {first_line(error.__context__ or error)}") from error
    finally:
        for name, value in tensors.items():
            value.copy_(before[name])


def _require_same(replayed: Results, plain: Results, before: Mapping[str, Tensor]) -> None:
    """A tensor that outlasts the call is judged by how far it has moved."""

    def length(tensors: Any) -> Tensor:
        norms = [tensor.double().norm() for tensor in tree_leaves(tensors) if tensor is not None]
        return torch.stack(norms).norm() if norms else torch.zeros(())

    for name in replayed.keys() ^ plain.keys():
        raise Unfit(f"it doesn't always give {name}")
    for name, value in plain.items():
        pairs = [
            pair for pair in zip(tree_leaves(value), tree_leaves(replayed[name]), strict=True) if pair[0] is not None
        ]
        if all(torch.equal(*pair) for pair in pairs):
            continue
        size = length(value.double() - before[name].double() if name in before else value)
        error = length([ours.double() - theirs.double() for ours, theirs in pairs])
        # Under 16-mixed, a step may overflow both ways.
        if size.isfinite() and not error <= size * (_LIST_TOLERANCE if isinstance(value, list) else _TOLERANCE):
            raise Unfit(f"a replay gave another {name} than the same step without a graph")
