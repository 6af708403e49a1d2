"""Joins the processes that torchrun or srun has started for one command, so that they share its encoding."""

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ssl_framework.errors import InputError


@contextmanager
def joined(args: Sequence[str]) -> Iterator[bool]:
    """Whether this process is the one to write and print. Processes with unlike `args` each work alone."""
    rank, local_rank, count = _place()
    if count == 1:
        yield True
        return
    import torch
    import torch.distributed as dist

    if rank == 0:
        print(f"Waiting for all {count} processes, which will share the encoding.", file=sys.stderr)
    try:
        store = _meet(rank, count)
        store.set(str(rank), json.dumps(list(args)))
        are_alike = len({store.get(str(other)) for other in range(count)}) == 1
    except dist.DistError as error:
        raise InputError(f"Not all {count} processes came. Start the command on all, or without a launcher.") from error
    if not are_alike:
        yield True
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    # Features are small, and unlike NCCL, gloo lets processes share a GPU and notices when one has died.
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count)
    try:
        yield rank == 0
    finally:
        dist.destroy_process_group()


def _place() -> tuple[int, int, int]:
    """This process's rank, its rank on its node, and the number of processes."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])
    # A batch script has SLURM_NTASKS too, but only what srun starts is part of a step.
    if (count := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1 and "SLURM_PTY_PORT" not in os.environ:
        return int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_LOCALID"]), count
    return 0, 0, 1


def _meet(rank: int, count: int) -> Any:
    """A key-value store that all the processes see."""
    import torch.distributed as dist

    if "TORCHELASTIC_RUN_ID" not in os.environ:
        from pytorch_lightning.plugins.environments import SLURMEnvironment

        nodes = os.environ.get("SLURM_STEP_NODELIST", "127.0.0.1")
        job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
        os.environ.setdefault("MASTER_PORT", str(15_000 + (100 * job + step) % 10_000))
    store, *_ = next(dist.rendezvous("env://", rank, count))
    turn = store.add(f"commands-of-{rank}", 1)  # torchrun's store outlives one command of a script
    return dist.PrefixStore(f"command-{turn}", store)
