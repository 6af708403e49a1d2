"""The estimate, `minutes` and the spacing of validation, on a clock that only steps and the teacher advance."""

import re
from pathlib import Path

import pytest
import torch
import yaml
from pytorch_lightning.callbacks import EarlyStopping

import ssl_framework as sf
from ssl_framework.callbacks import KNNMonitor, Stopped
from ssl_framework.callbacks.checkpoints import LastCheckpoint
from ssl_framework.clock import Budget, counting, in_words, stopped
from ssl_framework.training import teacher_cache
from tests.commands import checkpoint, history, rows, trained_state
from tests.helpers import TEACHER, TINY, Clock, Hook, assert_identical, fashion

pytestmark = pytest.mark.slow

SMALL = {"model.backbone": "small_cnn", "model.backbone_args": TINY["backbone_args"], "model.image_size": 16}
SMALL |= {"data.batch_size": 16}
DISTIL = SMALL | {"model.teacher": TEACHER, "model.teacher_size": 16}


@pytest.fixture
def clock(monkeypatch):
    def timed(*args, batches=teacher_cache.encoded_batches):
        for features, indices in batches(*args):
            clock.now += 0.05 * len(indices)
            yield features, indices

    clock = Clock()
    monkeypatch.setattr("ssl_framework.clock.time", clock)
    monkeypatch.setattr(teacher_cache, "encoded_batches", timed)
    return clock


def images(train, val=20):
    parts = {"train": fashion().train.sample(train), "val": fashion().val.sample(val)}
    arrays = {f"{name}_images": split.images[:, 0].numpy() for name, split in parts.items()}
    return arrays | {f"{name}_labels": split.labels.numpy() for name, split in parts.items()}


def interrupt_at(step):
    def ask(trainer, _):
        (saver,) = (callback for callback in trainer.callbacks if isinstance(callback, LastCheckpoint))
        saver._request.received = 15 * (trainer.global_step == step)

    return Hook(on_train_batch_end=ask)


def config(run):
    return yaml.safe_load((Path(run) / "config.yaml").read_text())


def test_every_fit_says_how_long_it_will_take(clock, capsys):
    clock.step_seconds = 60
    overrides = SMALL | {"trainer.max_epochs": 300, "trainer.limit_val_batches": 0}
    with pytest.raises(Stopped):
        sf.pretrain("relic/folder", images(64), overrides=overrides, callbacks=[clock, interrupt_at(5)])
    (line,) = re.findall("The run has .*", capsys.readouterr().err)
    assert line.startswith("The run has 1,200 steps (300.0 epochs), and will take about 20 hours more. To fit it")


def test_minutes_size_the_run_with_the_teachers_pass_and_its_schedule_completes(clock):
    run = sf.pretrain(data=images(160), minutes=1, overrides=DISTIL, callbacks=[clock])
    steps = checkpoint(run.folder)["global_step"]
    assert clock.now == 160 * 0.05 + steps
    assert 50 <= clock.now <= 60
    saved = config(run)
    assert (saved["minutes"], saved["trainer"]["max_steps"], saved["data"]["max_images"]) == (None, steps, None)
    assert checkpoint(run.folder)["optimizer_states"][0]["param_groups"][0]["lr"] < 1e-5
    assert run.folder == Path("runs/distill/version_0")
    assert run.verdict.teacher is not None


def test_a_teacher_that_would_take_too_long_gets_its_share_and_a_later_run_goes_on(clock, capsys):
    run = sf.pretrain(data=images(2000), minutes=1, overrides=DISTIL, callbacks=[clock])
    assert config(run)["data"]["max_images"] == len(run.method._cached) == pytest.approx(0.45 * 60 / 0.05, abs=1)
    assert 50 <= clock.now <= 60
    assert "of 2,000 images, so the run uses those" in capsys.readouterr().err
    later = sf.pretrain(data=images(2000), minutes=1, overrides=DISTIL, callbacks=[clock])
    assert len(later.method._cached) == pytest.approx(2 * 540, abs=2)


