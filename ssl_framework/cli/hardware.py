"""Trainer settings that follow from the machine and the launcher."""

import os
from typing import Any

import torch

from ssl_framework.console import announce


def settings_for_here(trainer: Any) -> dict[str, Any]:
    """What to change in the `trainer` section of a config. config.yaml keeps the section as it was given."""
    return _layout(trainer) | _precision(trainer)


def _layout(trainer: Any) -> dict[str, Any]:
    """torchrun and SLURM have been told the numbers already."""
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
        announce("This GPU only emulates bf16. --trainer.precision 16-mixed is faster on it.")
    is_unset = trainer.precision is None and not trainer.plugins
    return {"precision": "bf16-mixed" if has_bf16 else "16-mixed"} if is_unset else {}
