"""A CUDA graph on a CPU: a tape of a step's operations, which replays on the very tensors that it was recorded on."""

import re
import traceback
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ssl_framework.callbacks import CudaGraphs, OnlineProbe
from ssl_framework.nn.graphs import Recorder
from ssl_framework.seeding import seeded
from tests.helpers import data, fit

STEPS = 8


def tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def reads_values(operation, args):
    """Whether the host must wait for the device to carry out an operation."""
    if operation is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


def caller():
    frames = [frame for frame in traceback.extract_stack() if not re.search(r"site-packages|tape\.py", frame.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}"


class Tape(TorchDispatchMode):
    def __init__(self, batch):
        super().__init__()
        self.batch, self.operations, self.reads = batch, [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = operation(*args, **kwargs or {})
        if reads_values(operation, args):
            self.reads.append(f"{operation} at {caller()}")
        if operation.namespace == "aten" and not (operation.is_view or torch.Tag.inplace_view in operation.tags):
            self.operations.append((operation, *inputs, [x.detach() for x in tensors(result)]))
        return result

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self, batch):
        for recorded, new in zip(tensors(self.batch), tensors(batch), strict=True):
            recorded.copy_(new)
        for operation, args, kwargs, outputs in self.operations:
            for recorded, new in zip(outputs, tensors(operation(*args, **kwargs)), strict=True):
                if recorded.data_ptr() != new.data_ptr():
                    recorded.copy_(new)


class Conversions(TorchFunctionMode):
    """Notes the reads that never reach the dispatcher on a CPU."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            self.reads.append(f"{function.__name__} at {caller()}")
        return function(*args, **kwargs or {})


class TapeRecorder(Recorder):
    """Stands in for CUDA's part of `Graphed`."""

    def record(self, work):
        with Tape(()) as tape:
            results = work()
        return lambda: tape.replay(()), results

    @contextmanager
    def noting_reads(self, faults):
        with Tape(()) as tape, Conversions(tape.reads):
            yield
        faults += [f"it waits for the device: {read}" for read in tape.reads]


class Tapes(CudaGraphs):
    def _start(self, device):
        return TapeRecorder()


def as_on_a_gpu():
    return patch("ssl_framework.augment.operation.may_branch", lambda _: False)


class Watch:
    """Fits a method with the probe, and watches each step from the end of the host's part to the last callback's end.

    A phase's first step makes the optimiser's moments, and its second is the graph. Each later step is first replayed
    from that graph, then undone, and then taken by the trainer.

    Attributes:
        reads: What each step read to the host.
        moved: The names of the tensors that a step gave another address.
        replays: The loss and the state after each replayed step, from the graph and from the trainer.
        phases: The phase of each step.
    """

    def __init__(self, method, **options):
        self.method, self.probe = method, OnlineProbe()
        self.reads, self.moved, self.replays, self.phases, self.graphs = [], set(), [], [], {}
        self.modes, self.addresses = ExitStack(), {}
        start, end = method.on_train_batch_start, method.on_train_batch_end
        method.on_train_batch_start = lambda *args: (start(*args), self.begin(*args))[0]
        method.on_train_batch_end = lambda *args: (self.finish(*args), end(*args))
        # Only for a graph does the EMA update take its decays as tensors.
        as_for_a_graph = patch("ssl_framework.callbacks.ema.graphs_of", lambda *_: lambda work, inputs: work(*inputs))
        with self.modes, as_on_a_gpu(), as_for_a_graph:
            fit(method, self.probe, datamodule=data(100), limit_train_batches=STEPS + 1, limit_val_batches=0, **options)

    def state(self):
        """Every tensor that outlasts a step."""
        optimizers = [*self.method.trainer.optimizers, self.probe.optimizer]
        names = {
            weight: name for name, weight in (*self.method.named_parameters(), *self.probe.head.named_parameters())
        }
        moments = {f"{names[w]}/{key}": x for o in optimizers for w, own in o.state.items() for key, x in own.items()}
        scheduled = {f"scheduled/{name}": value for name, value in self.method.scheduled.items()}
        return self.method.state_dict() | self.probe.head.state_dict(prefix="probe/") | moments | scheduled

    def copy_of_state(self):
        return {name: x.clone() for name, x in self.state().items()}

    def begin(self, batch, number):
        if number == STEPS:  # an epoch's last step may measure
            return
        position = self.method._seed, 0, 0, number
        with seeded(*position):
            self.method.scheduled.follow(self.method)
        frozen, switches, _ = self.method.scheduled.phase
        self.phases.append(phase := (frozen, *switches.items()))
        self.replayed = None
        if graph := self.graphs.get(phase):
            before = self.copy_of_state()
            with seeded(*position):
                graph.replay(batch)
            self.replayed = self.copy_of_state() | {"loss": graph.loss.clone()}
            for name, x in self.state().items():
                x.copy_(before[name])
        self.tape = Tape(batch)
        self.modes.enter_context(self.tape)
        self.modes.enter_context(Conversions(self.tape.reads))

    def finish(self, outputs, batch, number):
        if number == STEPS:
            return
        self.modes.close()
        self.tape.loss = outputs["loss"]
        self.reads.append(self.tape.reads)
        if self.phases.count(self.phases[-1]) == 2:
            self.graphs[self.phases[-1]] = self.tape
        if self.replayed:
            self.replays.append((self.replayed, self.copy_of_state() | {"loss": outputs["loss"].clone()}))
        for name, x in self.state().items():
            if self.addresses.setdefault(name, x).data_ptr() != x.data_ptr():
                self.moved.add(name)
