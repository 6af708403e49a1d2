"""The real step, under a real trainer, is fit for a CUDA graph."""

from dataclasses import replace

import pytest
import torch

from ssl_framework import DINO, MoCo, Output, SimCLR
from tests.helpers import TINY, UNLIKE, VARIANTS, assert_identical, fit, tiny
from tests.training.tape import STEPS, Watch


def assert_fit_for_a_graph(method, phases=1):
    watch = Watch(method)
    assert len(set(watch.phases)) == phases
    assert watch.moved == set()
    assert watch.reads[1:] == [[]] * (STEPS - 1)  # the progress bar shows the first loss
    assert len(watch.replays) >= STEPS - 2 * phases > 0
    for replayed, eager in watch.replays:
        assert_identical(replayed, eager)


@pytest.mark.parametrize("variant", UNLIKE)  # test_graphs.py has them all, without the callbacks
def test_a_step_keeps_its_addresses_reads_nothing_and_replays(variant):
    assert_fit_for_a_graph(tiny(variant), phases=2 if variant == "ibot" else 1)


def test_only_logging_steps_read_to_the_host():
    watch = Watch(tiny("simclr"), log_every_n_steps=3)
    assert [step for step, reads in enumerate(watch.reads, start=1) if reads] == [1, 3, 6]


class Faulty(SimCLR):
    def __init__(self, fault, **kwargs):
        super().__init__(**kwargs)
        self.fault = fault
        self.register_buffer("total", torch.zeros(()))

    def objective(self, batch):
        output = super().objective(batch)
        loss = output.loss
        if self.fault == "rebinds":
            self.total = self.total + loss.detach()
        elif self.fault == "reads":
            loss = loss / loss.item()
        elif self.fault == "lists":
            batch.labels.tolist()
        elif self.fault == "selects":
            loss = loss + output.features[batch.labels >= 0].sum()
        elif self.fault == "python schedule":
            loss = loss * (1 + self.progress.share)
        elif self.fault == "branches" and self.progress.share > 0.5:
            loss = loss.square()
        return Output(loss, output.features)


def test_the_watch_catches_a_tensor_that_is_replaced():
    assert Watch(Faulty("rebinds", **TINY)).moved == {"total"}


@pytest.mark.parametrize("fault", ["reads", "lists", "selects"])
def test_the_watch_catches_a_read(fault):
    assert all("test_step.py" in reads[0] for reads in Watch(Faulty(fault, **TINY)).reads)


@pytest.mark.parametrize("fault", ["python schedule", "branches"])
def test_the_watch_catches_a_python_value_that_changes(fault):
    assert any(replayed["loss"] != eager["loss"] for replayed, eager in Watch(Faulty(fault, **TINY)).replays)


class OwnLoss(MoCo):
    """It pushes to the queue first, and its product then saves the earlier vectors for the backward pass."""

    def objective(self, batch):
        features = self.backbone(batch.views[0])
        z, negatives = self.projector(features), self.negatives()
        self.queue.push(z)
        return Output((z @ negatives.T).logsumexp(1).mean(), features)

    def negatives(self):
        return self.queue.vectors.detach()


class OnACopy(OwnLoss):
    def negatives(self):
        return self.queue.vectors.clone()


def built(kind, variant, **changes):
    torch.manual_seed(0)
    return kind(**TINY | {"lr": 0.2} | VARIANTS[variant][1] | changes)


def test_an_objective_keeps_the_vectors_that_it_read_before_a_push():
    fit(own := built(OwnLoss, "moco-v1"))
    fit(on_a_copy := built(OnACopy, "moco-v1"))
    assert_identical(own.state_dict(), on_a_copy.state_dict())
    assert_fit_for_a_graph(built(OwnLoss, "moco-v1"))


HOOKS = [
    ["configure_callbacks"],
    ["on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_train_batch_end"],
    ["on_before_optimizer_step"],
    ["configure_gradient_clipping"],
]


@pytest.mark.parametrize("variant", ["byol", "dino", "insdis-warm"])
@pytest.mark.parametrize("hooks", HOOKS, ids=lambda hooks: hooks[0])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_subclass_that_replaces_lightnings_hooks_trains_the_same(variant, hooks, precision):
    stock = VARIANTS[variant][0]
    own = type("Own", (stock,), {hook: lambda *_, **__: None for hook in hooks})
    methods = [built(kind, variant) for kind in (stock, own)]
    for method in methods:
        fit(method, precision=precision, limit_val_batches=0)
    assert_identical(*(method.state_dict() for method in methods))


class Clipped(DINO):
    def default_optimization(self):
        return replace(super().default_optimization(), clip_per_tensor=0.01)


class OwnStep(Clipped):
    def training_step(self, batch, batch_idx):
        output = self._run_objective(batch, self.current_epoch, batch_idx)
        return {"loss": output.loss}

    def backward(self, loss):
        loss.backward()

    def on_train_batch_end(self, *_):
        pass


class Manual(Clipped):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        outputs = super().training_step(batch, batch_idx)
        self.zero_grad()
        self.manual_backward(outputs["loss"])
        self.optimizers().step()
        return {"loss": outputs["loss"].detach()}


@pytest.mark.parametrize("kind", [OwnStep, Manual])
def test_a_step_of_ones_own_keeps_the_schedule_the_freezing_and_the_clipping(kind):
    methods = [built(each, "dino", optimizer="sgd") for each in (Clipped, kind)]
    rates = [fit(method, limit_val_batches=0).callback_metrics["train/lr"] for method in methods]
    assert rates[0] == rates[1]
    assert_identical(*(method.state_dict() for method in methods))
