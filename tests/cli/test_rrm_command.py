import json
import os
import re
import shutil
import signal
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer

from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.evaluation import rrm_audit
from ssl_framework.evaluation.arrays import ARRAYS
from ssl_framework.evaluation.rrm.trials import corrupt
from tests.helpers import Hook, fit, pixel_features, tiny, write_folder

pytestmark = pytest.mark.slow

RUN = Path("runs/relic/version_0")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def save(path="f.npz", **changes):
    arrays = dict(zip(ARRAYS, pixel_features(), strict=True)) | changes
    np.savez(path, **{name: array for name, array in arrays.items() if array is not None})


def written(folder):
    return json.loads(
        Path(folder, "rrm.json").read_text(), parse_constant=lambda name: pytest.fail(f"{name} isn't JSON")
    )


def test_a_features_file(cli):
    save()
    printed, expected = cli("rrm --features f.npz --out out"), vars(rrm_audit(*pixel_features()).gaps)
    defaults = {"eta": 0.05, "trials": 20, "seed": 0, "noise": "other", "classifier": "ridge", "penalty": 1e-4}
    assert written("out").items() >= (expected | defaults).items()
    shown, _, folded = Page("out/report.html").text.partition("The paper's estimator")
    for text in (" ".join(printed.split()), shown):
        assert f"{written('out')['memorization_gap_conditioned']:.2%}" in text
        assert written("out")["verdict"][0] in text
        assert ("bound is vacuous" in text, "Memorization bound" in text) == (True, False)
    assert f"{expected['memorization_gap']:.2%}" in folded
    assert "100% (vacuous)" in folded


def test_one_trial_has_no_errors_and_each_run_its_own_folder(cli):
    save()
    for _ in range(2):
        assert "nan" not in cli("rrm --features f.npz --trials 1 --convergence")
    assert written("runs/rrm/version_1")["train_eta_se"] is None


def test_the_command_agrees_with_the_callback(cli, tiny_fit, small_folder):
    assert "Why it generalises" in cli(f"{tiny_fit} -c rrm")
    cli(f"rrm --encoder {RUN}/last.ckpt --data {small_folder} --out out")
    assert written("out") | {"encoder": ""} == written(RUN) | {"encoder": ""}


@pytest.mark.parametrize("folder", ["small_folder", "photo_folder"])
def test_every_experiment_on_several_encoders(cli, request, folder):
    fit(tiny("relic-multi-crop"), LastCheckpoint())
    shutil.copy("last.ckpt", "same.ckpt")
    experiments = "--sweep_eta 0.1 0.3 --copies 1 3 --convergence --random_labels --margin --refit"
    cli(f"rrm --encoder last.ckpt --encoder same.ckpt --data {request.getfixturevalue(folder)} {experiments} --out out")
    first, second = written("out")["encoders"]
    assert first["experiments"].keys() == {"sweep_eta", "copies", "convergence", "random_labels", "margin", "refit"}
    assert first | {"encoder": "same.ckpt"} == second  # so the augmentations are seeded too
    assert first["experiments"]["copies"][0]["train_eta"] != first["train_eta"]
    page = Page("out/report.html")
    assert page.tags.count("img") == len(page.links) == 2 + 2 * 7
    assert all(link.startswith("data:image/svg+xml") for link in page.links)


