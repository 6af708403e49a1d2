"""The processes that decode photos. They stay alive from one pass to the next, and leave signals to their parent."""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from multiprocessing import resource_tracker
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from ssl_framework.console import announce
from ssl_framework.data.photos import Crops, PhotoCrops
from ssl_framework.data.stores import LANES, Joined, Store, Stream
from ssl_framework.distributed import slurm_tasks
from ssl_framework.errors import InputError

_MOST_WORKERS = 16
_KNOWS_SENDERS = hasattr(signal, "sigwaitinfo")  # macOS and Windows can't tell who sent a signal
_SIGNALS = {getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "USR1", "USR2") if _KNOWS_SENDERS}

T = TypeVar("T")


def default_workers(devices: int) -> int:
    """Each device's share of the CPUs, up to 16."""
    if slurm_tasks() > 1 and "SLURM_CPUS_PER_TASK" in os.environ:
        return min(max(1, int(os.environ["SLURM_CPUS_PER_TASK"]) - 1), _MOST_WORKERS)  # srun has shared them out
    # Lightning has this rule too, but importing it would add two seconds to every command that doesn't train.
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(max(1, cpus // devices - 1), _MOST_WORKERS)


def _start_method() -> str:
    usual = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return "spawn" if usual == "forkserver" else usual  # a signal to the process group would kill a fork server


def can_fork() -> bool:
    return _start_method() == "fork" and not multiprocessing.current_process().daemon


def forked_map(function: Callable[[Any], T], tasks: Sequence[Any], count: int) -> Iterator[T]:
    """`map` in `count` processes, for work that holds Python's lock. The function should return no tensors."""
    loader: DataLoader[Any] = DataLoader(
        tasks,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=function,
        num_workers=count,
        worker_init_fn=_leave_signals_to_the_parent,
        multiprocessing_context="fork",
        generator=torch.Generator(),
    )
    with _signals_blocked():
        return iter(loader)


class Workers:
    """Up to `count` processes that cut crops from any part of `stores`. They start at the first pass.

    Starting a process takes seconds where it isn't forked, so all of a run's passes share one set.
    """

    def __init__(self, stores: Sequence[Store], count: int, pin_memory: bool = False) -> None:
        self.stores, self.pin_memory = stores, pin_memory
        self.count = _for_lanes(count) if any(isinstance(store, Stream) for store in stores) else count
        self._tasks: list[_Pass | None] = []
        self._loader: DataLoader[Any] | None = None
        self._current: _Pass | None = None

    def can_read(self, store: Store) -> bool:
        parts = (store.first, store.second) if isinstance(store, Joined) else ()
        return any(map(store.shares_source, self.stores)) or (bool(parts) and all(map(self.can_read, parts)))

    def _located(self, store: Store) -> "_Rows":
        # A copy, since spawning a worker moves the store's tensors to shared memory and frees what a view would show.
        rows = store.rows.numpy().copy()
        for number, own in enumerate(self.stores):
            if store.shares_source(own):
                return _Rows(rows, number)
        assert isinstance(store, Joined)
        return _Rows(rows, (self._located(store.first), self._located(store.second)))

    def run(self, job: PhotoCrops) -> Iterator[Crops]:
        """The batches of `job`. If another pass takes the workers in between, this one then picks up where it was."""
        if not self.count:
            yield from job
            return
        order, rows = job.order.numpy(), self._located(job.store)
        while len(order):
            mine = _Pass(rows, order, job.without_images())
            with self._closing_on_failure():
                for crops in self._start(mine, math.ceil(len(order) / job.batch_size)):
                    if isinstance(crops, InputError):
                        raise crops
                    order = order[job.batch_size :]
                    yield crops.opened() if isinstance(crops, _Piped) else crops
                    if self._current is not mine:
                        break

    def close(self) -> None:
        self._loader = self._current = None  # a loader stops its workers when it is dropped

    def _start(self, work: "_Pass", batches: int) -> Iterator["Crops | _Piped | InputError"]:
        # Torch deals the tasks out in turn, so each worker is told of the pass with its first one.
        self._tasks[:], self._current = [work if index < self.count else None for index in range(batches)], work
        if self._loader is not None:
            return iter(self._loader)
        method = _start_method()
        self._loader = DataLoader(
            _Cutter(self.stores),
            batch_size=None,
            sampler=self._tasks,
            num_workers=self.count,
            pin_memory=self.pin_memory,
            worker_init_fn=_leave_signals_to_the_parent,
            multiprocessing_context=method,
            persistent_workers=True,
            generator=torch.Generator(),  # otherwise starting the workers would draw from the global generator
        )
        if method == "spawn" and _KNOWS_SENDERS:
            with _signals_blocked():  # in a block of its own, since starting the tracker unblocks some signals
                resource_tracker.ensure_running()
        with _signals_blocked():
            return iter(self._loader)

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (Exception, KeyboardInterrupt):
            self.close()
            raise


@cache
def _for_lanes(count: int) -> int:
    """The order of a stream's images doesn't depend on the number of workers, provided that it divides `LANES`."""
    usable = max(n for n in range(count + 1) if n == 0 or LANES % n == 0)
    if usable < count:
        announce(f"Shards are read by 1, 2, 4 or {LANES} workers, so {usable} of the {count} are used.")
    return usable


@dataclass
class _Rows:
    """A store, as rows of one that the workers have, or of two joined. Tensors would need shared memory."""

    rows: np.ndarray
    source: "int | tuple[_Rows, _Rows]"

    def of(self, stores: Sequence[Store]) -> Store:
        rows = torch.from_numpy(self.rows)
        if isinstance(self.source, int):
            return replace(stores[self.source], rows=rows)
        return Joined(first=self.source[0].of(stores), second=self.source[1].of(stores), rows=rows)


class _Pass(NamedTuple):
    """One pass, as a worker gets it."""

    images: _Rows
    order: np.ndarray
    job: Callable[[Store, Tensor], PhotoCrops]


@dataclass
class _Piped:
    """`Crops` with arrays in place of tensors, which reach the main process without shared memory."""

    arrays: Crops

    def opened(self) -> Crops:
        _tell_of_full_shared_memory()
        return tree_map_only(np.ndarray, torch.from_numpy, self.arrays)


@cache
def _tell_of_full_shared_memory() -> None:
    announce("Shared memory is full, so images are loaded more slowly. In Docker, use docker run --shm-size=2g.")


class _Cutter(Dataset[Crops | _Piped | InputError]):
    """In a worker: begins a pass when it is given one, and answers each task with its next batch."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self.stores, self.has_room = stores, True

    def __getitem__(self, work: _Pass | None) -> Crops | _Piped | InputError:
        if work is not None:
            store = work.images.of(self.stores)
            self.batches, self.has_room = iter(work.job(store, torch.from_numpy(work.order))), True
        try:
            crops = next(self.batches)
        except InputError as error:
            return error  # if a worker raised it, the message would arrive inside a traceback
        self.has_room = self.has_room and _share(crops)
        return crops if self.has_room else _Piped(tree_map_only(Tensor, Tensor.numpy, crops))


def _share(crops: Crops) -> bool:
    """Move the crops to shared memory, if they fit. The loader would do it in a thread, whose failure hangs the run."""
    try:
        tree_map_only(Tensor, Tensor.share_memory_, crops)
    except RuntimeError:
        return False
    return True


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block signals. A process that is started here inherits the block, and so do all of its threads."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _KNOWS_SENDERS else None
    try:
        yield
    finally:
        if before is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _leave_signals_to_the_parent(_: int) -> None:
    """Make a worker ignore a scheduler's signals, so that the main process can finish its step and save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if _KNOWS_SENDERS:
        threading.Thread(target=_exit_when_the_parent_asks, daemon=True).start()


def _exit_when_the_parent_asks() -> None:
    while signal.sigwaitinfo(_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(0)
