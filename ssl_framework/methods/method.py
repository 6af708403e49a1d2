import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import torch
from pytorch_lightning import Callback
from torch import Tensor, nn

from ssl_framework.augment import SIMCLR_VIEWS, Pipeline, View, center_view, edit_views
from ssl_framework.augment.jigsaw import piece_size
from ssl_framework.callbacks import DataStatistics, KeepBest, VerdictCheck
from ssl_framework.callbacks.pace import is_worth_compiling
from ssl_framework.console import announce
from ssl_framework.data import Split, Splits
from ssl_framework.data.datamodule import InputSpec, image_data
from ssl_framework.encoders.hub import is_pretrained_backbone
from ssl_framework.encoders.load import rebuilding_arguments, starting_backbone
from ssl_framework.errors import InputError, setting
from ssl_framework.lightning.internals import attached_trainer, take_over_sync_batchnorm
from ssl_framework.lightning.position import progress_of
from ssl_framework.nn import Adaptation
from ssl_framework.nn.batch_norms import settle_batch_norms
from ssl_framework.nn.blocks import recompute_blocks
from ssl_framework.nn.memory import resize_banks
from ssl_framework.nn.shortcuts import NO_SHORTCUTS, Shortcuts
from ssl_framework.nn.target import Anchor
from ssl_framework.optim import Optimization
from ssl_framework.optim.schedules import Progress
from ssl_framework.seeding import draw_seed
from ssl_framework.storage.checkpoint import HEADER, as_plain
from ssl_framework.training.memories import size_banks, start_memories
from ssl_framework.training.resuming import require_same_epochs, resume_schedule, schedule_record
from ssl_framework.training.schedule import Scheduled
from ssl_framework.training.step import Step
from ssl_framework.types import PADDING, Batch, Framing, Output, StepOutputs, as_batch, for_callbacks