def test_a_recipe_is_trained_again_for_each_trial_beside_an_encoder(cli, small_folder):
    fit(tiny("simclr"), LastCheckpoint())
    recipe = "--recipe supervised/cifar10-memorize --model.image_size 8 --model.lr=0.02 --data.batch_size 48"
    flags = f"--trainer.max_epochs 40 --data {small_folder} --eta 0.2 --trials 2 --sweep_eta 0.2 --random_labels"
    printed = cli(f"rrm --encoder last.ckpt {recipe} {flags} --out out")
    frozen, whole = written("out")["encoders"]
    assert re.findall(r"Training (\d) of 4\.", printed) == list("1234")
    assert "learns most wrong labels by heart" in " ".join(printed.split())
    assert (whole["train"], whole["ntrain_eta"], whole["experiments"]["random_labels"]["train"]) == (1, 0, 1)
    assert (whole["classifier"], whole["dim"], whole["classes"]) == ("end-to-end", None, frozen["classes"])
    changed = (corrupt(torch.arange(48) // 8, 6, 0.2, "other", 0, 2) != torch.arange(48) // 8).double().mean().item()
    assert (whole["robustness_gap"], whole["memorization_gap"]) == pytest.approx((changed, 1 - changed))
    assert frozen["memorization_gap"] < whole["memorization_gap"]
    assert Page("out/report.html").tags.count("img") == 2 + 2 * 3
    assert {path.name for path in Path().iterdir()} == {"last.ckpt", "out"}


def test_an_interrupted_audit_keeps_its_finished_trainings(cli, small_folder, monkeypatch, capsys):
    line = f"rrm --recipe supervised/cifar10-memorize --model.image_size 8 --data.batch_size 48 --data {small_folder}"
    line += " --trainer.max_epochs 2 --eta 0.2 --trials 2"
    cli(f"{line} --out whole")
    fits, real = [], Trainer.fit

    def interrupted(trainer, *args):
        fits.append(1)
        if number := {3: signal.SIGTERM, 6: signal.SIGINT}.get(len(fits)):
            trainer.callbacks.append(Hook(on_train_batch_start=lambda *_: signal.raise_signal(number)))
        real(trainer, *args)

    monkeypatch.setattr(Trainer, "fit", interrupted)
    handler = signal.getsignal(signal.SIGINT)
    for flags, status in (("", 143), ("--model.lr 0.5", 130)):  # another rate can't use the first command's trainings
        with pytest.raises(SystemExit) as stop:
            cli(f"{line} {flags} --out out")
        printed = capsys.readouterr().err
        assert (stop.value.code, signal.getsignal(signal.SIGINT)) == (status, handler)
        assert "Stopped. out has no result of this audit. To go on, repeat it with --out out." in printed
        assert ("so they aren't used" in printed) == bool(flags)
    assert cli(f"{line} --out out").count("It had finished in an earlier audit") == 2
    assert (len(fits), written("out")) == (7, written("whole"))
    assert {path.name for path in Path("out").iterdir()} == {"rrm.json", "report.html"}


def test_fine_tuning_on_photos_of_which_one_is_damaged(cli, photo_folder):
    fit(tiny("simclr"), LastCheckpoint())
    shutil.copytree(photo_folder, "photos")
    Path("photos/val/a/0.png").write_bytes(Path("photos/val/a/0.png").read_bytes()[:200])
    recipe = "--recipe finetune/folder --model.init_from last.ckpt --model.image_size 16 --data.batch_size 16"
    cli(f"rrm {recipe} --data.num_workers 0 --trainer.max_epochs 1 --data photos --eta 0.2 --trials 1 --out out")
    assert (written("out")["train_samples"], written("out")["test_samples"]) == (48, 17)


def test_a_console_without_unicode():
    save()
    command = [sys.executable, "-m", "ssl_framework", "rrm", "--features", "f.npz"]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0, result.stderr
    assert b"Train(\\u03b7)" in result.stdout


def test_names_stay_text(cli):
    names = np.array([f"<script>{label}</script> & [/bold] $x_{{$ 猫" for label in range(10)])
    _, labels, _, test_labels = pixel_features()
    path = "<b onload=x>[red]:smile:.npz"
    save(path, train_labels=names[labels], test_labels=names[test_labels])
    save()
    assert path in cli(f"rrm --features '{path}' f.npz --out out")
    page = Page("out/report.html")
    assert not {"script", "b"} & set(page.tags)
    assert names[3] in page.text
    assert path in page.text


def test_a_later_failure_keeps_the_earlier_audit(refusal):
    save()
    save("bad.npz", train_labels=np.zeros(600, int))
    assert "bad.npz: The training labels have only one class" in refusal("rrm --features f.npz bad.npz --out out")
    assert written("out")["encoder"] == "f.npz"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "nothing to audit"),
        ("--encoder last.ckpt", "Add --data"),
        ("--encoder nowhere.ckpt --data cifar10", "no checkpoint nowhere.ckpt"),
        ("--features f.npz --data cifar10", "--data goes with --encoder"),
        ("--features f.npz --copies 2", "a features file has none"),
        ("--recipe supervised/cifar10-cpu", "--recipe needs labelled images"),
        ("--recipe supervized/cifar10-cpu --data cifar10", "Did you mean 'supervised/cifar10-cpu'"),
        ("--recipe simclr/cifar10-cpu --data cifar10", "SimCLR doesn't train a network on labels"),
        pytest.param(
            "--recipe r2d2/recall-cpu --data cifar10",
            "R2D2 doesn't train a network on labels",
            marks=pytest.mark.needs("ale_py", "gymnasium"),
        ),
        ("--recipe finetune/cifar10-cpu --data cifar10", "Set label_share to 1"),
        ("--recipe supervised/cifar10-cpu --data cifar10 --epochs 3", "A recipe has its own settings"),
        ("--recipe supervised/cifar10-cpu --data cifar10 --copies 2", "--copies goes with --encoder"),
        ("--features f.npz --classifier end-to-end", "Unknown classifier"),
        ("--features f.npz --model.lr 1", "--model.lr goes with --recipe"),
        ("--features f.npz --eta 5", "must be in (0, 1)"),
        ("--features f.npz --eta much", "invalid float value: 'much'"),
        ("--features f.npz --trails 3", "Did you mean '--trials'"),
        ("--features f.npz --classifier rigde", "Did you mean 'ridge'"),
        ("--features f.npz --epochs 3", "not of ridge"),
        ("--features f.npz --device tpu", "no device 'tpu'"),
        ("--features f.npz --out f.npz/out", "Choose another --out"),
        ("--features f.npz nowhere.npz", "no features file nowhere.npz"),
        ("--features partial.npz", "lacks test_labels; it has train_features"),
        ("--features cut.npz", "cut short"),
        ("--features one.npy", "isn't an .npz file"),
        ("--features objects.npz", "labels.astype(str)"),
    ],
)
def test_bad_commands(refusal, flags, expected):
    save()
    save("partial.npz", test_labels=None)
    save("objects.npz", test_labels=np.array(["a", "b"], dtype=object))
    Path("cut.npz").write_bytes(Path("f.npz").read_bytes()[:5000])
    np.save("one.npy", np.zeros(3))
    assert expected in refusal(f"rrm {flags}")
    assert not Path("runs").exists()


def test_images_without_labels(cli, capsys, tmp_path):
    fit(tiny("simclr"), LastCheckpoint())
    write_folder(tmp_path / "images", 30, classes="a")
    with pytest.raises(SystemExit):
        cli("rrm --encoder last.ckpt --data images/a")
    assert "has no labels, and this command needs them" in capsys.readouterr().err
