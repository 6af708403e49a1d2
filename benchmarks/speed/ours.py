"""Our training and loading."""

from itertools import islice
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.functional import pil_to_tensor

from benchmarks.speed.clock import Clock, repeated
from benchmarks.speed.settings import (
    BATCH,
    DECODER,
    DIM,
    HIDDEN,
    LOCAL_CROPS,
    LOCAL_SIZE,
    LR,
    PHOTO_BATCH,
    PHOTO_VIEWS,
    PROTOTYPES,
    QUEUE,
    SMALL_VIEWS,
    STEPS,
    VIT,
    VIT_ARGS,
    Data,
)
from ssl_framework import BYOL, DINO, MAE, Batch, ImageDataModule, Method, MoCo, Output, SimCLR, View
from ssl_framework.augment import Pipeline
from ssl_framework.callbacks import CudaGraphs, OnlineProbe
from ssl_framework.data import Decoding, Loader, Split, Splits
from ssl_framework.data.stores import Files
from ssl_framework.data.workers import default_workers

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
METHODS["dino-photos"] = (DINO, {"views": None, "hidden_dim": 2048, "dim": 256})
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
    fitting: dict[str, Any] | None = None,
    **changes: Any,
) -> dict[str, Any]:
    kind, own = METHODS[name]
    clock, on_photos = Clock(batch, steps), changes.get("image_size", 32) > 32
    shared = {"backbone": "small_cnn", "views": PHOTO_VIEWS if on_photos else SMALL_VIEWS, "optimizer": "adamw"}
    shared |= {"lr": LR} | ({} if kind is MAE else {"hidden_dim": HIDDEN, "dim": DIM})
    method, count = kind(**shared | own | changes), max(count, clock.total * batch)
    split = photos(data, count) if on_photos else Split(*data.images(count))
    if ready_made:
        views = method.views(split.images[:batch].to(data.device))
        method.views.__class__ = type("ReadyMade", (Pipeline,), {"__call__": lambda *_: views})
    return timed_fit(method, split, clock, data.device, **{"probe": not ready_made} | (fitting or {}))


def timed_fit(
    method: Method, split: Split, clock: Clock, device: str, probe: bool = True, fast: bool = False, **loading: Any
) -> dict[str, Any]:
    """With the precision and the other settings that `fit` would choose for the device. `fast` is `-c gpu`."""
    module, graphs = ImageDataModule("given", clock.items, preload=fast, **loading), CudaGraphs()
    module.splits = Splits(split, split, [str(label) for label in range(int(split.labels.max()) + 1)])
    options: dict[str, Any] = {"precision": "bf16-mixed", "benchmark": True} if device == "cuda" else {}
    options |= dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [*[OnlineProbe()] * probe, *[graphs] * fast, _Ticks(clock)]
    options |= {"accelerator": device, "devices": 1, "max_steps": clock.total, "limit_val_batches": 0}
    Trainer(callbacks=callbacks, **options).fit(method, module)
    return clock.result() | {"note": "; ".join(f"{p.title}: {p.refusal}" for p in graphs.parts.values() if p.refusal)}


def photos(data: Data, count: int) -> Split:
    return Split(Files.of(data.photo_paths(count), Decoding()), torch.arange(count) % 10)


class _Idle(Method):
    """SimCLR's views, with next to no network."""

    def objective(self, batch: Batch) -> Output:
        features = self.backbone(batch.views[0][:, :, :2, :2])
        return Output(features.square().mean(), features)


def photo_fit(data: Data, count: int = 2000) -> dict[str, Any]:
    """Inside a fit, with the workers and threads that it gets by default."""
    method = _Idle("small_cnn", 224, {"widths": [2]}, PHOTO_VIEWS, optimizer="adamw")
    result = timed_fit(method, photos(data, count), Clock(PHOTO_BATCH, STEPS), "cpu", probe=False)
    return result | {"note": f"workers {default_workers(devices=1)}, threads {torch.get_num_threads()}"}


def photo_crops(data: Data, by_pillow: bool = False) -> dict[str, Any]:
    """What one worker does, on one thread: decode each photo and cut two crops."""
    torch.set_num_threads(1)
    clock, views = Clock(PHOTO_BATCH, STEPS), Pipeline([View(interpolation="bilinear")] * 2, 224)
    if by_pillow:
        crop = RandomResizedCrop(224)
        pictures = map(pil_loader, data.photo_paths())

        def batch() -> list[torch.Tensor]:
            crops = [[pil_to_tensor(crop(picture)) for _ in views] for picture in islice(pictures, PHOTO_BATCH)]
            return [torch.stack(view) for view in zip(*crops, strict=True)]

        return clock.run(repeated(batch)).result()
    return clock.run(Loader(photos(data, 2000), PHOTO_BATCH, 224, views, training=True)).result()
