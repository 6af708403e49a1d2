"""What a run takes from its surroundings: the devices and launcher that it finds, and a console free of noise."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ssl_framework.console import announce
from ssl_framework.errors import setting

_IDLE_WARNINGS = (
    "The number of training batches",  # `RunRecord` lowers the interval
    "[GT]PU available but not used",  # the CPU recipes ask for the CPU
    r".*isinstance\(treespec, LeafSpec\)",  # between Lightning and torch
    r"(?s).*(``instantiate_classes`` was deprecated|JsonargparseDeprecationWarning)",  # and jsonargparse
    "(?s).*skip_none parameter",  # whose successor its older releases lack
)


def settings_for_here(trainer: Any) -> dict[str, Any]:
    """What to change in the `trainer` section of a config. config.yaml keeps the section as it was given."""
    return _layout(trainer) | _precision(trainer)


def _layout(trainer: Any) -> dict[str, Any]:
    """Take the numbers of devices and nodes from torchrun or SLURM, so that users give them only once."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // per_node
    elif os.environ.get("SLURM_NTASKS_PER_NODE", "").isdecimal() and trainer.devices not in (1, "1"):
        per_node, nodes = int(os.environ["SLURM_NTASKS_PER_NODE"]), int(os.environ["SLURM_NNODES"])
        if per_node == 1 and torch.cuda.device_count() > 1:  # a mistake, which Lightning explains
            return {}
    else:
        return {}
    layout: dict[str, Any] = {"devices": per_node} if trainer.devices in ("auto", 1, "1") else {}
    layout |= {"num_nodes": nodes} if trainer.num_nodes == 1 else {}
    return layout | ({"strategy": "ddp"} if trainer.strategy == "auto" and per_node * nodes > 1 else {})


def _precision(trainer: Any) -> dict[str, Any]:
    if trainer.accelerator not in ("auto", "gpu", "cuda") or not torch.cuda.is_available():
        return {}
    has_bf16 = torch.cuda.get_device_capability()[0] >= 8
    if trainer.precision == "bf16-mixed" and not has_bf16:
        announce(f"This GPU only emulates bf16. {setting('trainer.precision', '16-mixed')} is faster on it.")
    is_unset = trainer.precision is None and not trainer.plugins
    return {"precision": "bf16-mixed" if has_bf16 else "16-mixed"} if is_unset else {}


@contextmanager
def quiet_console() -> Iterator[None]:
    """No banners or advertisements from Lightning, and each warning on one line."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for pattern in _IDLE_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        warnings.showwarning = lambda message, *_, **__: announce(f"warning: {message}")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