@pytest.mark.parametrize("stop", [1, 12], ids=["before the choice", "after the choice"])
def test_the_same_call_resumes_a_sized_run(clock, stop):
    def train(name, *callbacks):
        given = {"overrides": DISTIL | {"data.root": name}, "name": name, "ckpt_path": "last"}
        return sf.pretrain("distill/folder", images(2000), minutes=1, callbacks=[clock, *callbacks], **given)

    whole = train("whole")
    with pytest.raises(Stopped):
        train("parts", interrupt_at(stop))
    clock.step_seconds = 1.5  # on a slower machine
    resumed = train("parts")
    assert resumed.folder.name == "version_0"
    assert config(resumed)["data"]["max_images"] == config(whole)["data"]["max_images"]
    assert config(resumed)["trainer"]["max_steps"] == checkpoint(resumed.folder)["global_step"]
    if stop > 1:
        assert_identical(trained_state(resumed.folder), trained_state(whole.folder))
        assert (history(resumed.folder), resumed.verdict) == (history(whole.folder), whole.verdict)


def test_a_sized_run_can_be_lengthened_and_validated(clock):
    run = sf.pretrain("relic/folder", images(64), minutes=0.5, overrides=SMALL, callbacks=[clock])
    longer = sf.pretrain(ckpt_path=run, overrides={"trainer.max_steps": 40})
    assert checkpoint(run.folder)["global_step"] < checkpoint(longer.folder)["global_step"] == 40
    assert sf.validate(longer).metrics["val/loss"] == longer.metrics["val/loss"]


@pytest.mark.parametrize("later", [0.5, 0.05], ids=["slower", "faster"])
def test_a_run_ends_on_time_although_the_machines_speed_changes(clock, later):
    clock.step_seconds = 0.15
    change = Hook(on_train_batch_end=lambda *_: setattr(clock, "step_seconds", later if clock.now > 12 else 0.15))
    saving = Hook(on_train_end=lambda *_: setattr(clock, "now", clock.now + 2 * later / 0.15))
    overrides = SMALL | {"trainer.limit_val_batches": 1}
    run = sf.pretrain("simclr/folder", images(640), minutes=0.4, overrides=overrides, callbacks=[clock, change, saving])
    assert clock.now == pytest.approx(24, abs=2)
    saved = checkpoint(run.folder)
    assert saved["global_step"] == config(run)["trainer"]["max_steps"]
    assert saved["optimizer_states"][0]["param_groups"][0]["lr"] < 1e-5


def test_a_budget_that_is_too_short_is_refused_before_the_teachers_pass(clock, monkeypatch):
    monkeypatch.setattr("ssl_framework.callbacks.costs._seconds_per_image", lambda _: 0.1)
    with pytest.raises(sf.InputError, match=r"fewer than 30 steps.* Give `minutes=18` or more"):
        sf.pretrain(data=images(160), minutes=2, overrides=DISTIL, callbacks=[clock])
    assert clock.now == 0


def test_steps_that_prove_too_slow_stop_the_run_without_an_encoder(clock):
    clock.step_seconds = 30
    with pytest.raises(sf.InputError, match="fewer than 30 steps"):
        sf.pretrain("simclr/folder", images(160), minutes=4, overrides=SMALL, callbacks=[clock])
    assert (clock.now, list(Path().rglob("*.ckpt"))) == (90, [])


def test_the_budget_counts_from_the_start_of_the_command_and_leaves_out_downloads(clock):
    with counting():
        clock.now += 7
        with stopped():
            clock.now += 100
        assert Budget(1).left == 53
    assert Budget(1).left == 60


def test_measurements_shrink_to_fit_a_budget(clock, monkeypatch):
    monkeypatch.setattr("ssl_framework.callbacks.costs._seconds_per_image", lambda _: 0.01)
    run = sf.pretrain("simclr/folder", images(900, 900), minutes=1, overrides=SMALL, callbacks=[clock])
    assert (config(run)["trainer"]["limit_val_batches"], run.verdict.images) == (8, pytest.approx(300, abs=5))


