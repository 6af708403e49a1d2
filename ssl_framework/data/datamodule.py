import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, cast

import torch
from pytorch_lightning import LightningDataModule, Trainer
from pytorch_lightning.callbacks import BatchSizeFinder
from torch import Tensor

from ssl_framework.augment import View
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data.holding_out import APART, BY_NAME, HELD, holds_out_by_name
from ssl_framework.data.inspection import looked_over
from ssl_framework.data.loader import Loader
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.record import changes, record_of
from ssl_framework.data.seen import new_images, record_of_images
from ssl_framework.data.sources import DEFAULT_ROOT, Source, base_of, catalog_of, has_columns, title_of
from ssl_framework.data.splits import HELD_OUT, Split, Splits
from ssl_framework.data.stores import Store
from ssl_framework.data.targets import Asked
from ssl_framework.data.train_val import open_source
from ssl_framework.data.workers import Workers, default_workers
from ssl_framework.distributed import from_all_ranks, is_first_process, rank, waiting_patiently, world_size
from ssl_framework.errors import InputError, require_between, require_positive, setting
from ssl_framework.lightning.internals import batches_done, find_callback
from ssl_framework.storage.locations import Column, Table
from ssl_framework.types import USUAL_FRAMING, ChosenRange, Framing


@dataclass(frozen=True)
class InputSpec:
    """What a method needs from the data module.

    Attributes:
        views: The views for which workers cut crops from photos.
        image_size: The side of the unaugmented images.
        channels: The number of channels to read images with.
        value_range: The values read as black and white in images of more than 8 bits, unless the data sets its own.
        training_images: Chooses the images to train on.
        framing: How the unaugmented images are cut.
        chosen_range: The range that was chosen from its earlier training images, if any were deep.
    """

    views: Sequence[View]
    image_size: int
    channels: int
    value_range: Sequence[float] | None
    training_images: Callable[[Splits], Split]
    framing: Framing = USUAL_FRAMING
    chosen_range: ChosenRange = None

    @classmethod
    def of(cls, method: Any) -> "InputSpec":
        backbone, views = method.backbone, tuple(method.views)
        reading = backbone.channels, backbone.value_range
        return cls(views, method.image_size, *reading, method.training_images, backbone.framing, backbone.chosen_range)


