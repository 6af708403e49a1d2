import json
from pathlib import Path

import pytest
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.loggers import CSVLogger

from ssl_framework import ImageDataModule, InputError
from ssl_framework.callbacks import RRMGaps
from ssl_framework.data import Loader
from ssl_framework.evaluation import encode, rrm_audit
from tests.helpers import Hook, data, fit, stop_at, tiny, trainer


def test_it_logs_and_writes_the_audit_of_the_unaugmented_features():
    method, datamodule = tiny("relic"), data(64, 30)
    fitted = fit(method, RRMGaps(eta=0.2, trials=5), datamodule=datamodule, logger=CSVLogger(".", "", "run"))
    train, val = (encode(method.backbone, Loader(s, 8, 16)) for s in (datamodule.splits.train, datamodule.splits.val))
    expected = vars(rrm_audit(*train, *val, eta=0.2, trials=5).gaps)
    assert {name: fitted.callback_metrics[f"rrm/{name}"].item() for name in expected} == pytest.approx(expected)
    written = json.loads(Path("run/rrm.json").read_text())
    assert ({name: written[name] for name in expected}, written["classes"][0]) == (expected, "T-shirt/top")
    assert "rrm/memorization_gap" in Path("run/metrics.csv").read_text()


@pytest.mark.parametrize(
    ("every", "options", "steps"),
    [
        (2, {"max_epochs": 5}, [8, 16, 20]),
        (None, {"max_epochs": 2, "limit_val_batches": 0}, [8]),
        (10, {"max_epochs": 5, "max_steps": 6}, [6]),
        (10, {"max_epochs": 7}, [22]),
    ],
)
def test_it_runs_every_n_epochs_and_at_any_end(every, options, steps):
    callback, seen = RRMGaps(every_n_epochs=every, trials=2, eta=0.2), []

    def record(trainer, _):
        if callback.audit:
            seen.append(trainer.global_step)
        callback.audit = None

    fit(tiny("simclr"), callback, Hook(on_train_epoch_end=record), stop_at(22), **options)
    assert seen == steps


def test_early_stopping_still_ends_with_an_audit():
    stopper = EarlyStopping("train/lr", mode="max", min_delta=10, patience=1, check_on_train_epoch_end=True)
    fit(tiny("simclr"), RRMGaps(eta=0.2), stopper, max_epochs=9, logger=CSVLogger(".", "", "run"))
    assert json.loads(Path("run/rrm.json").read_text())["encoder"].endswith("after 8 steps")
    assert "rrm/rrm_bound" in Path("run/metrics.csv").read_text()


@pytest.mark.parametrize("settings", [{}, {"classifier": "mlp", "classifier_args": {"epochs": 2}}])
def test_it_runs_under_validate_with_a_cap(settings):
    callback = RRMGaps(max_samples=40, **settings)
    (metrics,) = trainer(callback).validate(tiny("byol"), data(64, 50), verbose=False)
    assert metrics["rrm/rrm_bound"] == pytest.approx(callback.audit.gaps.rrm_bound)
    assert (callback.audit.train_samples, callback.audit.test_samples) == (40, 40)
    assert not list(Path().iterdir())  # with no logger, there is no folder to write to


def test_data_that_cannot_be_audited_does_not_end_the_run(small_folder, capsys):
    for datamodule, note in ((ImageDataModule(small_folder, 8, labels=False), "no labels"), (data(16), "too few")):
        assert "rrm/train" not in fit(tiny("simclr"), RRMGaps(), datamodule=datamodule).callback_metrics
        assert note in capsys.readouterr().err


def test_bad_settings_are_refused_before_training():
    with pytest.raises(InputError, match=r"in \(0, 1\)"):
        RRMGaps(eta=5)