def test_an_explicit_length_replaces_a_recipes_minutes():
    run = sf.pretrain("distill/cifar10-cpu", images(64), overrides=DISTIL | {"trainer.max_epochs": 1})
    assert (checkpoint(run.folder)["global_step"], config(run)["minutes"]) == (4, None)


def test_so_does_a_later_configs():
    Path("mine.yaml").write_text("trainer: {max_epochs: 1}")
    run = sf.pretrain(["distill/cifar10-cpu", "mine.yaml"], images(64), overrides=DISTIL)
    assert checkpoint(run.folder)["global_step"] == 4


def test_data_without_a_recipe_resumes_a_named_run_of_another_method():
    run = sf.pretrain("simclr/folder", images(64), overrides=SMALL | {"trainer.max_epochs": 1}, name="mine")
    assert sf.pretrain(data=images(64), name="mine", ckpt_path="last").folder.samefile(run.folder)


def test_spaced_validation_still_serves_early_stopping_and_a_time_limit():
    overrides = SMALL | {"trainer.max_epochs": 2}
    watched = sf.pretrain("simclr/folder", images(64), overrides=overrides, callbacks=[EarlyStopping("val/loss")])
    assert sum("val/loss" in row for row in rows(watched.folder)) == 2
    endless = SMALL | {"trainer.max_epochs": 100_000, "trainer.max_time": "00:00:00:01"}
    limited = sf.pretrain("simclr/folder", images(64), overrides=endless).folder
    assert [row["step"] for row in rows(limited) if "val/loss" in row][-1] + 1 == checkpoint(limited)["global_step"]


@pytest.mark.needs("ale_py", "gymnasium")
def test_minutes_are_refused_where_they_cant_hold(cli, refusal, tiny_fit):
    assert "--minutes and --trainer.max_epochs both set the length" in refusal(f"{tiny_fit} --minutes 1")
    assert "minutes must be a positive" in refusal("fit -c quickstart --minutes 0")
    assert "--trainer.max_time" in refusal("fit -c r2d2/recall-cpu --minutes 1")
    cli(tiny_fit)
    assert "validate trains nothing" in refusal("validate --ckpt_path runs/relic/version_0 --minutes 1")
    assert "A resumed run keeps its length" in refusal("fit --ckpt_path runs/relic/version_0 --minutes 1", notes=1)


def test_a_folder_recipe_validates_seldom_enough_to_stay_under_a_tenth_of_the_work():
    passes = {True: 0, False: 0}

    def count(backbone, inputs):
        passes[backbone.training] += len(inputs[0]) * (3 if backbone.training else 1)

    watch = Hook(on_train_start=lambda _, method: method.backbone.register_forward_pre_hook(count))
    overrides, callbacks = SMALL | {"trainer.max_epochs": 24}, [watch, KNNMonitor(every_n_epochs=5)]
    run = sf.pretrain("simclr/folder", images(64, 32), overrides=overrides, callbacks=callbacks)
    assert passes[False] < 0.1 * sum(passes.values())
    assert [row["epoch"] for row in rows(run.folder) if "val/knn_top1" in row] == [8, 17, 23]


def test_durations_read_well():
    said = [in_words(seconds).removeprefix("about ") for seconds in (0.1, 80, 100, 3000, 61_200, 400_000)]
    assert said == ["2 seconds", "80 seconds", "1.7 minutes", "50 minutes", "17 hours", "4.6 days"]


@pytest.mark.parametrize(
    ("is_native", "is_allowed", "overrides", "precision"),
    [
        (True, True, {}, "bf16-mixed"),
        (False, True, {}, "32-true"),
        (True, False, {}, "32-true"),
        (True, True, {"cpu_bfloat16": False}, "32-true"),
        (True, True, {"trainer.precision": "32-true"}, "32-true"),
    ],
)
def test_distillation_uses_bfloat16_only_where_the_cpu_has_it(is_native, is_allowed, overrides, precision, monkeypatch):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: is_native)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: is_allowed)
    settings = DISTIL | {"trainer.max_steps": 1} | overrides
    run = sf.pretrain("distill/cifar10-cpu", images(32), overrides=settings)
    assert run.method.trainer.precision == precision
    assert "Validation split, 20 labelled images" in str(run)
