"""Joins the processes that torchrun or srun has started for one command, so that they share its encoding."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

_PATIENCE = timedelta(days=1)  # a rank may take long over its scores before the next encoding


@contextmanager
def joined(args: Sequence[str], device: str | None) -> Iterator[bool]:
    """Whether this process is the one to write and print. Processes with unlike `args` each work alone."""
    is_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    # A batch script has SLURM_NTASKS too, but only what srun starts is part of a step.
    if int(os.environ.get("WORLD_SIZE" if is_torchrun else "SLURM_STEP_NUM_TASKS", 1)) == 1:
        yield True
        return
    import torch
    import torch.distributed as dist
    from pytorch_lightning.plugins.environments import SLURMEnvironment, TorchElasticEnvironment

    from ssl_framework.distributed import from_all_ranks

    cluster = TorchElasticEnvironment() if is_torchrun else SLURMEnvironment()
    os.environ.update(MASTER_ADDR=cluster.main_address, MASTER_PORT=str(cluster.main_port))
    if on_gpus := device in (None, "cuda") and torch.cuda.is_available():
        torch.cuda.set_device(cluster.local_rank() % torch.cuda.device_count())
    backend, rank = "nccl" if on_gpus else "gloo", cluster.global_rank()
    dist.init_process_group(backend, timeout=_PATIENCE, world_size=cluster.world_size(), rank=rank)
    if is_shared := all(each == list(args) for each in from_all_ranks(list(args))):
        yield rank == 0
    dist.destroy_process_group()
    if not is_shared:
        yield True
