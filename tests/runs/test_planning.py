"""What a recipe with `plan: true` chooses, and the student's rivals in the verdict."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import ssl_framework as sf
from ssl_framework.backbones import build_backbone
from ssl_framework.evaluation import rivals
from ssl_framework.evaluation.intervals import Difference
from ssl_framework.runs.planning import Machine, plan
from tests.cli.test_time import config, images
from tests.helpers import TEACHER

CPU, GPU = Machine(1e6, 112, 70, 32), Machine(1e12, 224, 112, 256)
UNSET = dict.fromkeys(("init_from_args", "backbone_args", "channels", "optimizer", "teacher_size", "teacher_args"))
UNSET |= dict.fromkeys(("lr", "layer_decay"))


@pytest.fixture
def vit():
    torch.manual_seed(0)
    return str(sf.export(build_backbone("timm/test_vit", 224, patch_size=14, embed_dim=16, depth=1), "vit").folder)


def test_the_device_the_data_and_the_budget_decide(vit):
    def chosen(machine, count=4000, minutes=None, start=vit):
        model = UNSET | {"teacher": vit, "init_from": start, "backbone": "small_cnn"}
        found = plan(model, sf.ImageDataModule(images(count)), machine, minutes)
        return [found[name] for name in ("model.image_size", "model.teacher_size", "data.batch_size", "model.lr")]

    assert chosen(CPU) == [70, 168, 16, 4e-5]
    assert chosen(CPU, start=None) == [112, 168, 32, 3e-3]
    assert chosen(GPU) == [112, 224, 128, 1e-4]
    assert chosen(GPU, count=300)[2] == 16
    assert chosen(CPU, count=20)[2] == 10
    assert 168 < chosen(CPU, count=300, minutes=145)[1] < 224


@pytest.mark.parametrize(
    ("depth", "count", "given", "expected"),
    [
        (12, 2500, {}, [3e-4, 0.7, 0.5]),
        (24, 2500, {}, [3e-4, 0.84, 0.5]),
        (12, 900, {}, [3e-5, None, None]),
        (12, 2500, {"layer_decay": 1.0}, [3e-5, None, None]),
        (12, 2500, {"lr": 1e-4}, [None] * 3),
        (12, 2500, {"optimizer": "sgd"}, [None] * 3),
    ],
)
def test_a_transformers_last_blocks_learn_faster_only_from_many_images(depth, count, given, expected):
    sf.export_encoder(build_backbone("timm/test_vit", 28, patch_size=14, embed_dim=16, depth=depth), "deep")
    model = UNSET | {"teacher": "deep", "teacher_size": 28, "init_from": "deep"} | given
    found = plan(model, sf.ImageDataModule(images(count)), CPU, None)
    assert [found.get(f"model.{name}") for name in ("lr", "layer_decay", "mix_share")] == expected


@pytest.mark.parametrize(
    ("has_it", "is_allowed", "changes", "is_faster"),
    [
        (True, True, {}, True),
        (True, False, {"precision": "bf16-mixed"}, True),
        (True, False, {}, False),
        (False, True, {}, False),
        (True, True, {"precision": "32-true"}, False),
        (True, True, {"num_nodes": 2}, False),
        (True, True, {"plugins": ["a precision of the user's own"]}, False),
    ],
)
def test_the_plan_counts_on_bfloat16_only_where_it_will_run(has_it, is_allowed, changes, is_faster, monkeypatch):
    monkeypatch.setattr("ssl_framework.runs.hardware.cpu_has_bfloat16", lambda: has_it)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    usual = {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "precision": None, "plugins": None}
    trainer = SimpleNamespace(**usual | changes)
    assert Machine.of(trainer, is_allowed).operations_per_second == (3e11 if is_faster else 1.2e11)


@pytest.mark.slow
def test_the_plan_fills_only_what_is_unset_and_is_printed_saved_and_kept(cli, small_folder, vit, monkeypatch):
    command = f"fit -c distill/folder --data.source {small_folder} --model.teacher vit --model.init_from vit"
    command += " --model.teacher_size 140 --name a --trainer.max_steps"
    printed = cli(f"{command} 1")
    assert "these images: model.image_size 70, data.batch_size 16, model.lr 3e-05.\n" in printed
    saved = config("runs/a/version_0")["model"]["init_args"]
    assert (saved["image_size"], saved["teacher_size"], saved["lr"]) == (70, 140, 3e-5)
    monkeypatch.setattr(Machine, "of", lambda *_: GPU)
    assert "had already reached its end" in cli(f"{command} 1 --ckpt_path last")


@pytest.mark.slow
def test_the_verdict_scores_the_teacher_at_twice_the_students_time(small_folder, vit, monkeypatch):
    def by_area(encoder):
        assert not torch.is_autocast_enabled("cpu")  # users won't get the speed of the run's precision
        return {"image_size": encoder.size, "images_per_second": 1e6 / encoder.image_size**2}

    monkeypatch.setattr(rivals, "size_and_speed", by_area)
    overrides = {"model.teacher": vit, "model.init_from": vit, "trainer.max_steps": 1}
    overrides |= {"trainer.precision": "bf16-mixed"}
    verdict = sf.pretrain("distill/folder", small_folder, overrides=overrides).verdict
    assert {name: each["image_size"] for name, each in verdict.rivals.items()} == {
        "student": 70,
        "teacher": 224,
        "shrunk teacher": 98,
    }
    assert (verdict.rivals["student"]["score"], verdict.rivals["teacher"]["score"]) == (verdict.end, verdict.teacher)
    shrunk = verdict.rivals["shrunk teacher"]
    assert shrunk["interval"][0] < verdict.end - shrunk["score"] < shrunk["interval"][1]
    assert "at 98 px, and encodes 104 images a second" in str(verdict)


@pytest.mark.parametrize(
    ("shrunk", "teachers_speed", "gap", "advice"),
    [
        (0.7, 10, (-0.02, -0.05, 0.01), ". Use the student."),
        (0.85, 10, (-0.02, -0.05, 0.01), ". Use the shrunk teacher, unless you need the student's speed."),
        (0.7, 10, (-0.1, -0.15, -0.05), "If the teacher is fast enough, use it. If not, use the student."),
        (0.7, 200, (-0.02, -0.05, 0.01), "Use the teacher, which is no slower."),
    ],
)
def test_the_advice(shrunk, teachers_speed, gap, advice):
    facts = {"student": (0.8, 100), "teacher": (0.8 - gap[0], teachers_speed), "shrunk teacher": (shrunk, 50)}
    found = {name: {"score": a, "images_per_second": b, "image_size": 28} for name, (a, b) in facts.items()}
    assert rivals.in_words(found, Difference(*gap))[-1].endswith(advice)


@pytest.mark.parametrize(("interval", "is_doubted"), [([-0.15, 0.05], True), ([-0.08, -0.02], False)])
def test_advice_that_may_be_noise_says_so(interval, is_doubted):
    facts = {"student": (0.8, 100), "teacher": (0.8, 10), "shrunk teacher": (0.85, 50)}
    found = {name: {"score": a, "images_per_second": b, "image_size": 28} for name, (a, b) in facts.items()}
    found["shrunk teacher"]["interval"] = interval
    advice = rivals.in_words(found, Difference(0, -0.05, 0.05))[-1]
    assert advice.endswith("These labels can't tell the student from the shrunk teacher.") == is_doubted


@pytest.mark.slow
def test_an_adaptation_has_its_own_name(small_folder):
    run = sf.pretrain(
        "adapt/folder",
        small_folder,
        overrides={"model.init_from": TEACHER, "trainer.max_steps": 1, "model.adaptation.train_blocks": None},
    )
    assert run.folder == Path("runs/adapt/version_0")
