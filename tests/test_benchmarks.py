"""A rehearsal of `make bench-gpu` on the CPU, at a tiny size, so that no typo wastes a GPU's time."""

import re
from pathlib import Path
from subprocess import CompletedProcess
from types import SimpleNamespace

import pytest
from PIL import Image

from benchmarks import gpu
from benchmarks.speed import __main__ as speed
from benchmarks.speed.settings import NETWORKS
from ssl_framework.backbones import build_backbone
from tests.helpers import TINY, photos

pytestmark = pytest.mark.slow


@pytest.fixture
def rehearse(monkeypatch, capsys, photo_folder):
    def in_this_process(command, **_):
        speed.carry_out(command[-1])
        return CompletedProcess(command, 0)

    def run(*parts):
        gpu.main(["--device", "cpu", "--data", "small", "--photos", str(photo_folder), "--parts", *parts])
        return capsys.readouterr()

    for number, image in enumerate(photos(40)):
        Path(f"small/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(f"small/{number % 2}/{number}.png")
    monkeypatch.setattr(speed, "subprocess", SimpleNamespace(run=in_this_process))
    for name in ("speed.clock.WARM_UP", "speed.clock.ROUNDS", "speed.clock.TRIAL_ROUNDS", "gpu.ROUNDS", "gpu.STEPS"):
        monkeypatch.setattr(f"benchmarks.{name}", 1)
    return run


def test_each_network_is_timed_beside_lightlys(rehearse, monkeypatch):
    for work in NETWORKS.values():
        small = {"backbone": "small_cnn", "image_size": min(work["cuda"]["image_size"], 48), "batch": 2, "steps": 1}
        build_backbone(work["cuda"]["backbone"], work["cuda"]["image_size"])
        monkeypatch.setitem(work, "cpu", small)
    table = speed.network_table("vit", "cuda")[1]
    extra = [each._replace(arguments=each.arguments | small) for each in table]
    monkeypatch.setattr(
        speed,
        "network_table",
        lambda name, device, made=speed.network_table: ("Photos", extra) if name == "vit" else made(name, device),
    )
    rows = re.findall(r"^\| (lightly|Ours).*? \| [1-9]", rehearse(*NETWORKS).out, re.MULTILINE)
    assert (rows.count("lightly"), rows.count("Ours")) == (3, 6)


def test_a_recipe_is_timed_with_its_views_share(rehearse, monkeypatch):
    assert {"simclr/cifar10", "mae/cifar10", "relic/cifar10"} <= set(gpu.RECIPES)
    monkeypatch.setattr(gpu, "RECIPES", ["simclr/cifar10"])
    monkeypatch.setattr(gpu, "built", lambda recipe, built=gpu.built: (built(recipe)[0], 2))
    assert re.search(r"^\| `simclr/cifar10` \| 2 \| \d.* \| \d+% \|", rehearse("recipes").out, re.MULTILINE)


def test_the_training_run_is_set_beside_a_published_figure_and_resumes(rehearse, monkeypatch):
    small = {"model.backbone": "small_cnn", "model.backbone_args": TINY["backbone_args"], "data.batch_size": 8}
    monkeypatch.setattr(gpu, "TRAINING", {"trainer.max_epochs": 1, "trainer.precision": "32-true"} | small)
    first, again = rehearse("training"), rehearse("training")
    assert re.search(r"after 1 epochs: kNN [\d.]+%.* lightly reports", first.out)
    assert (again.out.splitlines()[-1], "already reached its end" in again.err) == (first.out.splitlines()[-1], True)
