"""All that a step reads or changes beside its inputs, in a form that is quick enough to check before every step."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from itertools import chain, compress
from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

Name = tuple[str, str]
"""An owner's name, and that of one of its values."""

_MOST_ITEMS = 2000  # of a longer list or dict, only the length is watched
_OF_TORCH = vars(nn.Module()).keys() - {"training", "_forward_hooks", "_forward_pre_hooks"}


class Holder(NamedTuple):
    """The very dict in which an `owner` keeps its values, and the names in it that don't count."""

    owner: str
    values: Mapping[str, Any]
    ignored: Collection[str] = ()


def holders_of(module: nn.Module) -> Iterator[Holder]:
    """Of the parameters, buffers and other attributes of `module` and of all inside it."""
    for owner, part in module.named_modules():
        yield from (Holder(owner, values) for values in (part._parameters, part._buffers, part._modules))
        yield Holder(owner, vars(part), _OF_TORCH)


def holders_of_optimizer(optimizer: Optimizer) -> Iterator[Holder]:
    """Of its weights, moments and settings, without the rates, which ours read from tensors."""
    yield Holder("optimizer", vars(optimizer), vars(optimizer).keys() - {"state", "param_groups"})
    for number, group in enumerate(optimizer.param_groups):
        yield Holder(f"group {number}", group, ("lr", "weight_decay"))
        for place, weight in enumerate(group["params"]):
            yield from (
                Holder(f"group {number}.{place}", own) for own in ({"weight": weight}, optimizer.state.get(weight, {}))
            )


class State:
    """The values of some `holders`. Listing those takes milliseconds, so it is repeated only after a change.

    Attributes:
        facts: What a graph holds of each value: a number itself, a tensor's address, or an object's identity.
        weights: The parameters that take gradients.
    """

    def __init__(self, holders: Callable[[], Iterable[Holder]]) -> None:
        self._holders = holders
        self._list()

    def refresh(self) -> None:
        if self._outline() != self._listed or not all(map(is_, self._watched(), self._objects)):
            self._list()

    def _list(self) -> None:
        holders = list(self._holders())
        self.values = {
            (owner, name): own[name] for owner, own, ignored in holders for name in own if name not in ignored
        }
        self.facts = {name: _fact(value) for name, value in self.values.items()}
        trained = (value for value in self.values.values() if isinstance(value, nn.Parameter) and value.requires_grad)
        self.weights = list(dict.fromkeys(trained))
        # A dict's view follows the dict, so all values can be compared without a loop in Python.
        inner = [items for value in self.values.values() if (items := _items(value)) is not None]
        short = [items for items in inner if len(items) <= _MOST_ITEMS]
        views = [holder.values.values() for holder in holders]
        self._sized, self._views = views + inner, list(filter(None, views + short))
        self._is_watched = [name not in ignored for _, own, ignored in holders for name in own]
        self._is_watched += [True] * sum(map(len, short))
        self._objects = list(self._watched())
        self._tensors = [value for value in self._objects if isinstance(value, Tensor)]
        self._listed = self._outline()

    def _watched(self) -> Iterator[Any]:
        return compress(chain.from_iterable(self._views), self._is_watched)

    def _outline(self) -> list[int]:
        tensors = self._tensors
        return [*map(len, self._sized), *map(Tensor.data_ptr, tensors), *map(attrgetter("requires_grad"), tensors)]


def _items(value: Any) -> Collection[Any] | None:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | set | deque) else None


def _fact(value: Any, is_item: bool = False) -> Hashable:
    if isinstance(value, Tensor):
        return value.data_ptr(), value.requires_grad
    if isinstance(value, int | float | str):
        return value
    if is_item or (items := _items(value)) is None:
        return id(value)
    return len(items), *(_fact(item, is_item=True) for item in (items if len(items) <= _MOST_ITEMS else ()))
