"""Vision models of the transformers library, behind the name `transformers/MODEL_TYPE`."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import signature
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ssl_framework.errors import import_extra


class TransformersNetwork(nn.Module):
    """Gives a model's pooled output. Without a pooler, it gives the class token, or else the mean of the last layer.

    Args:
        config: The model's configuration, as in its config.json.
        pooler: False removes the pooling layer, for weights that don't include it.
    """

    def __init__(self, model_type: str, /, config: dict[str, Any] | None = None, pooler: bool = True) -> None:
        super().__init__()
        with transformers_for(model_type) as library:
            settings = library.AutoConfig.for_model(model_type, **config or {})
            self.model = library.AutoModel.from_config(settings).float()
        if not pooler:
            self.model.pooler = None
        takes_any_size = "interpolate_pos_encoding" in signature(self.model.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if takes_any_size else {}
        self._has_class_token = any(name.endswith("cls_token") for name, _ in self.model.named_parameters())

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_maps(x)[0]

    def forward_maps(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        output = self.model(pixel_values=x, **self._options)
        last = grid = output.last_hidden_state
        if last.ndim == 3:  # tokens, of which the last ones form a square
            side = math.isqrt(last.shape[1])
            if isinstance(patch := getattr(self.model.config, "patch_size", None), int):
                side = min(side, x.shape[-1] // patch)
            grid = last[:, -(side**2) :].mT.unflatten(2, (side, side))
        if (pooled := getattr(output, "pooler_output", None)) is None:
            pooled = last[:, 0] if self._has_class_token else grid.mean((2, 3))
        return pooled.flatten(1), [grid]


@contextmanager
def transformers_for(model_type: str) -> Iterator[ModuleType]:
    """The transformers library, with its reports and progress bars turned off."""
    transformers = import_extra("transformers", f"A {model_type} model")
    logging = transformers.utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    with warnings.catch_warnings(action="ignore"):
        logging.disable_progress_bar()
        try:
            yield transformers
        finally:
            logging.set_verbosity(level)
            if had_bars:
                logging.enable_progress_bar()
