"""Checkpoints of format 2, as a release wrote them. Never write them again.

Each is the run of its .yaml file, stopped by SIGTERM after step 6 of 12. teacher-2 is DINO under Muon, whose encoder is
its teacher. adapted-2 has adapters, and has kept its start as the best encoder. The figures are that release's.
"""

import pytest
import torch

import ssl_framework as sf
from ssl_framework.storage.checkpoint import FORMAT, HEADER, read_checkpoint
from tests.commands import checkpoint, logged
from tests.helpers import assert_identical, fashion
from tests.released.resuming import HERE, resume

START = [0.17673, 0.13588, 0.02062, 0.04397]


def features(source):
    return sf.load_encoder(source)(fashion().val.images[:1] / 255)[0].tolist()


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [("teacher-2", sf.DINO, [0.14501, 0.20238, 0.08505, 0.08724]), ("adapted-2", sf.SimCLR, START)],
)
def test_it_gives_the_features_that_it_gave(name, kind, expected):
    saved = torch.load(file := HERE / f"{name}.ckpt", weights_only=True)
    assert saved[HEADER]["format"] == 2
    assert features(file) == pytest.approx(expected, abs=1e-4)
    assert_identical(kind.load_from_checkpoint(file).state_dict(), saved["state_dict"])


@pytest.mark.parametrize(
    ("name", "loss", "expected", "verdict"),
    [
        ("teacher-2", 0.516313, [0.06518, 0.39527, 0.20178, 0.15018], {"start": 0.418, "end": 0.34}),
        ("adapted-2", 8.57489, START, {"start": 0.474, "end": 0.474, "kept_step": 0, "last": 0.297}),
    ],
)
def test_it_resumes_to_where_the_unbroken_run_ended(cli, name, loss, expected, verdict):
    run = resume(cli, name)
    assert checkpoint(run)["global_step"] == 12
    assert logged(run)["train/loss"] == pytest.approx(loss, rel=1e-3)
    assert features(run) == pytest.approx(expected, abs=1e-3)
    assert {key: getattr(sf.Run(run).verdict, key) for key in verdict} == pytest.approx(verdict, abs=0.011)


@pytest.mark.parametrize("file", sorted(HERE.glob("*.ckpt")), ids=lambda file: file.stem)
def test_every_released_checkpoint_is_read_as_the_newest_format(file):
    header = read_checkpoint(file)[HEADER]
    assert header["format"] == FORMAT
    assert header.keys() >= {"framing", "value_range", "chosen_range", "grouping", "found_lr"}
