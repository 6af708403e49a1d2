"""The training step, in the order in which it happens.

    on the host      write the rates, decays and temperatures into tensors, and choose the phase and the seed
    on the device    views, objective (which moves queues and centres), backward, clip, optimiser
    afterwards       callbacks read the detached outputs, and move the targets

Within one `Phase`, the device's part has fixed shapes and addresses and reads nothing back, so a graph can replay it.
Lightning calls the hooks below from top to bottom, and brings accumulation, precision and DDP. A subclass may replace
one of these hooks without calling ours, so another hook then does its work.
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch.optim import Optimizer

from ssl_framework.callbacks import EMAUpdate
from ssl_framework.callbacks.graphs import graphs_of
from ssl_framework.callbacks.progress import show_in_bar
from ssl_framework.errors import InputError
from ssl_framework.lightning.internals import attached_trainer, find_callback
from ssl_framework.losses import direction_loss
from ssl_framework.nn.compiling import compiling
from ssl_framework.nn.graphs import Graphed
from ssl_framework.nn.memory import Memory, keeping_addresses, memories_of
from ssl_framework.nn.shortcuts import taking
from ssl_framework.nn.target import targets_of
from ssl_framework.optim import Optimization
from ssl_framework.optim.optimizers import clip_each
from ssl_framework.options import options_of, takes
from ssl_framework.seeding import seeded
from ssl_framework.storage.checkpoint import as_plain
from ssl_framework.training.replayed import replayed
from ssl_framework.training.trainable import Trainable
from ssl_framework.types import Batch, Output, StepOutputs, as_batch, for_callbacks

if TYPE_CHECKING:
    from ssl_framework.methods import Method


class Step(Trainable):
    """The hooks with which a `Method` trains."""

    @takes(Optimization)
    def __init__(self, **optimization: Any) -> None:
        """Takes the method's optimisation settings.

        Args:
        """
        super().__init__()
        self._optimization_edits = as_plain(optimization)
        self.hparams.update(dict.fromkeys(options_of(Optimization)))

    @cached_property
    def _memories(self) -> list[Memory]:
        return list(memories_of(self).values())

    def training_step(self: "Method", batch: object, batch_idx: int) -> StepOutputs:
        batch = as_batch(batch, self.backbone.channels, check_range=self.global_step == 0)
        if len(batch.labels) < 2:
            raise InputError("Training needs at least 2 images in a batch. Give the loader drop_last=True.")
        if attached_trainer(self) and not self._is_prepared:  # a subclass has replaced `on_train_start`
            self._prepare()
        with compiling(self.device, self._compiles):
            output = self._run_objective(batch, self.current_epoch, batch_idx, graphs=graphs_of(self, "The step"))
        self.log_dict(output.scalars("train"))
        show_in_bar(self, "loss", output.loss)
        return {"loss": output.loss, **for_callbacks(batch, output.features)}

    def _run_objective(self: "Method", batch: Batch, *position: int, graphs: Graphed | None = None) -> Output:
        with seeded(self._seed, self.global_rank, *position, device=self.device):
            self.scheduled.follow(self)  # the host's part ends here
            return replayed(graphs, self, self._on_device, batch) if graphs else self._on_device(batch)

    def _on_device(self: "Method", batch: Batch) -> Output:
        views = [view.to(self.dtype) for view in self.views(batch.images, batch.crops)]
        with keeping_addresses(self._memories if self.training else ()), taking(self.scheduled.phase.shortcuts):
            output = self.objective(batch._replace(views=views))
        if not isinstance(output, Output) or output.features.shape != (len(batch.labels), self.backbone.dim):
            raise InputError("objective() must return Output(loss, features), with one view's backbone features.")
        if self.adaptation and self._anchor:  # this takes a pass of its own, as an objective may mask its views
            pull = direction_loss(self.backbone(views[0]), self._anchor(views[0]))
            loss = output.loss + self.adaptation.anchor_weight * pull
            output = Output(loss, output.features, {**output.terms, "anchor": pull})
        return output

    # Lightning runs the backward pass here.

    def on_before_optimizer_step(self: "Method", optimizer: Optimizer) -> None:
        self.scheduled.follow(self)  # this writes nothing, unless a subclass has replaced `training_step`
        if self.scheduled.rate is not None:
            self.log("train/lr", torch.tensor(self.scheduled.rate))  # a float would be copied to the device
        for part in self.scheduled.phase.frozen:
            part.zero_grad()  # without a gradient, it gets no weight decay either
        if self.optimization.clip_per_tensor:
            clip_each(self.parameters(), self.optimization.clip_per_tensor)

    def configure_gradient_clipping(self: "Method", optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if is_overridden("on_before_optimizer_step", self, Step):  # freezing and clipping twice does no harm
            Step.on_before_optimizer_step(self, optimizer)
        super().configure_gradient_clipping(optimizer, *args, **kwargs)

    # The optimiser steps here (optim/optimizers.py), and then the callbacks run.

    def on_train_batch_end(self: "Method", *_: object) -> None:
        taken = self.scheduled.progress
        if self.global_step > taken.step and not find_callback(self.trainer, EMAUpdate):  # the `Tuner` removes it
            for target in targets_of(self):
                target.update(target.decay_at(taken.share))
        self.scheduled.follow(self)  # `LearningRateMonitor` reads the next rate before the next step starts
