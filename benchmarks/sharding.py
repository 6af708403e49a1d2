"""Each process's memory in three steps of DINO on a ViT-B, for docs/results.md.

export MALLOC_MMAP_THRESHOLD_=65536  # so that on a CPU, freed tensors leave the process's memory
torchrun --nproc-per-node 2 -m benchmarks.sharding ddp
torchrun --nproc-per-node 2 -m benchmarks.sharding fsdp
"""

import argparse
import os

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback

from benchmarks.speed.clock import peak_memory
from ssl_framework import DINO, ImageDataModule, Method, Sharded
from ssl_framework.callbacks import MemoryReuse
from ssl_framework.distributed import from_all_ranks
from ssl_framework.distributed.sharding import own_shard
from ssl_framework.runs.job import quiet_console


def held(trainer: Trainer, method: Method) -> int:
    """The bytes of this process's weights, gradients and optimiser state."""
    weights = list(method.parameters())
    moments = [value for state in trainer.optimizers[0].state.values() for value in state.values()]
    return sum(own_shard(x).nbytes for x in (*weights, *(w.grad for w in weights), *moments) if x is not None)


def report(trainer: Trainer, method: Method, *_: object) -> None:
    if trainer.global_step == trainer.max_steps:
        peak = torch.cuda.max_memory_allocated() if method.device.type == "cuda" else peak_memory()
        for rank, sizes in enumerate(from_all_ranks((held(trainer, method), peak))):
            trainer.print(f"Rank {rank}: {sizes[0] / 1e9:.2f} GB of tensors, and {sizes[1] / 1e9:.2f} GB at its peak")


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.sharding", description=__doc__)
    parser.add_argument("strategy", choices=["ddp", "fsdp"])
    strategy = Sharded() if parser.parse_args().strategy == "fsdp" else "ddp"
    method = DINO(backbone="timm/vit_base_patch16_224", image_size=32, local_crops=0, prototypes=4096)
    options = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options |= {"devices": int(os.environ["LOCAL_WORLD_SIZE"]), "max_steps": 3, "limit_val_batches": 0}
    callbacks = [MemoryReuse(enabled=False), LambdaCallback(on_train_batch_end=report)]
    with quiet_console():
        trainer = Trainer(strategy=strategy, callbacks=callbacks, **options)
        trainer.fit(method, ImageDataModule("fashion-mnist-sample", 2))


if __name__ == "__main__":
    main()
