"""Lightning's own tools work on our methods."""

from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import LearningRateFinder, LearningRateMonitor
from pytorch_lightning.loggers import MLFlowLogger, TensorBoardLogger
from pytorch_lightning.tuner import Tuner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.optimizer import register_optimizer_step_post_hook

import ssl_framework as sf
from ssl_framework import ImageDataModule, InputError
from ssl_framework.callbacks import HealthMonitor, LastCheckpoint, OnlineProbe, Pictures, RRMGaps
from ssl_framework.loggers import FolderLogger
from ssl_framework.nn import SplitBatchNorm
from tests.commands import RUN, logged, rows
from tests.helpers import TINY, UNLIKE, VARIANTS, assert_identical, data, fit, state, stop_at, tiny, trainer

pytestmark = pytest.mark.slow

SEARCH = {"num_training": 14, "min_lr": 1e-5, "max_lr": 0.1, "early_stop_threshold": None}
# The search is shared, and so is the checkpoint that undoes it, from which test_methods.py resumes every method.
# These add a bank that a run first fills, phases, a scheduled weight decay, and each way of giving a part its own rate.
TUNABLE = (*UNLIKE, "insdis-warm", "swav", "ijepa", "bigbigan", "barlowtwins", "simsiam")


@pytest.fixture
def stepped():
    """The rates of the groups at each step that an optimiser really takes."""
    rates = []
    with register_optimizer_step_post_hook(lambda o, *_: rates.append([group["lr"] for group in o.param_groups])):
        yield rates


@pytest.mark.parametrize("variant", TUNABLE)
def test_the_rate_finder_steps_with_the_rates_that_it_plots_and_leaves_no_trace(variant, stepped):
    method, untouched = tiny(variant), tiny(variant)
    searching = trainer(max_epochs=5, limit_val_batches=0)
    found = Tuner(searching).lr_find(method, datamodule=data(), update_attr=False, **SEARCH)
    assert [rates[0] for rates in stepped] == pytest.approx(found.results["lr"])
    assert len(stepped) == 14
    fit(method, limit_val_batches=0)
    fit(untouched, limit_val_batches=0)
    assert_identical(method.state_dict(), untouched.state_dict())


def test_the_search_keeps_the_rates_in_proportion_and_the_target_moving(stepped):
    Tuner(trainer(max_epochs=5)).lr_find(tiny("finetune"), datamodule=data(), update_attr=False, **SEARCH)
    assert [rates[-1] / rates[0] for rates in stepped] == pytest.approx([2] * 14)

    method, targets = tiny("byol"), []
    method.target.register_forward_hook(lambda target, *_: targets.append(next(target.parameters()).clone()))
    Tuner(trainer(max_epochs=5)).lr_find(method, datamodule=data(), update_attr=False, **SEARCH)
    assert not torch.equal(targets[0], targets[-1])


def test_the_suggested_rate_is_the_peak_of_the_fit_that_follows_and_survives_resuming(stepped):
    method, tuned = tiny("simclr", warmup_epochs=1), trainer(stop_at(6), LastCheckpoint(), max_epochs=4)
    suggestion = Tuner(tuned).lr_find(method, datamodule=data(), **SEARCH).suggestion()
    stepped.clear()
    tuned.fit(method, data())
    assert max(rates[0] for rates in stepped) == pytest.approx(suggestion)

    fit(resumed := tiny("simclr", warmup_epochs=1), max_epochs=4, ckpt_path="last.ckpt")
    fit(direct := tiny("simclr", warmup_epochs=1, lr=suggestion, lr_scaling="none"), max_epochs=4)
    assert_identical(resumed.state_dict(), direct.state_dict())


def test_the_finder_also_works_as_a_callback(stepped):
    finder = LearningRateFinder(1e-5, 0.1, 14, early_stop_threshold=None)
    fit(tiny("simclr", warmup_epochs=1), finder, max_epochs=4)
    assert (len(stepped), stepped[14 + 3][0]) == (14 + 16, pytest.approx(finder.optimal_lr.suggestion()))


def test_a_sweep_of_heads_refuses_the_finder_and_one_head_takes_its_rate(stepped):
    with pytest.raises(InputError, match="already compares several lrs"):
        Tuner(trainer()).lr_find(tiny("linear"), datamodule=data(), **SEARCH)
    method = tiny("linear", lr=0.5)
    suggestion = Tuner(trainer(max_epochs=5)).lr_find(method, datamodule=data(), **SEARCH).suggestion()
    fit(method, max_steps=1)
    assert stepped[-1] == pytest.approx([suggestion] * 2)


@pytest.mark.parametrize("variant", ["simclr", "moco-v2", "insdis-warm", "supervised"])
@pytest.mark.parametrize("mode", ["power", "binsearch"])
def test_the_batch_size_finder_stops_at_the_size_of_the_data(variant, mode):
    method, datamodule, tuned = tiny(variant), data(40), trainer(max_epochs=2)
    before = state(method.backbone)
    size = Tuner(tuned).scale_batch_size(method, datamodule=datamodule, mode=mode, margin=0.0)
    assert size == datamodule.batch_size == 40
    assert_identical(method.backbone.state_dict(), before)
    tuned.fit(method, datamodule)
    assert tuned.global_step == 2