class ImageDataModule(LightningDataModule):
    """Images from a named dataset, a folder, a manifest, arrays, tar shards or a torch `Dataset`.

    Args:
        source: A folder; a .csv, .tsv, .jsonl, .npy or .npz file; tar or Parquet shards; or one of cifar10, cifar100,
            stl10, fashion-mnist, fashion-mnist-sample, imagenette and imagenet. In Python, also a torch or Hugging Face
            `Dataset`, an array of images, (images, labels), or a dict with the keys of an .npz file.
        batch_size: Images on each device.
        labels: Whether a folder's subfolders are classes. By default its layout decides. False ignores all labels.
        num_workers: Processes that decode photos, for each device. By default the CPUs are shared out.
        root: Where named datasets and the indices of shards are kept.
        seed: Decides the order of the images. By default it is that of `seed_everything`, or else 0.
        labelled: A small labelled source beside an unlabelled `source`. The probe, kNN and RRM train only on this.
        validation: A source to validate on, in place of the validation split of `source`.
        value_range: The values that become black and white in images of more than 8 bits, such as [0, 4095]. By
            default the encoder's own, or else a range that is chosen from the images.
        channels: The number of channels to read images with. By default the method's.
        max_images: Train on at most this many images, always the same ones.
        path_column: A table's column of images, by title or number. By default its content decides.
        label_column: A table's column of labels. By default the one called label, class, category or target.
        split_column: A table's column that says train, val or test.
        group_column: A table's column of groups, such as patients. By default one with a usual title. 0 takes none.
        image_folder: The folder that has a table's images. By default the table's own.
        decode_on_device: Decode the training JPEGs on the GPU, with nvJPEG. It is meant for a GPU with few CPU cores.
        minus_one_is_class: Whether the label -1 is a class or means no label. By default the labels decide.
        mask_column: A table's column of segmentation masks. By default the one called mask.
        mask_folder: The folder of the segmentation masks, which aren't read as images.
        task: What the verdict scores: classify, regress, segment or anomaly. By default the labels decide.
        normal: For anomalies: the name of the normal class. By default the only class of the training split.
        preload: Keep the training images on the device, decoded once. If they don't fit, copy each batch early.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int = 256,
        labels: bool | None = None,
        num_workers: int | None = None,
        root: str = DEFAULT_ROOT,
        seed: int | None = None,
        labelled: Source | None = None,
        validation: Source | None = None,
        value_range: Sequence[float] | None = None,
        channels: int | None = None,
        max_images: int | None = None,
        path_column: Column | None = None,
        label_column: Column | None = None,
        split_column: Column | None = None,
        image_folder: str | None = None,
        decode_on_device: bool = False,
        group_column: Column | None = None,
        minus_one_is_class: bool | None = None,
        mask_column: Column | None = None,
        mask_folder: str | None = None,
        task: str | None = None,
        normal: str | None = None,
        preload: bool = False,
    ) -> None:
        super().__init__()
        require_positive(batch_size=batch_size, channels=channels, max_images=max_images)
        require_between(0, num_workers=num_workers, seed=seed)
        self.source, self.labelled, self.validation = source, labelled, validation
        self.batch_size, self.labels, self.channels, self.max_images = batch_size, labels, channels, max_images
        self.decoding = Decoding(channels or 3, value_range)
        self.table = Table(path_column=path_column, label_column=label_column, split_column=split_column)
        self.table |= Table(group_column=group_column, image_folder=image_folder, minus_one_is_class=minus_one_is_class)
        self.table |= Table(mask_column=mask_column, mask_folder=mask_folder)
        self._by_name, self._apart, self.decode_on_device = True, True, decode_on_device
        self._may_choose, self.task, self.normal, self._takes_targets = True, task, normal, True
        self._held_before: Tensor | None = None
        self._workers: Workers | None = None
        self.num_workers, self.root, self.preload = num_workers, os.fspath(root), preload
        self._seed_is_explicit, self._passes, self._is_being_tuned = seed is not None, 0, False
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed

    @cached_property
    def splits(self) -> Splits:
        others: dict[str, Any] = {"labelled": self.labelled, "validation": self.validation}
        is_grouped = self._apart or self.table.get("group_column") is not None or not has_columns(self._of_labels)
        others |= {"table": self.table if is_grouped else self.table | Table(group_column=0)}
        others |= {"by_name": self._by_name, "for_run": self._apart, "held_before": self._held_before}
        if self._takes_targets:
            others["asked"] = Asked(self.task, self.normal, needs_labels=self.labelled is not None)
        decoding = replace(self.decoding, may_choose=self._may_choose)
        return open_source(self.source, self.root, self.labels, **others, decoding=decoding)

    @property
    def _of_labels(self) -> Source:
        return self.source if self.labelled is None else self.labelled

    @cached_property
    def _held_out(self) -> Tensor | None:
        return (
            record_of_images(self.splits.val.sample(None, labelled=True)) if self.splits.val_part == HELD_OUT else None
        )

    @cached_property
    def _record(self) -> dict[str, Any]:
        sources = (source for source in (self.source, self.labelled, self.validation) if source is not None)
        return record_of(self.splits, [base_of(source, self.table) for source in sources])

    @cached_property
    def _everything(self) -> Split:
        parts = catalog_of(self.source, self.root, self.labels, self.decoding, table=self.table).parts
        return reduce(Split.followed_by, looked_over(parts).values())

    @property
    def classes(self) -> Sequence[str]:
        return self.splits.classes

    @property
    def title(self) -> str:
        return title_of(self.source)

    def read_for(self, backbone: Backbone | InputSpec) -> None:
        """Read images with the channels that `backbone` takes, and with its `value_range` unless the data has one."""
        if self.channels not in (None, backbone.channels):
            raise InputError(
                f"The data has {self.channels} channels and the method {backbone.channels}. "
                f"Set {setting('model.channels')} too."
            )
        chosen = (backbone.chosen_range if self._may_choose else None) or self.decoding.chosen_range
        decoding = Decoding(backbone.channels, self.decoding.value_range or backbone.value_range, chosen)
        if replace(decoding, chosen_range=self.decoding.chosen_range) != self.decoding:
            self.decoding = decoding
            self._reopen()
        elif decoding != self.decoding:
            self._take_range(chosen)

    @property
    def chosen_range(self) -> ChosenRange:
        splits = vars(self).get("splits")
        return (splits and splits.chosen_range) or self.decoding.chosen_range

    def _take_range(self, chosen: ChosenRange) -> None:
        before, splits = self.chosen_range, vars(self).get("splits")
        self.decoding = replace(self.decoding, chosen_range=chosen)
        is_decoded = splits and isinstance(splits.train.origin or splits.train.images, Store)
        if self.decoding.chosen_range != before and (before or is_decoded):
            self._reopen()

    def _take_classes_only(self) -> None:
        self._takes_targets = False
        if (splits := vars(self).get("splits")) and splits.targets:
            self._reopen()

    def _reopen(self) -> None:
        self._stop_workers()
        for cached in ("splits", "_record", "_held_out", "_everything"):
            vars(self).pop(cached, None)

    def setup(self, stage: str) -> None:
        if self.trainer is None:
            return
        self.read_for(_input_spec(self.trainer))
        if self.trainer.lightning_module.learns_from_labels:
            self._take_classes_only()
        self._is_being_tuned = find_callback(self.trainer, BatchSizeFinder) is not None
        # Rank 0 downloads first. Then one process on each node does, and finds the files there if the disk is shared.
        for its_turn in (self.trainer.is_global_zero, self.trainer.local_rank == 0):
            with waiting_patiently():
                if its_turn:
                    _ = self._everything if stage == "predict" else self.splits
                if its_turn and stage == "fit" and self.trainer.is_global_zero:
                    _ = self._record, self._held_out  # now, since a signal may leave little time to save
        if stage != "predict" and self.splits.val_part == "train" and self.trainer.limit_val_batches:
            count = len(self.splits.val)
            announce(f"There is no validation split, so val/loss and val/rank use {count:,} of the training images.")

    def on_exception(self, exception: BaseException) -> None:
        self._stop_workers()

    def _stop_workers(self) -> None:
        if self._workers is not None:
            self._workers.close()
        self._workers = None

    def teardown(self, stage: str) -> None:
        self._stop_workers()
        (self._everything if stage == "predict" else self.splits.train).skipped.share()

    def train_dataloader(self) -> Loader:
        trainer = self._running_trainer()
        images = self.training_images(trainer and trainer.lightning_module, world_size())
        device = trainer.strategy.root_device if trainer and self.preload else None
        return self._loader(images, training=True, shuffle=True, position=self._position, preload_to=device)

    def val_dataloader(self) -> Loader:
        # Shuffle in a fixed order. If the images were sorted by class, a batch's negatives would share one class.
        return self._loader(self.splits.val, shuffle=True)

    def predict_dataloader(self) -> Loader:
        """Every image of the source, from all of its splits."""
        return self.plain_loader(self._everything)

    def plain_loader(self, split: Split, image_size: int = 224) -> Loader:
        """The unaugmented images of `split`, in order. In a run, photos are cut to the method's size."""
        return self._loader(split, image_size, views=())

    def workers(self, trainer: Trainer) -> int:
        return default_workers(trainer.num_devices) if self.num_workers is None else self.num_workers

    def state_dict(self) -> dict[str, Any]:
        records = {"record": self._record, HELD: self._held_out} if is_first_process() else {"record": {}}
        return {
            "seed": self.seed,
            BY_NAME: self._by_name,
            APART: self._apart,
            "takes_targets": self._takes_targets,
            "chosen_range": self.chosen_range,
            **records,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._seed_is_explicit:
            self.seed = state_dict["seed"]
        self.hold_out_as(state_dict)
        if not (self.trainer and self.trainer.state.fn == "predict") and is_first_process():
            self._compare_with(state_dict)
        if self.trainer and self.trainer.state.fn == "validate" and self.splits.val_part != "train":
            encoder = getattr(self.trainer.lightning_module, "encoder", None)
            if isinstance(encoder, Backbone):
                self.splits = replace(self.splits, val=new_images(self.splits.val, encoder.trained_on))

    def hold_out_as(self, state_dict: dict[str, Any]) -> None:
        """Read and split the images as a checkpoint's run did."""
        if chosen := state_dict.get("chosen_range"):
            self._may_choose = False
            self._take_range(chosen)
        if state_dict and not state_dict.get("takes_targets") and self.task is None:
            self._take_classes_only()
        rule = holds_out_by_name(state_dict), not state_dict or state_dict.get(APART, False)
        is_other, (self._by_name, self._apart) = rule != (self._by_name, self._apart), rule
        self._held_before, splits = state_dict.get(HELD), vars(self).get("splits")
        if splits and splits.val_part == HELD_OUT and self._held_before is not None and self._held_out is not None:
            is_other |= not torch.equal(self._held_before.cpu(), self._held_out)
        if is_other and splits and (splits.is_apart or splits.val_part == HELD_OUT):
            self._reopen()

    def _compare_with(self, state_dict: dict[str, Any]) -> None:
        is_by_position = not self._by_name and self.splits.val_part == HELD_OUT
        if not state_dict.get("record"):
            if is_by_position:
                announce(
                    "The checkpoint held images out by position. That split holds while no file is added or removed."
                )
        elif found := "; ".join(changes(state_dict["record"], self._record)):
            has_moved = self.splits.val_part == HELD_OUT and state_dict["record"]["val"] != self._record["val"]
            risk = " The held-out images have changed too, and may include some that it was trained on." * has_moved
            announce(f"The data has changed since the checkpoint was saved: {found}.{risk}")

    def _loader(self, split: Split, image_size: int = 224, **options: Any) -> Loader:
        if (trainer := self._running_trainer()) is None:  # outside a run there is no method, and so no InputSpec
            workers = self.num_workers or 0
            return Loader(split, self.batch_size, image_size, seed=self.seed, num_workers=workers, **options)
        spec = _input_spec(trainer)
        options.setdefault("views", spec.views)
        device = trainer.strategy.root_device
        return Loader(
            split,
            self.batch_size,
            spec.image_size,
            seed=self.seed,
            num_workers=self.workers(trainer),
            pin_memory=device.type == "cuda",
            framing=spec.framing,
            workers=self.shared_workers(trainer),
            jpeg_device=device if self.decode_on_device and device.type in ("cpu", "cuda") else None,
            **options,
        )

    def shared_workers(self, trainer: Trainer) -> Workers | None:
        """The processes that all loaders of a run use."""
        if self._workers is None and trainer.state.fn != "predict":
            parts = (split for split in (self.splits.train, self.splits.val, self.splits.labelled) if split is not None)
            stores = [split.images for split in parts if isinstance(split.images, Store)]
            batches = math.ceil(max(map(len, stores), default=0) / self.batch_size)
            is_pinned = trainer.strategy.root_device.type == "cuda"
            self._workers = Workers(stores, min(self.workers(trainer), batches), is_pinned)
        return self._workers

    def _running_trainer(self) -> Trainer | None:
        """The trainer while it runs, else None. Lightning leaves `trainer` set after a run, at that run's position."""
        return self.trainer if self.trainer is not None and self.trainer.state.status == "running" else None

    def _position(self) -> tuple[int, int]:
        if (trainer := self._running_trainer()) is None:  # the loader is being used on its own
            self._passes += 1
            return self._passes - 1, 0
        return trainer.current_epoch, batches_done(trainer)

    def training_images(self, method: Any, devices: int) -> Split:
        """The images that `method` trains on, or all training images if it is None. Refuses too large a batch size."""
        images = self.splits.train if method is None else method.input_spec.training_images(self.splits)
        images = images.sample(self.max_images)
        if self._is_being_tuned:  # the finder doubles the batch until it has passed the number of images
            self.batch_size = min(self.batch_size, len(images) // devices)
        self._require_batch_size(len(images), devices)
        return images

    def record_of_training(self, method: Any) -> Tensor:
        """The record of the images that `method` trains on. The first rank reads them, and all ranks must call this."""
        with waiting_patiently():
            record = record_of_images(self.training_images(method, 1)) if rank() == 0 else None
        return cast(Tensor, from_all_ranks(record)[0])

    def _require_batch_size(self, images: int, devices: int) -> None:
        if self.batch_size < 2 or images < 2 * devices:
            raise InputError(
                f"Training compares the images of a batch, so it needs at least 2 on each device, but batch_size is "
                f"{self.batch_size} and {self.title} has {images:,} training images. Raise the one that is too low."
            )
        if self.batch_size * devices > images:
            batch = f"{self.batch_size:,}" + (f" on each of {devices} devices" if devices > 1 else "")
            raise InputError(
                f"The batch size ({batch}) is larger than the {images:,} training images of {self.title}. "
                f"Set {setting('data.batch_size')} to {images // devices} or less."
            )


def image_data(trainer: Trainer) -> ImageDataModule | None:
    """The trainer's `ImageDataModule`, or None if it was given other loaders."""
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, ImageDataModule) else None


def _input_spec(trainer: Trainer) -> InputSpec:
    return cast(InputSpec, trainer.lightning_module.input_spec)
