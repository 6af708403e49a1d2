"""The devices and the precision that the `trainer` section of a config comes to on this machine."""

import os
from typing import Any

import torch
from jsonargparse import Namespace

from ssl_framework.console import announce
from ssl_framework.distributed import slurm_tasks
from ssl_framework.errors import setting


def settings_for_here(trainer: Namespace, cpu_bfloat16: bool = False) -> dict[str, Any]:
    """What to change in the `trainer` section of a config. config.yaml keeps the section as it was given."""
    tunes = is_on_cuda(trainer) and trainer.benchmark is None and not trainer.deterministic
    return _layout(trainer) | _precision(trainer, cpu_bfloat16) | ({"benchmark": True} if tunes else {})


def _layout(trainer: Namespace) -> dict[str, Any]:
    """Take the numbers of devices and nodes from torchrun or SLURM, so that users give them only once."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // per_node
    elif slurm_tasks() and os.environ.get("SLURM_NTASKS_PER_NODE", "").isdecimal() and trainer.devices not in (1, "1"):
        per_node, nodes = int(os.environ["SLURM_NTASKS_PER_NODE"]), int(os.environ["SLURM_NNODES"])
        if per_node == 1 and torch.cuda.device_count() > 1:  # a mistake, which Lightning explains
            return {}
    else:
        return {}
    layout: dict[str, Any] = {"devices": per_node} if trainer.devices in ("auto", 1, "1") else {}
    layout |= {"num_nodes": nodes} if trainer.num_nodes == 1 else {}
    return layout | ({"strategy": "ddp"} if trainer.strategy == "auto" and per_node * nodes > 1 else {})


def _precision(trainer: Namespace, cpu_bfloat16: bool) -> dict[str, Any]:
    if not is_on_cuda(trainer):
        return {"precision": "bf16-mixed"} if uses_cpu_bfloat16(trainer, cpu_bfloat16) else {}
    has_bf16 = torch.cuda.get_device_capability()[0] >= 8
    if trainer.precision == "bf16-mixed" and not has_bf16:
        announce(f"This GPU only emulates bf16. {setting('trainer.precision', '16-mixed')} is faster on it.")
    is_unset = trainer.precision is None and not trainer.plugins
    return {"precision": "bf16-mixed" if has_bf16 else "16-mixed"} if is_unset else {}


def is_on_cuda(trainer: Namespace) -> bool:
    return trainer.accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available()


def uses_cpu_bfloat16(trainer: Namespace, cpu_bfloat16: bool) -> bool:
    """Whether the run will use the CPU's own bfloat16 instructions."""
    is_wanted = cpu_bfloat16 and not trainer.plugins if trainer.precision is None else trainer.precision == "bf16-mixed"
    return is_wanted and trainer.accelerator in ("auto", "cpu") and cpu_has_bfloat16()


def cpu_has_bfloat16() -> bool:
    # ONEDNN_MAX_CPU_ISA can keep oneDNN from those instructions, and bfloat16 is then far slower than float32.
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def is_alone(trainer: Namespace) -> bool:
    """Whether the `trainer` section, and any launcher, ask for one process."""
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 or int(os.environ.get("SLURM_NTASKS", 1)) > 1
    return trainer.devices in (1, "1") and trainer.num_nodes == 1 and not is_launched
