from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(eq=False)
class Ticks:
    """A loader of bare numbers, for a module that makes its own data. `done` says how many a resumed epoch has had."""

    count: int
    done: Callable[[], int] = lambda: 0

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[int]:
        yield from range(self.done(), self.count)

    # Lightning takes a loader with these two to be resumable.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
