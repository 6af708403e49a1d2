"""Prioritised replay of overlapping sequences, with each frame kept once, and the check that it fits in memory."""

import math
import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssl_framework.agents.actors import Steps
from ssl_framework.agents.q_learning import priorities, td_errors
from ssl_framework.errors import InputError

_LEAST_PRIORITY = 1e-6  # so that every sequence can be drawn
_GB = 1e9
_SHARE_OF_MEMORY = 0.8  # the share of the machine's memory that a suggested replay_size fills
_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Layout:
    """A sequence starts every `period` steps: `burn_in` steps, `length` to train on, and `n_step` for the returns."""

    burn_in: int
    length: int
    n_step: int
    period: int
    stack: int

    @property
    def span(self) -> int:
        return self.burn_in + self.length + self.n_step


class Sample(NamedTuple):
    """(B, stack - 1 + span, H, W) frames, (B, span) steps, the LSTM states before them, and (B,) weights and keys."""

    frames: Tensor
    steps: Steps
    states: Tensor
    weights: Tensor
    keys: Tensor

    def to(self, device: torch.device) -> "Sample":
        return Sample(*(part.to(device) for part in self[:-1]), self.keys)  # type: ignore[arg-type, call-arg]


class Replay:
    """A ring buffer of each actor's steps. A sequence is a window on the ring, and may span episodes.

    The ring is just long enough that a window is replaced before any of its frames is overwritten.
    """

    def __init__(self, sequences: int, actors: int, image_size: int, width: int, layout: Layout, discount: float):
        self.layout, self.discount, self.actors = layout, discount, actors
        self.time = 0
        windows = math.ceil(sequences / actors)
        ring = windows * layout.period + layout.span + layout.stack - 2
        self.frames = torch.empty(ring, actors, image_size, image_size, dtype=torch.uint8)
        self.frames[ring - layout.stack + 1 :] = 0  # they come before the first sequence, so they can be saved
        self.steps = Steps.zeros(ring, actors)
        self.values = torch.zeros(ring, actors, 2)  # the actor's Q-values of its action and of the best action
        self.states = torch.empty(windows + layout.span // layout.period + 1, actors, 2, width)
        self.priorities = torch.zeros(windows, actors)
        self.numbers = torch.zeros(windows, dtype=torch.long)  # which window of the stream each row holds

    def __len__(self) -> int:
        done = max(0, (self.time - self.layout.span) // self.layout.period + 1)
        return min(done, len(self.priorities)) * self.actors

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.frames, *self.steps, self.values, self.states, self.priorities))

    def steps_until(self, sequences: int) -> int:
        """How many more steps each actor must take before the replay holds that many `sequences`."""
        return max(0, (math.ceil(sequences / self.actors) - 1) * self.layout.period + self.layout.span - self.time)

    def add(self, frames: Tensor, steps: Steps, states: Tensor, values: Tensor) -> None:
        """Store one step of every actor, with the LSTM state that the actor had before the frame."""
        row, period = self.time % len(self.frames), self.layout.period
        for ring, new in zip((self.frames, self.values, *self.steps), (frames, values, *steps), strict=True):
            ring[row] = new
        if self.time % period == 0:
            self.states[self.time // period % len(self.states)] = states
        self.time += 1
        number, rest = divmod(self.time - self.layout.span, period)
        if number >= 0 and not rest:
            self._admit(number)

    def sample(self, count: int, exponent: float, importance_exponent: float) -> Sample:
        """Draw sequences in proportion to priority ** `exponent`. Their importance weights are at most 1."""
        mass = self.priorities.flatten()[: len(self)].double().clamp(min=_LEAST_PRIORITY) ** exponent
        keys = torch.multinomial(mass, count, replacement=True)
        weights = (mass[keys].min() / mass[keys]) ** importance_exponent
        numbers, actors, lead = self.numbers[keys // self.actors], keys % self.actors, self.layout.stack - 1
        rows = (numbers[:, None] * self.layout.period + torch.arange(-lead, self.layout.span)) % len(self.frames)
        steps = Steps(*(ring[rows[:, lead:], actors[:, None]] for ring in self.steps))
        states = self.states[numbers % len(self.states), actors]
        return Sample(self.frames[rows, actors[:, None]], steps, states, weights.float(), keys)

    def update(self, keys: Tensor, errors: Tensor) -> None:
        """Give the sequences just sampled the priorities of their (B, length) errors."""
        self.priorities.view(-1)[keys] = priorities(errors).float().cpu().nan_to_num(0, 0)

    def newest(self, nbytes: float) -> dict[str, Any] | None:
        """The newest sequences that fit in `nbytes`, as plain data for `restore`, or None if there are none."""
        period, lead = self.layout.period, self.layout.stack - 1
        end = max(0, (self.time - self.layout.span) // period + 1)

        def nbytes_of(windows: int) -> int:
            steps = self.time - (end - windows) * period
            per_step = sum(ring[0].nbytes for ring in (self.frames, self.values, *self.steps))
            per_window = self.states[0].nbytes + self.priorities[0].nbytes
            return (lead + steps) * per_step + math.ceil(steps / period) * per_window

        first = end - bisect_right(range(1, len(self) // self.actors + 1), nbytes, key=nbytes_of)
        if first == end:
            return None
        rows = torch.arange(first * period - lead, self.time) % len(self.frames)
        return {
            "shape": self._shape(),
            "frames": self.frames[rows],
            "values": self.values[rows[lead:]],
            "steps": [ring[rows[lead:]] for ring in self.steps],
            "states": self.states[torch.arange(first, math.ceil(self.time / period)) % len(self.states)],
            "priorities": self.priorities[torch.arange(first, end) % len(self.priorities)],
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """Fill an empty replay from `newest`, unless that had other actors or sequences.

        The actors will begin new episodes, so the saved episodes end as if by the time limit.
        """
        if saved["shape"] != self._shape():
            return
        lead, steps = self.layout.stack - 1, Steps(*saved["steps"])
        self.frames[len(self.frames) - lead :] = saved["frames"][:lead]
        for time, frames in enumerate(saved["frames"][lead:]):
            step = Steps(*(field[time] for field in steps))
            self.add(frames, step, saved["states"][time // self.layout.period], saved["values"][time])
        self.steps.last[(self.time - 1) % len(self.frames)] = True
        held = len(self) // self.actors
        self.priorities[:held] = saved["priorities"][self.numbers[:held]]

    def _shape(self) -> list[int]:
        return [*self.frames.shape[1:], self.states.shape[-1], *astuple(self.layout)]

    def _admit(self, number: int) -> None:
        """A new sequence's priority comes from the values that its actor computed anyway."""
        layout, row = self.layout, number % len(self.numbers)
        rows = (number * layout.period + torch.arange(layout.burn_in, layout.span)) % len(self.frames)
        steps, (taken, best) = Steps(*(ring[rows].T for ring in self.steps)), self.values[rows].permute(2, 1, 0)
        self.numbers[row] = number
        errors = td_errors(taken, best, steps, self.discount, layout.n_step)
        self.update(row * self.actors + torch.arange(self.actors), errors)


def require_room(nbytes_of: Callable[[int], int], size: int, least: int, budget_gb: float, processes: int) -> None:
    """Refuse a replay of `size` sequences that exceeds its budget, or the memory that the `processes` share."""
    budget, memory = budget_gb * _GB, machine_memory()
    if nbytes_of(size) > budget:
        problem = f", over replay_budget_gb ({budget_gb:g}). Raise that, or"
    elif nbytes_of(size) * processes > memory:
        each = f" in each of {processes} processes" if processes > 1 else ""
        problem = f"{each}, and this machine allows {memory / _GB:.3g} GB. Use a larger one, or"
    else:
        return
    fitting = bisect_right(range(1, size), min(budget, _SHARE_OF_MEMORY * memory / processes), key=nbytes_of)
    names = "replay_size" if fitting >= least else "replay_size and min_replay_size"
    fix = f"lower {names} to {fitting}" if fitting else "lower actors and replay_size"
    raise InputError(f"A replay of {size:,} sequences needs {nbytes_of(size) / _GB:.3g} GB{problem} {fix}.")


def machine_memory() -> float:
    """The machine's RAM in bytes, or less if a container or a scheduler limits this process."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            own = Path(line.split(":", 2)[2].lstrip("/"))
            for group in (own, *own.parents):
                for file in (_CGROUPS / group / "memory.max", _CGROUPS / "memory" / group / "memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):  # no such version of cgroups, or "max"
                        limits.append(int(file.read_text()))
    return min(limits)
