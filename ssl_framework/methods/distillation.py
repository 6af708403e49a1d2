import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from ssl_framework.augment import CROP_AND_FLIP, View
from ssl_framework.augment.mixing import PatchMix
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce, progress
from ssl_framework.data import Split, Splits
from ssl_framework.data.datamodule import InputSpec
from ssl_framework.distributed import gather
from ssl_framework.encoders import load_encoder
from ssl_framework.errors import InputError, require_between, require_positive, setting
from ssl_framework.evaluation.features import signature_of
from ssl_framework.lightning.internals import attached_trainer
from ssl_framework.losses import direction_loss, patch_loss, similarity_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import Frozen
from ssl_framework.nn.heads import fit_linear
from ssl_framework.nn.modes import spare_buffers
from ssl_framework.optim import Optimization
from ssl_framework.seeding import seeded
from ssl_framework.storage.checkpoint import HEADER
from ssl_framework.training.teacher_cache import cached_features
from ssl_framework.types import Batch, Output, Size, StepOutputs, as_batch, for_callbacks, in_pixels

_START_IMAGES = 1024
_ROUNDING = 1e-3  # how far one teacher's features may differ between machines, as a share of their length


class Distillation(Method):
    """Distillation: the backbone learns to give the features of a frozen teacher. It needs no labels.

    A linear head on the backbone matches the direction of the teacher's centred features. The teacher
    isn't saved in checkpoints.

    Args:
        teacher: Any encoder, as `load_encoder` takes it.
        teacher_size: The side of the teacher's images, or [height, width]. By default its own.
        teacher_args: Further arguments of `load_encoder` for the teacher, such as `crop_share`.
        cache: Run the teacher once over the unaugmented images, and keep its features on disk under the data's
            `root`. With False, the teacher sees each view at every step.
        similarity_weight: The weight of a loss on the similarities between the images of a batch.
        temperature: The temperature of their softmax.
        patch_weight: The weight of a loss on patch features. It needs `cache` to be False.
        cache_gb: The most that all teachers' features may take on disk. The least recently used ones are deleted
            first, and never this run's.
        mix_share: The largest expected share of a view's patches that come from another image. The mean is a third of
            it. By default nothing is mixed, unless a recipe's plan chooses to.

    Attributes:
        affordable_images: In a run sized by `minutes`, how many images the teacher had time for, if not all.
    """

    view_count = 1
    _expects_trained_encoder = True
    centre: Tensor

    def __init__(
        self,
        teacher: str = "hf/facebook/dinov2-small",
        teacher_size: int | list[int] | None = None,
        teacher_args: dict[str, Any] | None = None,
        cache: bool = True,
        similarity_weight: float = 0.0,
        temperature: float = 0.1,
        patch_weight: float = 0.0,
        cache_gb: float = 10.0,
        mix_share: float | None = None,
        **kwargs: Any,
    ) -> None:
        require_positive(temperature=temperature)
        require_between(0, similarity_weight=similarity_weight, patch_weight=patch_weight, cache_gb=cache_gb)
        require_between(0, 1, mix_share=mix_share)
        if cache and patch_weight:
            raise InputError(f"The cache has no patches. With patch_weight, set {setting('model.cache', 'False')}.")
        super().__init__(**kwargs)
        self._refuse_shortcuts(patch_weight > 0)
        options: dict[str, Any] = {"image_size": teacher_size, **(teacher_args or {})}
        encoder = _opened(teacher, options, options["image_size"])
        if self.backbone.framing.whole and not options.keys() & {"crop_share", "whole_image"}:
            encoder.framing = encoder.framing.with_share(None, whole_image=True)  # it sees all that the student does
        if self.backbone.channels not in (1, encoder.channels):
            raise InputError(
                f"The teacher takes {encoder.channels} channels and the student {self.backbone.channels}. "
                "Choose a teacher for such images."
            )
        self.teacher, self.cache, self.temperature = (
            Frozen(encoder, partial(_opened, teacher, options)),
            cache,
            temperature,
        )
        self.similarity_weight, self.patch_weight, self.cache_gb = similarity_weight, patch_weight, cache_gb
        self.mix_share, self._signature = mix_share, signature_of(encoder)
        self.backbone.chosen_range = encoder.chosen_range or self.backbone.chosen_range  # both see the same pixels
        self.head = nn.Linear(self.backbone.dim, encoder.dim)
        if patch_weight:
            self.patch_head = nn.Linear(self.backbone.patch_shape(self.views[0].size)[2], encoder.patch_shape()[2])
        self.register_buffer("centre", torch.zeros(encoder.dim))
        self._cached: Tensor | None = None
        self.affordable_images: int | None = None

    def objective(self, batch: Batch) -> Output:
        terms, mix = {}, None
        if self.training and self.mix_share:
            mix = PatchMix.draw(batch.views[0], self.backbone.patch_size, self.mix_share)
            batch = batch._replace(views=[mix.images(batch.views[0])])
        if self.patch_weight:
            student, teacher = self.backbone.forward_tokens(batch.views[0]), self.teacher.forward_tokens(batch.views[0])
            terms["patches"] = patch_loss(student._replace(patches=self.patch_head(student.patches)), teacher)
            features, taught = student.pooled, teacher.pooled
        else:
            features, taught = self.backbone(batch.views[0]), self._taught(batch, mix)
        predicted = self.head(features)
        # An image that the teacher couldn't read may be readable by now. As its own target, it teaches nothing.
        target = torch.where(_has_features(taught)[:, None], taught - self.centre, predicted.detach())
        terms["direction"] = direction_loss(predicted, target)
        if self.similarity_weight:
            terms["similarity"] = similarity_loss(predicted, target, self.temperature)
        weights = {"direction": 1.0, "similarity": self.similarity_weight, "patches": self.patch_weight}
        return Output(torch.stack([weights[name] * term for name, term in terms.items()]).sum(), features, terms)

    def taught_features(self) -> Tensor:
        """The teacher's cached features of the images that the last run trained on. Zeros stand for none."""
        assert self._cached is not None
        return self._cached.float().cpu()

    def _taught(self, batch: Batch, mix: PatchMix | None = None) -> Tensor:
        if not self.training or self._cached is None:
            return self.teacher(batch.views[0])
        taught = self._cached[batch.indices]
        return mix.targets(taught) * mix.all(_has_features(taught))[:, None] if mix else taught

    def default_views(self) -> Sequence[View]:
        # Cached features describe the whole image, so a view must show most of it.
        return [CROP_AND_FLIP.edit({"crop_scale": (0.6, 1.0) if self.hparams["cache"] else (0.2, 1.0)})]

    def default_optimization(self) -> Optimization:
        return Optimization("adamw", lr=1e-3, weight_decay=0.05, lr_scaling="none", warmup_steps=20)

    def training_images(self, splits: Splits) -> Split:
        # A run that an early checkpoint began has no other guard against training on its labelled images.
        copies = splits.copies_of_labelled
        return splits.train.subset(~copies) if 0 < copies.float().mean() < 0.5 else splits.train

    @property
    def input_spec(self) -> InputSpec:
        def taught(splits: Splits) -> Split:
            return self.training_images(splits).sample(self.affordable_images)

        return replace(super().input_spec, training_images=taught)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        teacher = self.teacher.encoder
        sizes = f"at {in_pixels(teacher.size)} into {self.backbone.spec['name']} at {in_pixels(self.backbone.size)}"
        announce(f"Distilling {self.hparams['teacher']} {sizes}.")
        self._cached, self.affordable_images = (
            cached_features(self, teacher, self.cache_gb) if self.cache else (None, None)
        )

    @torch.no_grad()
    def on_train_start(self) -> None:
        """Centre the teacher, and fit the head in closed form. A random head would damage a pretrained student."""
        super().on_train_start()
        if self.centre.any():
            return
        pairs: list[tuple[Tensor, Tensor]] = []
        with spare_buffers(self.backbone), seeded(self._seed, self.global_rank, device=self.device):
            for loaded in progress(islice(self.trainer.train_dataloader or (), _START_IMAGES), "Fitting the head"):
                batch = as_batch(self.trainer.strategy.batch_to_device(loaded), self.backbone.channels)
                batch = batch._replace(views=[self.views(batch.images, batch.crops)[0].to(self.dtype)])
                with self.trainer.precision_plugin.forward_context():
                    pairs.append((gather(self.backbone(batch.views[0])), gather(self._taught(batch))))
                if sum(len(features) for features, _ in pairs) >= _START_IMAGES:
                    break
        features, taught = (torch.cat(part).to(self.dtype) for part in zip(*pairs, strict=True))
        features, taught = features[known := _has_features(taught)], taught[known]
        self.centre.copy_(taught.mean(0))
        fit_linear(self.head, features, nn.functional.normalize(taught - self.centre))

    def validation_step(self, batch: object, batch_idx: int) -> StepOutputs:
        if not self.cache or batch_idx == 0:  # the loss needs the teacher, whose time the cache is there to save
            return super().validation_step(batch, batch_idx)
        return for_callbacks(as_batch(batch, self.backbone.channels), self.predict_step(batch))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[HEADER]["teacher"] = self._signature

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        saved, own = checkpoint[HEADER].get("teacher", self._signature), self._signature  # early ones have none
        if len(saved) != len(own) or math.dist(saved, own) > _ROUNDING * math.hypot(*saved):
            problem = f"The teacher {self.hparams['teacher']} has changed since the checkpoint was saved"
            if attached_trainer(self) and self.trainer.state.fn == "fit":
                fix = f"start a new run from this student with {setting('model.init_from')}"
                raise InputError(f"{problem}. Restore the earlier teacher and its settings, or {fix}.")
            announce(f"{problem}, so the student's loss isn't that of its run.")


def _opened(teacher: str, options: Mapping[str, Any], size: Size | None) -> Backbone:
    with seeded(0):  # building the teacher mustn't change the run's random numbers
        return load_encoder(teacher, **{**options, "image_size": size})


def _has_features(taught: Tensor) -> Tensor:
    return taught.ne(0).any(1)