class Method(Step):
    """A self-supervised method: a backbone, views of each image, and an `objective` that a subclass defines.

    Attributes:
        encoder: The backbone that is probed and exported. A method with a better one, such as a teacher, defines it.
    """

    view_count: int | None = None
    """The number of views that the objective needs, or None for any."""
    sync_batchnorm = True
    """The default for the argument of that name."""
    learns_from_labels = False
    """Whether the objective reads labels. If so, the verdict uses only the validation split."""
    _expects_trained_encoder = False
    _needs_squares = False
    _needs_every_patch = False  # its objective never asks for pooled features alone, which are what shortcuts cheapen
    _ends_with_puzzle = False  # the backbone sees only the pieces of the last view

    _is_prepared = False
    _saved_steps_per_epoch = math.inf

    def __init__(
        self,
        backbone: str = "resnet50",
        image_size: int | list[int] | None = None,
        backbone_args: dict[str, Any] | None = None,
        views: dict[str, Any] | list[dict[str, Any]] | str | None = None,
        *,
        sync_batchnorm: bool | None = None,
        channels: int | None = None,
        own_statistics: bool | None = None,
        init_from: str | None = None,
        init_from_args: dict[str, Any] | None = None,
        crop_share: float | None = None,
        whole_image: bool | None = None,
        adaptation: dict[str, Any] | None = None,
        compile: bool | Literal["auto"] = False,
        checkpoint_activations: bool = False,
        start_scale: float = 1.0,
        drop_patches: float = 0.0,
        **optimization: Any,
    ) -> None:
        """What is left as None follows the method's paper. Another optimiser brings its own `lr` and `weight_decay`.

        The fields of `Optimization` that have a description, such as `lr`, are arguments too.

        Args:
            backbone: A registered name, timm/NAME or torchvision/NAME, or a pretrained hf/OWNER/NAME or its folder.
            image_size: The side of the views, or [height, width]. By default the backbone's own.
            backbone_args: Passed to the backbone's builder; `mean` and `std` replace its normalisation.
            views: A dict that edits every view, as in {"blur": 0.0}, or a list with a dict for each view, or the name
                of a preset: photo, medical, industrial, overhead or microscope.
            sync_batchnorm: Whether batch norm spans the batches of all devices.
            channels: The number of channels of the images, if not 3.
            own_statistics: Normalise by the data's mean and deviation. The default for other `channels` without `mean`.
            init_from: A trained encoder to start from, as `load_encoder` takes it. It decides the backbone.
            init_from_args: Further arguments of `load_encoder` for `init_from`, such as `num_heads`, `mean` and `std`.
            crop_share: The share of the shorter side that an unaugmented image keeps. By default the backbone's own.
            whole_image: Stretch images to `image_size` in place of a central crop, unless `crop_share` is set.
            adaptation: Protects a pretrained encoder while it trains, and keeps the best one. A dict with any of
                `train_blocks`, `adapter_rank`, `heads_first`, `frozen_statistics`, `anchor_weight` and `checks`.
            compile: Run the backbone and the views through `torch.compile` in training steps. With auto, only on a
                GPU, in a run that is long enough to repay it.
            checkpoint_activations: Save memory by running the backbone's blocks again in the backward pass.
            start_scale: Save time by shrinking the backbone's images to this share of their sides in the first half of
                the run. They have their full size in its last fifth.
            drop_patches: Save time by hiding this share of a ViT's patches from it, on the same schedule.
        """
        super().__init__(**optimization)
        self._save_arguments()
        start = [backbone, image_size, backbone_args, channels, init_from, init_from_args, own_statistics]
        self.backbone = starting_backbone(*as_plain(start, "backbone"))
        self._chosen_framing = crop_share, whole_image
        self.backbone.framing = self.backbone.framing.with_share(crop_share, whole_image)
        if self._needs_squares and self.backbone.framing.oblong:
            raise InputError(f"{type(self).__name__} needs square images. Give image_size as one number.")
        if (init_from is not None or is_pretrained_backbone(backbone)) and "init_from" in self._arguments:
            self._arguments |= rebuilding_arguments(self.backbone)
        is_downloaded = any(map((backbone_args or {}).get, ("pretrained", "weights")))
        self.starts_pretrained = init_from is not None or is_pretrained_backbone(backbone) or is_downloaded
        self.adaptation = None if adaptation is None else Adaptation.of(as_plain(adaptation))
        if self.adaptation:
            self.adaptation.apply(self.backbone, new_channels=channels is not None)
        if (
            checkpoint_activations and compile is True
        ):  # a break in the graph would have batch norm count each batch twice
            raise InputError("compile and checkpoint_activations don't work together. Leave out one of them.")
        if checkpoint_activations:
            recompute_blocks(self.backbone.net)
        self._measures_data = self.backbone.channels != 3 if own_statistics is None else own_statistics
        self.image_size = self.backbone.image_size
        self.set_views(edit_views(self.default_views(), as_plain(views)))
        if not (count := len(self.views)) or self.view_count not in (None, count):
            raise InputError(f"{type(self).__name__} takes {self.view_count or 'some'} views, but was given {count}.")
        self.optimization = self.default_optimization().edit(**self._optimization_edits)
        self.sync_batchnorm = self.sync_batchnorm if sync_batchnorm is None else sync_batchnorm
        self._anchor = Anchor(self.backbone) if self.adaptation and self.adaptation.anchor_weight else None
        self._seed, self._compiles = draw_seed(), compile is True
        self._may_compile = compile == "auto" and not checkpoint_activations
        self._shortcuts = Shortcuts(start_scale, drop_patches)
        self._refuse_shortcuts(self._needs_every_patch)
        self.backbone.require_shortcuts(self._shortcuts)

    def _refuse_shortcuts(self, needs_every_patch: bool) -> None:
        if needs_every_patch and self._shortcuts != NO_SHORTCUTS:
            raise InputError(f"{type(self).__name__} needs every patch here. Leave out start_scale and drop_patches.")

    @property
    def progress(self) -> Progress:
        """How far the run is. Every schedule is a function of it."""
        return progress_of(attached_trainer(self))

    @cached_property
    def scheduled(self) -> Scheduled:
        """The values of `schedules` in this step, as tensors, and the step's `phase`."""
        return Scheduled(self)

    def set_views(self, views: Sequence[View]) -> None:
        self.views = Pipeline(views, self.image_size, self.backbone.framing)
        sizes = [view.size or self.image_size for view in views]
        if self._ends_with_puzzle:
            sizes[-1:] = map(piece_size, sizes[-1:])
        for size in set(sizes) - {self.image_size}:
            self.backbone.require_size(size)

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec.of(self)

    # What a subclass defines. The two `default_` methods may read `self.hparams` and `self.image_size`.

    def objective(self, batch: Batch) -> Output:
        """The loss for `batch.views`, and the backbone's features of one view. It also runs in validation."""
        raise InputError(f"{type(self).__name__} has no objective. Use a method such as ReLIC, or define objective().")

    def default_views(self) -> Sequence[View]:
        return SIMCLR_VIEWS

    def default_optimization(self) -> Optimization:
        return Optimization()

    def lr_factors(self) -> Mapping[nn.Module, float]:
        """The parts that learn at a multiple of the rate."""
        return {}

    def constant_rate_parts(self) -> Iterable[nn.Module]:
        """The parts whose rate stays at the peak."""
        return ()

    def frozen_parts(self) -> Iterable[nn.Module]:
        """The parts that don't learn in this step."""
        return ()

    def schedules(self) -> Mapping[str, float]:
        """Numbers that follow `progress`. The objective reads each as the tensor `self.scheduled[name]`."""
        return {}

    def switches(self) -> Mapping[str, Any]:
        """Plain values that decide this step's branches and shapes. They are in `self.scheduled.phase.switches`."""
        return {}

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        """What the validation's mean `loss` and terms say has gone wrong, with advice. `HealthMonitor` warns of it."""
        return None

    def own_pictures(self, images: Tensor) -> Mapping[str, Sequence[Tensor]]:
        """By name, batches to draw beside these unaugmented `images`."""
        return {}

    def training_images(self, splits: Splits) -> Split:
        return splits.train

    # Encoding and validation. The training step is in training/step.py.

    def forward(self, images: Tensor) -> Tensor:
        """(B, C, H, W) floats in [0, 1] to (B, dim) features."""
        return self.encoder(images)

    def validation_step(self, batch: object, batch_idx: int) -> StepOutputs:
        batch = as_batch(batch, self.backbone.channels, check_range=batch_idx == 0)
        output = self._run_objective(batch, batch_idx)  # the same views each epoch, so that losses compare
        self.log_dict(output.scalars("val"), batch_size=len(batch.labels), sync_dist=True)
        return for_callbacks(batch, self.predict_step(batch))

    def predict_step(self, batch: object) -> Tensor:
        """The features of the unaugmented images."""
        images, _, indices, *_ = as_batch(batch, self.backbone.channels)
        assert images is not None
        features = self(center_view(images, self.image_size, self.backbone.framing).to(self.dtype))
        return features[indices != PADDING] if attached_trainer(self) and self.trainer.predicting else features

    # Before the first step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimization.build(
            self, self.lr_factors(), self.constant_rate_parts(), self.backbone.layer_depths()
        )

    def _usual_callbacks(self) -> Iterable[type[Callback]]:
        yield from super()._usual_callbacks()
        if self._measures_data:
            yield DataStatistics
        if self.adaptation and self.adaptation.checks:
            yield from (VerdictCheck, KeepBest)

    def configure_model(self) -> None:
        if trainer := attached_trainer(self):
            size_banks(self)
            self.sync_batchnorm |= take_over_sync_batchnorm(trainer)
            settle_batch_norms(self, self.sync_batchnorm, trainer.world_size)

    def on_train_start(self) -> None:
        self._prepare()

    def _prepare(self) -> None:
        saved_steps, self._saved_steps_per_epoch = self._saved_steps_per_epoch, math.inf
        require_same_epochs(self, saved_steps)
        if (data := image_data(self.trainer)) and data.decoding.value_range:  # for checkpoints and exports
            self.backbone.value_range = self.encoder.value_range = list(data.decoding.value_range)
        if data and data.chosen_range:
            self.backbone.chosen_range = self.encoder.chosen_range = data.chosen_range
        if data and any(parameter.requires_grad for parameter in self.backbone.parameters()):
            record = torch.cat([self.encoder.trained_on, data.record_of_training(self)]).unique()
            self.backbone.trained_on = self.encoder.trained_on = record
        self.scheduled.follow(self)
        self._compiles |= self._may_compile and is_worth_compiling(self.trainer)
        start_memories(self)
        self._is_prepared = True
        if self.global_step == 0:
            self._advise_on_start()

    def _advise_on_start(self) -> None:
        if self.starts_pretrained and not (self.adaptation or self._expects_trained_encoder):
            announce(
                "These settings are for training from scratch, and can ruin a pretrained encoder. The recipe "
                f"adapt/folder protects it and keeps the best one, as does {setting('model.adaptation', '{}')}."
            )
        elif self.adaptation:
            sizes = [(p.numel(), p.requires_grad) for p in self.backbone.parameters()]
            trained, total = sum(size for size, learns in sizes if learns), sum(size for size, _ in sizes)
            fix = f" It is untrained, so add {setting('model.init_from', 'ENCODER')}." * (not self.starts_pretrained)
            announce(f"Adapting {trained:,} of the encoder's {total:,} weights.{fix}")

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[HEADER] |= {"views": as_plain(list(self.views)), **schedule_record(self)}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        is_fitting = attached_trainer(self) and self.trainer.state.fn == "fit"
        if not is_fitting:  # when fitting, the data decides their size
            resize_banks(self, checkpoint["state_dict"])
        super().on_load_checkpoint(checkpoint)
        header = checkpoint[HEADER]
        if is_fitting and "optimizer_states" in checkpoint:
            resume_schedule(self, header)
            self._saved_steps_per_epoch, self._is_prepared = header["steps_per_epoch"], False
        if (framing := Framing(**header["framing"]).with_share(*self._chosen_framing)) != self.backbone.framing:
            self.backbone.framing = self.encoder.framing = framing
            self.set_views(list(self.views))
