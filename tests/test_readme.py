"""The README's examples, and the method in the manual, run as they are printed, only for fewer steps."""

import re
import shlex
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

import ssl_framework as sf
from ssl_framework.runs.recipes import overlays, presets, recipes
from tests.helpers import TEACHER, data, fit, trainer, write_folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BRIEFLY = "--model.image_size 32 --data.batch_size 8 --data.num_workers 0 --trainer.max_steps 1"
OFFLINE = {"model.teacher": TEACHER, "model.teacher_size": 28, "model.backbone": "small_cnn"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page, program):
    lines = (
        shlex.split(line, comments=True)
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    )
    return [words[1:] for words in lines if words[:1] == [program]]


@pytest.mark.slow
def test_the_readmes_commands(cli):
    write_folder(Path("my_photos"), 20, classes="a", enlarge=True)
    write_folder(Path("my_labelled_photos"), 12, classes="ab")
    for words in commands(ROOT / "README.md", "ssl-framework"):
        line = re.sub(r"hf/\S+", TEACHER, shlex.join(words))
        line = re.sub(r"--minutes \d+", " ".join(f"--{name} {value}" for name, value in OFFLINE.items()), line)
        cli(f"{line} {BRIEFLY * (words[0] == 'fit')}")
    assert sf.Run("runs/mine/version_0").verdict.images == 24
    results = ("scores/evaluation.json", "audit/report.html", "features.npz", "encoder/model.safetensors")
    assert [result for result in (*results, "ranking/comparison.html") if not Path(result).is_file()] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples(page, monkeypatch):
    def briefly(*args, overrides=(), minutes=None, pretrain=sf.pretrain, **kwargs):
        small = {} if "method" in kwargs else {"model.image_size": 32} | (OFFLINE if minutes else {})
        limits = {"data.batch_size": 8, "data.num_workers": 0, "trainer.max_steps": 1}
        return pretrain(*args, overrides=dict(overrides) | small | limits, **kwargs)

    write_folder(Path("my_photos"), 20, classes="a", enlarge=True)
    write_folder(Path("my_labelled_photos"), 12, classes="ab")
    monkeypatch.setattr(sf, "pretrain", briefly)
    names = {}
    for example in blocks(ROOT / page, "python"):
        exec(example.replace("Trainer(", "Trainer(limit_train_batches=3, limit_val_batches=1, "), names)
    assert names["run"].encoder.dim == names["features"].shape[1]
    assert Path("encoder/model.safetensors").is_file()


def test_the_method_in_the_manual_trains():
    names = {}
    for example in blocks(ROOT / "docs/writing-a-method.md", "python"):
        exec(example, names)
    method = names["MyBYOL"](backbone="my_net", image_size=16, lr=0.03)
    (before,) = trainer().validate(method, data(), verbose=False)
    after = fit(method, max_epochs=2).callback_metrics
    assert after["val/loss"] < 0.75 * before["val/loss"]
    assert after["val/loss"].item() == pytest.approx(after["val/a_to_b"].item() + after["val/b_to_a"].item())
    assert [view.solarize for view in method.views] == [0, 0.2]
    masked = names["MyMasked"](image_size=16, backbone_args={"patch_size": 4, "depth": 1}, lr=0.03)
    (before,) = trainer().validate(masked, data(), verbose=False)
    assert fit(masked, max_epochs=2).callback_metrics["val/loss"] < 0.75 * before["val/loss"]


def test_every_make_target_and_recipe_that_a_page_names_exists():
    targets = {words[0] for page in PAGES for words in commands(page, "make")}
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)
    pairs = (pair for page in PAGES for words in commands(page, "ssl-framework") for pair in pairwise(words))
    named = {name for flag, name in pairs if flag in ("-c", "--recipe") and not name.endswith(".yaml")}
    assert {"quickstart", "test"} <= targets
    assert {"quickstart", "r2d2/atari"} <= named <= (recipes() | overlays() | presets()).keys()


def test_the_quickstart_installs_no_extras():
    plan = subprocess.check_output(["make", "--dry-run", "--always-make", "quickstart"], cwd=ROOT, text=True)
    assert re.findall(r"pip install (.*)", plan) == ["--editable ."]