def test_the_batch_size_finder_backs_off_when_memory_runs_out():
    def small_device(_, inputs):
        if len(inputs[0]) > 10:
            raise RuntimeError("CUDA out of memory.")

    method, datamodule = tiny("byol"), data(40)
    method.projector.register_forward_pre_hook(small_device)
    assert Tuner(trainer()).scale_batch_size(method, datamodule=datamodule) == datamodule.batch_size == 8


@pytest.mark.parametrize(("interval", "steps"), [("step", range(8)), ("epoch", [0, 4])])
def test_the_rate_monitor_logs_the_rate_of_each_step(stepped, interval, steps):
    logger = FolderLogger()
    fit(
        tiny("simclr", warmup_epochs=1), LearningRateMonitor(interval), logger=logger, log_every_n_steps=1, max_epochs=2
    )
    monitored = {row["step"]: row["lr-AdamW/pg1"] for row in rows(Path(logger.log_dir)) if "lr-AdamW/pg1" in row}
    assert monitored == pytest.approx({step: stepped[step][0] for step in steps})


def test_a_subclass_with_callbacks_of_its_own_keeps_its_schedule_and_its_bank():
    class Mine(sf.InsDis):
        def configure_callbacks(self):
            return [HealthMonitor()]

    torch.manual_seed(0)
    fit(mine := Mine(**TINY | VARIANTS["insdis-warm"][1] | {"lr": 0.2}))
    fit(stock := tiny("insdis-warm"))
    assert_identical(mine.state_dict(), stock.state_dict())


def test_a_subclass_may_prepare_in_setup_add_layers_and_replace_configure_model():
    class Few(sf.InsDis):
        def setup(self, stage):
            self.chosen = torch.arange(16)

        def training_images(self, splits):
            return splits.train.subset(self.chosen)

    assert (fit(few := Few(**TINY, negatives=4)).global_step, len(few.bank.vectors)) == (2, 16)

    moco = tiny("moco-v2")
    moco.added = torch.nn.BatchNorm2d(3, affine=False)
    fit(moco, max_steps=1)
    assert isinstance(moco.added, SplitBatchNorm)

    (own := tiny("simclr")).configure_model = lambda: None
    fit(own, datamodule=ImageDataModule(np.zeros((8, 16, 16), np.uint16), 4, value_range=[0, 4095]), max_steps=1)
    assert own.backbone.value_range == [0, 4095]


def test_a_data_module_may_choose_its_training_images():
    class Few(ImageDataModule):
        def training_images(self, method, devices):
            return super().training_images(method, devices).sample(16)

    assert fit(tiny("simclr"), datamodule=Few("fashion-mnist-sample", 8), limit_val_batches=0).global_step == 2


@pytest.mark.parametrize("folder", ["small_folder", "photo_folder"])
@pytest.mark.parametrize("variant", ["simclr", "insdis"])
def test_predict_gives_the_features_of_every_image_as_embed_does(request, folder, variant):
    source, method = request.getfixturevalue(folder), tiny(variant)
    features = torch.cat(trainer().predict(method, ImageDataModule(source, 16, num_workers=0)))
    assert len(features) == 66
    np.testing.assert_allclose(features, sf.embed(method, source).features, atol=1e-5)


def test_tensorboard_gets_the_curves_and_pictures(cli, tiny_fit, plots):
    cli(f"{tiny_fit} -c rrm --trainer.logger+ TensorBoardLogger --trainer.logger.save_dir board")
    events = EventAccumulator("board/lightning_logs/version_0").Reload()
    for name in ("train/loss", "val/probe_top1", "rrm/memorization_gap"):
        assert events.Scalars(name)[-1].value == pytest.approx(logged(RUN)[name])
    assert {"pictures/views", "pictures/embedding", "pictures/rrm"} <= set(events.Tags()["images"])


def test_mlflow_gets_the_curves_settings_and_pictures(cli, tiny_fit, plots, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    cli(f"{tiny_fit} -c rrm --trainer.logger+ MLFlowLogger --trainer.logger.save_dir flow")
    from mlflow import MlflowClient

    client = MlflowClient("file:flow")
    (run,) = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    for name in ("train/loss", "val/probe_top1", "rrm/memorization_gap"):
        assert run.data.metrics[name] == pytest.approx(logged(RUN)[name])
    assert run.data.params["model/alpha"] == "0.5"
    assert "pictures/views.png" in [file.path for file in client.list_artifacts(run.info.run_id, "pictures")]


@pytest.mark.parametrize("kind", [TensorBoardLogger, MLFlowLogger])
def test_either_may_be_the_only_logger(kind, plots, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    saver = LastCheckpoint()
    fit(
        tiny("relic", views=[{}, {}]), OnlineProbe(), Pictures(), RRMGaps(trials=2), saver, logger=kind(save_dir="logs")
    )
    assert sf.load_encoder(saver.path).dim == 16
    assert (saver.path.parent / "rrm.json").is_file()
