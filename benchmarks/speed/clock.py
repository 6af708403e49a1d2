"""Timing and memory, in the same way for every contender."""

import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import psutil
import torch

WARM_UP = 10 if torch.cuda.device_count() else 3  # recording and checking a CUDA graph takes five steps
ROUNDS, TRIAL_ROUNDS = 5, 3


class Clock:
    """`tick` follows each step. After a warm-up, every `steps` of them make a round."""

    def __init__(self, items: int, steps: int, rounds: int | None = None) -> None:
        self.items, self.steps, self.total = items, steps, WARM_UP + (rounds or ROUNDS) * steps
        self._times: list[float] = []
        self._workers = 0

    def tick(self) -> None:
        if torch.cuda.is_initialized() and (len(self._times) + 1 - WARM_UP) % self.steps == 0:
            torch.cuda.synchronize()  # only between rounds, as training itself never waits
        self._times.append(time.perf_counter())
        if len(self._times) == self.total:
            self._workers = sum(child.memory_full_info().uss for child in psutil.Process().children())

    def run(self, steps: Iterable[Any]) -> "Clock":
        for _ in islice(steps, self.total):
            self.tick()
        return self

    def result(self) -> dict[str, Any]:
        """Items a second in each round, and the peak bytes: a GPU's, or this process's with its workers' own."""
        marks = self._times[WARM_UP - 1 :: self.steps]
        rates = [self.items * self.steps / (end - start) for start, end in pairwise(marks)]
        on_a_gpu = torch.cuda.is_initialized() and torch.cuda.max_memory_allocated()
        return {"rates": rates, "memory": on_a_gpu or peak_memory() + self._workers}


def peak_memory() -> int:
    """Outside Linux, the present memory. `getrusage` won't do: it starts from the parent's peak."""
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
    return psutil.Process().memory_info().rss


def repeated(work: Callable[[], Any]) -> Iterator[Any]:
    while True:
        yield work()


def at_its_best(run: Callable[[int, Clock], Clock], items: int, steps: int) -> dict[str, Any]:
    """`run(workers, clock)` with the numbers of workers and threads that do best in a short trial."""
    cores = torch.get_num_threads()

    def measure(setting: tuple[int, int], rounds: int) -> dict[str, Any]:
        torch.set_num_threads(setting[1])
        return run(setting[0], Clock(items, steps, rounds)).result()

    if torch.cuda.is_initialized():  # the cores have nothing to do but load
        cores = min(
            len(os.sched_getaffinity(0)), 16
        )  # as ours. With more, a run would be over before the queue ran dry
        return measure((cores, 1), ROUNDS) | {"note": f"workers {cores}"}
    half = max(1, cores // 2)
    settings = sorted({(0, cores), (half, half), (cores, half), (cores, cores)})
    best = max(settings, key=lambda setting: statistics.median(measure(setting, TRIAL_ROUNDS)["rates"]))
    return measure(best, ROUNDS) | {"note": f"workers {best[0]}, threads {best[1]}"}
