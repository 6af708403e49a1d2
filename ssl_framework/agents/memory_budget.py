"""Refusing a replay that wouldn't fit, before hours of play fill it."""

import math
import os
from contextlib import suppress
from pathlib import Path

from ssl_framework.errors import InputError

_GB = 1e9
_CGROUPS = Path("/sys/fs/cgroup")


def require_room(nbytes: int, sequences: int, budget_gb: float, processes: int) -> None:
    """For a replay of `nbytes` in each of a machine's `processes`."""
    needs = f"A replay of {sequences:,} sequences needs {nbytes / _GB:.3g} GB"
    if nbytes > budget_gb * _GB:
        fitting = _round_down(sequences * budget_gb * _GB / nbytes)
        raise InputError(
            f"{needs}, over replay_budget_gb ({budget_gb:g}). Raise that, or lower replay_size to about {fitting:,}."
        )
    if nbytes * processes > (memory := machine_memory()):
        each = f" in each of {processes} processes" if processes > 1 else ""
        fitting = _round_down(0.8 * sequences * memory / processes / nbytes)
        raise InputError(
            f"{needs}{each}, and this machine allows {memory / _GB:.3g} GB. Lower replay_size to about {fitting:,}."
        )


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


def _round_down(count: float) -> int:
    unit = 10 ** max(0, len(str(int(count))) - 2)
    return int(count // unit * unit)
