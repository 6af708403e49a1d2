"""Our training and loading."""

from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from benchmarks.speed.clock import Clock, at_its_best
from benchmarks.speed.settings import (
    BATCH,
    DECODER,
    DIM,
    HIDDEN,
    LOCAL_CROPS,
    LOCAL_SIZE,
    LR,
    PHOTO_BATCH,
    PROTOTYPES,
    QUEUE,
    SMALL_VIEWS,
    STEPS,
    VIT,
    VIT_ARGS,
    Data,
)
from ssl_framework import BYOL, DINO, MAE, ImageDataModule, Method, MoCo, SimCLR, View
from ssl_framework.augment import Pipeline
from ssl_framework.callbacks import OnlineProbe
from ssl_framework.data import Decoding, Loader, Split, Splits
from ssl_framework.data.loader import default_workers
from ssl_framework.data.stores import Files

METHODS: dict[str, tuple[type[Method], dict[str, Any]]] = {
    "simclr": (SimCLR, {}),
    "byol": (BYOL, {}),
    "moco": (MoCo, {"queue_size": QUEUE, "bn_splits": 1}),  # lightly's has no split batch norm
}
_ON_A_VIT = {"backbone": f"timm/{VIT}", "backbone_args": VIT_ARGS, "image_size": 32}
METHODS["dino"] = (
    DINO,
    _ON_A_VIT | {"views": {"local": {"size": LOCAL_SIZE}}, "local_crops": LOCAL_CROPS, "prototypes": PROTOTYPES},
)
METHODS["mae"] = (MAE, _ON_A_VIT | DECODER | {"views": None})


class _Ticks(Callback):
    def __init__(self, clock: Clock) -> None:
        self.clock = clock

    def on_train_batch_end(self, *_: Any) -> None:
        self.clock.tick()


def training(
    data: Data,
    name: str,
    count: int = 10_000,
    ready_made: bool = False,
    batch: int = BATCH,
    steps: int = STEPS,
    **changes: Any,
) -> dict[str, Any]:
    kind, own = METHODS[name]
    shared = {"backbone": "small_cnn", "views": SMALL_VIEWS, "optimizer": "adamw", "lr": LR}
    shared |= {} if kind is MAE else {"hidden_dim": HIDDEN, "dim": DIM}
    method, split = kind(**shared | own | changes), Split(*data.images(count))
    module, clock = ImageDataModule("given", batch), Clock(batch, steps)
    module.splits = Splits(split, split, [str(label) for label in range(int(split.labels.max()) + 1)])
    if ready_made:
        views = method.views(split.images[:batch])
        method.views.__class__ = type("ReadyMade", (Pipeline,), {"__call__": lambda *_: views})
    quiet: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    callbacks = [_Ticks(clock)] if ready_made else [OnlineProbe(), _Ticks(clock)]
    Trainer(accelerator="cpu", max_steps=clock.total, limit_val_batches=0, callbacks=callbacks, **quiet).fit(
        method, module
    )
    return clock.result()


def photo_loader(data: Data, count: int = 2000, tuned: bool = True) -> dict[str, Any]:
    """With the best workers and threads, as for a peer, or else with those that a run gets by default."""
    split = Split(Files.of(data.photo_paths(count), Decoding()), torch.zeros(count, dtype=torch.long))
    views = Pipeline([View(interpolation="bilinear")] * 2, 224)

    def run(workers: int, clock: Clock) -> Clock:
        loader = Loader(split, PHOTO_BATCH, 224, views, training=True, shuffle=True, num_workers=workers)
        return clock.run(views(None, batch.crops) for batch in loader)

    if tuned:
        return at_its_best(run, PHOTO_BATCH, STEPS)
    workers = default_workers(devices=1)
    return run(workers, Clock(PHOTO_BATCH, STEPS)).result() | {
        "note": f"workers {workers}, threads {torch.get_num_threads()}"
    }
