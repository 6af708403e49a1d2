"""Vision models of the transformers library, behind the name `transformers/MODEL_TYPE`."""

import math
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from inspect import signature
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ssl_framework.errors import import_extra


class TransformersNetwork(nn.Module):
    """Gives a model's pooled output. Without a pooler, it gives the class token, or else the mean of the last layer.

    Args:
        config: The model's configuration, as in its config.json.
        pooler: False removes the pooling layer, for weights that don't include it.
        output: The name of the pooled output.
    """

    def __init__(
        self,
        model_type: str,
        /,
        config: dict[str, Any] | None = None,
        pooler: bool = True,
        output: str = "pooler_output",
    ) -> None:
        super().__init__()
        with transformers_for(model_type) as library:
            settings = library.AutoConfig.for_model(model_type, **config or {})
            self.model = library.AutoModel.from_config(settings).float()
        if not pooler:
            self.model.pooler = None
        self._output, self._inputs = output, tuple(signature(self.model.forward).parameters)
        names = [name for name, _ in self.model.named_parameters()]
        self._has_class_token = any(name.endswith("cls_token") for name in names)
        self._mask_tokens = [name for name in names if name.endswith("mask_token")]

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_maps(x)[0]

    def forward_maps(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        output = self.model(**inputs_for(self.model, self._inputs, x))
        last = grid = output.last_hidden_state
        if last.ndim == 3:  # tokens, of which the last ones form a grid with the image's proportions
            (height, width), patch = x.shape[2:], getattr(self.model.config, "patch_size", None)
            rows, columns = (math.isqrt(last.shape[1] * a // b) for a, b in ((height, width), (width, height)))
            if isinstance(patch, int) and (height // patch) * (width // patch) <= last.shape[1]:
                rows, columns = height // patch, width // patch
            grid = last[:, -(rows * columns) :].mT.unflatten(2, (rows, columns))
        if (pooled := getattr(output, self._output, None)) is None:
            pooled = last[:, 0] if self._has_class_token else grid.mean((2, 3))
        if self.training:  # DDP fails on a parameter without a gradient. Freezing it would change a saved optimiser
            for name in self._mask_tokens:
                pooled = pooled + 0 * attrgetter(name)(self.model).sum()
        return pooled.flatten(1), [grid]


def inputs_for(model: Any, names: Collection[str], x: Tensor) -> dict[str, Any]:
    """The arguments that give (B, C, H, W) images to a model whose `forward` has the parameters `names`."""
    if "spatial_shapes" not in names:
        return {"pixel_values": x} | ({"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in names else {})
    # SigLIP 2's NaFlex models take a row of flat patches, with the shape of their grid.
    side = model.config.patch_size
    grid = x.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)  # (B, rows, columns, P, P, C)
    patches = grid.flatten(3).flatten(1, 2)
    return {
        "pixel_values": patches,
        "pixel_attention_mask": x.new_ones(patches.shape[:2], dtype=torch.long),
        "spatial_shapes": torch.stack([x.new_full(x.shape[:1], n, dtype=torch.long) for n in grid.shape[1:3]], 1),
    }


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
