from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor


class Scalars(dict[Hashable, Tensor]):
    """Numbers that change during a run, by name. Each is a 0-dimensional tensor that keeps its address.

    A CUDA graph would freeze a Python number at the value that it had when the graph was captured.
    """

    def __init__(self) -> None:
        super().__init__()
        self._written: dict[Hashable, float] = {}

    def write(self, values: Mapping[Any, float], device: torch.device) -> None:
        """Write those `values` that have changed. This doesn't wait for the device."""
        for name, value in values.items():
            if name not in self or self[name].device != device:
                with torch.inference_mode(False):  # so that a fit after `validate` can write to it
                    self[name] = scalar(value, device)
            elif value != self._written[name]:
                self[name].fill_(value)
            self._written[name] = value


def scalar(value: float, device: torch.device) -> Tensor:
    """A CPU keeps Python's precision. A GPU's fused optimisers take only float32."""
    return torch.full((), value, device=device, dtype=torch.float64 if device.type == "cpu" else torch.float32)
