"""Each use of Lightning's private names does what we rely on, and there are no others."""

import ast
import inspect
import re
import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger, WandbLogger
from pytorch_lightning.plugins.environments import SLURMEnvironment

import ssl_framework
from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.lightning import internals
from tests.helpers import Hook, data, fit, stop_at, tiny, trainer


class Recorder(CSVLogger):
    def __init__(self):
        super().__init__(".")
        self.steps = []

    def log_metrics(self, metrics, step=None):
        self.steps += [step] * ("train/loss" in metrics)


def after_each_batch(question, *callbacks, **options):
    answers = []
    ask = Hook(on_train_batch_end=lambda t, _: answers.append(question(t)))
    fit(tiny("simclr"), *callbacks, ask, limit_val_batches=0, **options)
    return answers


def test_attached_trainer():
    method = tiny("simclr")
    assert internals.attached_trainer(method) is None
    assert fit(method, max_steps=1) is internals.attached_trainer(method)


def test_noting_use_of_trainer():
    fitted, notes = fit(method := tiny("simclr"), max_steps=1), []
    with internals.noting_use_of_trainer(method, notes):
        assert (method.global_rank, method.global_step) == (0, 1)
    assert ([note.partition(".")[0] for note in notes], method.trainer) == (
        ["it uses the trainer's global_step"],
        fitted,
    )


def test_set_max_steps():
    shorten = Hook(on_train_batch_start=lambda t, _: internals.set_max_steps(t, 6))
    fitted = fit(tiny("simclr"), shorten, max_epochs=-1, max_steps=100)
    assert fitted.global_step == fitted.max_steps == fitted.estimated_stepping_batches == 6


def test_callbacks_of():
    fitted, seen = trainer(max_steps=1), []
    internals.callbacks_of(fitted).append(Hook(on_train_end=lambda *_: seen.append("called")))
    fitted.fit(tiny("simclr"), data())
    assert seen == ["called"]


def test_bars_of():
    bar = pl.callbacks.TQDMProgressBar()
    assert internals.bars_of(bar) == []
    fit(tiny("simclr"), bar, enable_progress_bar=True)
    assert internals.bars_of(bar) == [bar.val_progress_bar, bar.train_progress_bar]


def test_find_callback():
    quiet = trainer(first := LastCheckpoint(), Hook())
    assert internals.find_callback(quiet, pl.callbacks.Checkpoint) is first
    assert internals.find_callback(quiet, pl.callbacks.Timer) is None


def test_is_dev_run():
    assert [internals.is_dev_run(trainer(fast_dev_run=given)) for given in (False, True, 3)] == [False, True, True]


def test_batches_done():
    assert after_each_batch(internals.batches_done, stop_at(2), LastCheckpoint()) == [1, 2]
    assert after_each_batch(internals.batches_done, ckpt_path="last.ckpt", max_epochs=2) == [3, 4, 1, 2, 3, 4]


def test_is_stopping():
    assert after_each_batch(internals.is_stopping, max_steps=2) == [False, True]
    keep_asking = Hook(on_train_batch_end=lambda t, _: setattr(t, "should_stop", True))
    assert after_each_batch(internals.is_stopping, keep_asking, min_steps=3, min_epochs=0) == [False, False, True]


def test_is_finding_rate():
    method, answers = tiny("simclr"), []
    method.projector.register_forward_hook(lambda *_: answers.append(internals.is_finding_rate(method.trainer)))
    fit(method, pl.callbacks.LearningRateFinder(num_training_steps=2, update_attr=False), limit_val_batches=0)
    assert answers == [True] * 2 + [False] * 4


def test_will_log_this_step():
    options = {"logger": (logger := Recorder()), "log_every_n_steps": 2, "accumulate_grad_batches": 2}
    assert after_each_batch(internals.will_log_this_step, **options) == [False, False, False, True]
    assert logger.steps == [1]


def test_number_logs_from():
    renumber = Hook(on_train_start=lambda t, _: internals.number_logs_from(t, 70))
    fit(tiny("simclr"), renumber, logger=(logger := Recorder()), log_every_n_steps=1, max_steps=2)
    assert logger.steps == [70, 71]


def test_disable_signal_handlers():
    def is_unchanged(_, before=signal.getsignal(signal.SIGTERM)):  # noqa: B008
        return signal.getsignal(signal.SIGTERM) == before

    disable = pl.callbacks.LambdaCallback(setup=lambda t, *_, **__: internals.disable_signal_handlers(t))
    assert after_each_batch(is_unchanged, max_steps=1) == [False]
    assert after_each_batch(is_unchanged, disable, max_steps=1) == [True]


def test_cluster_environment():
    assert internals.cluster_environment(trainer(plugins=[slurm := SLURMEnvironment()])) is slurm


@pytest.mark.parametrize("requested", [False, True])
def test_take_over_sync_batchnorm(requested):
    several = trainer(devices=2, strategy="ddp", sync_batchnorm=requested)
    assert [internals.take_over_sync_batchnorm(several) for _ in range(2)] == [requested, False]
    assert "_layer_sync" in inspect.getsource(type(several.strategy).setup)  # which is where Lightning converts


def test_keep_out_of_ddp(tmp_path):
    internals.keep_out_of_ddp(method := tiny("insdis"), ["bank.vectors"])
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        broadcast = torch.nn.parallel.DistributedDataParallel(method).named_module_buffers
    finally:
        torch.distributed.destroy_process_group()
    assert {name for name, _ in method.named_buffers()} - broadcast.keys() == {"bank.vectors"}


def test_each_function_has_a_test():
    functions = [name for name, value in vars(internals).items() if inspect.isfunction(value)]
    assert [name for name in functions if f"test_{name}" not in globals()] == []


def test_no_other_module_uses_a_private_name_of_lightning():
    running, data_module = fit(tiny("simclr"), max_steps=1), pl.LightningDataModule()
    loop = running.fit_loop
    theirs = [running, loop, loop.epoch_loop, running.strategy, pl.LightningModule(), data_module, CSVLogger(".")]
    theirs += [WandbLogger(offline=True), pl.callbacks.TQDMProgressBar()]
    private = {name for each in theirs for name in dir(each) if re.match("_[a-z]", name)} - set(dir(torch.nn.Module()))
    private |= {"fit_loop", "epoch_loop"}  # without an underscore, but undocumented
    assert {"_trainer", "_wandb_init", "_get_next_version"} <= private

    used = {
        f"{file.name}: {node.attr}"
        for file in Path(ssl_framework.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Attribute) and node.attr in private and file.name != "internals.py"
    }
    assert used == set()
