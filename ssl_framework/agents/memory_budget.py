"""Refusing a replay that wouldn't fit, before hours of play fill it."""

import math
import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ssl_framework.errors import InputError

_GB = 1e9
_SHARE_OF_MEMORY = 0.8  # that a suggested replay takes
_CGROUPS = Path("/sys/fs/cgroup")


def require_room(nbytes_of: Callable[[int], int], size: int, least: int, budget_gb: float, processes: int) -> None:
    """For a replay of `size` sequences, and no fewer than `least`, in each of a machine's `processes`."""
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
    """Bytes: all of the RAM, or less where a container or a scheduler limits this process."""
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
