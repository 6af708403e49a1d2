import json
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ssl_framework as sf
from ssl_framework import export_encoder, load_encoder
from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.data import Loader, Split, corruptions, open_source
from ssl_framework.data.corruptions import ALL, SEVERITIES
from ssl_framework.evaluation import Logistic
from ssl_framework.evaluation.robustness import Subject
from ssl_framework.evaluation.saved_classifier import Fitted, save_classifier
from tests.helpers import assert_identical, fashion, fit, photos, tiny

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def encoder(isolated):
    fit(tiny("simclr", image_size=28), LastCheckpoint(), limit_val_batches=0, max_steps=1)
    return load_encoder("last.ckpt")


@pytest.fixture
def robustness(cli):
    def run(flags):
        printed = cli(f"robustness {flags} --out out")
        return json.loads(Path("out/robustness.json").read_text()) | {"printed": printed}

    return run


def test_cifar_10_c_arrays(robustness, cli, small_folder):
    """Severity 1 is the clean test set, and the others are blank, of which one class in six is right."""
    test = open_source(small_folder).val
    Path("c").mkdir()
    np.save("c/labels.npy", test.labels.repeat(5).numpy().astype("u1"))
    for name in ALL:
        np.save(f"c/{name}.npy", torch.cat([test.images, *[0 * test.images] * 4]).permute(0, 2, 3, 1).numpy())
    cli(f"evaluate --encoder last.ckpt --data {small_folder} --out fitted")
    clean = 1 - json.loads(Path("fitted/evaluation.json").read_text())["linear_top1"]
    result = robustness(f"--classifier fitted --data {small_folder} --corrupted c")
    assert result["corruptions"]["fog"]["errors"] == pytest.approx([clean, *[5 / 6] * 4])
    assert (result["clean_error"], result["mean_error"]) == pytest.approx((clean, (clean + 20 / 6) / 5))
    assert (result["mce"], result["partial"], result["generated"]) == (None, None, False)
    assert Path("out/robustness.html").read_text().count("<img") == 1

    result = robustness(f"--encoder last.ckpt --data {small_folder} --corrupted c --baseline last.ckpt")
    assert (result["mce"], result["mrce"], result["normalised_by"]) == (1, 1, "last.ckpt")


def test_a_fitted_classifier_is_tested_on_a_whole_folder_but_never_on_what_it_learnt(robustness, cli, small_folder):
    cli(f"evaluate --encoder last.ckpt --data {small_folder}/train --out fitted")
    flags = f"--classifier fitted --renditions {small_folder}/test --data {small_folder}"
    sizes = [robustness(f"{flags}{part}")["clean_images"] for part in ("/train", "/test", "", " --split train")]
    assert sizes == [6, 18, 18, 48]


def test_a_classifier_is_its_own_baseline_on_any_sample(robustness, cli, refusal, small_folder):
    cli(f"evaluate --encoder last.ckpt --data {small_folder} --out fitted")
    for severity in SEVERITIES:
        shutil.copytree(small_folder / "test", f"c/fog/{severity}")
    flags = f"--classifier fitted --data {small_folder} --corrupted c --max_samples 12 --baseline"
    assert robustness(f"{flags} fitted")["corruptions"]["fog"]["ce"] == 1
    assert "no classifier" in refusal(f"robustness {flags} last.ckpt")


def test_sets_that_are_empty_or_lack_classes_make_a_download_partial(robustness, small_folder):
    for name in ALL:
        for severity in SEVERITIES:
            shutil.copytree(small_folder / "test/a", f"c/{name}/{severity}/a")
    shutil.rmtree("c/gaussian_noise/1/a")
    result = robustness(f"--encoder last.ckpt --data {small_folder} --corrupted c")
    assert (result["mean_error"], result["partial"]["missing"], len(result["cut"])) == (None, ["gaussian_noise/1"], 74)


def test_numbered_labels_must_cover_the_classes(refusal, small_folder):
    Path("c").mkdir()
    np.save("c/labels.npy", np.arange(5))
    np.save("c/fog.npy", np.zeros((5, 28, 28, 3), "u1"))
    assert "from 0 to 4, but the classifier has 6" in refusal(
        f"robustness --encoder last.ckpt --data {small_folder} --corrupted c"
    )


def test_evaluate_names_the_part_that_it_tests_on(cli, refusal, small_folder):
    shutil.copytree(small_folder, "set")
    shutil.copytree(small_folder / "train", "set/val")
    flags = "evaluate --encoder last.ckpt --out out --data set"
    assert "and 48 val images" in cli(flags)
    assert "and 18 test images" in cli(f"{flags} --split test")
    assert "can't be tested on it" in refusal(f"{flags} --split train")
    assert "has no labels" in refusal(f"{flags}/train/a")


def test_selection_follows_the_validation_corruptions_alone(robustness, small_folder, monkeypatch):
    def always(features, classes, penalty, *_):
        """The head with a hundred times the penalty answers b, and the others a."""
        penalty = penalty or 1.0
        return Logistic(torch.zeros(classes, 16), torch.eye(classes)[int(penalty == 100)], penalty)

    monkeypatch.setattr("ssl_framework.evaluation.tasks.image_task.fit_logistic", always)
    for name, answer in (("spatter", "b"), ("fog", "a"), ("snow", "a")):
        shutil.copytree(small_folder / "test" / answer, f"c/extra/{name}/1/{answer}")
    result = robustness(f"--encoder last.ckpt --data {small_folder} --corrupted c --select")
    assert (result["penalty"], result["corruptions"]["fog"]["errors"][0]) == (100, 1)


def test_no_image_scores_a_head_that_it_chose():
    images = Split(fashion().val.images[:20], torch.arange(20) % 2)  # each half is right only with its own head
    heads = [Logistic(torch.zeros(2, 16), torch.eye(2)[answer], 1.0) for answer in (0, 1)]
    cells = {("spatter", 1): lambda: images}
    errors = Subject("", sf.load_encoder("last.ckpt"), heads, "ab", images, cells, None).corruption_errors()[0]
    assert errors.clean == 1


@pytest.fixture
def imagenet(encoder):
    """A classifier of ImageNet's classes that prefers the tench, then the shark, then the goldfish."""
    names = sorted((files("timm.data") / "_info/imagenet_synsets.txt").read_text().split())
    bias = torch.zeros(1000).index_copy(0, torch.arange(3), torch.tensor([3.0, 1, 2]))
    save_classifier(Path("fitted"), Fitted(encoder, [Logistic(torch.zeros(1000, 16), bias, 1.0)], names, ""))

    def write(folder, *labels):
        for number, label in enumerate(labels):
            Path(folder, names[label]).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (28, 28)).save(f"{folder}/{names[label]}/{number}.JPEG")

    write("clean/train", 0, 0, 1, 1)
    write("clean/val", 0, 0, 0, 1)
    return write


def test_a_partial_imagenet_c_is_normalised_by_alexnet_and_called_partial(robustness, imagenet):
    for severity in SEVERITIES:
        imagenet(f"c/weather/fog/{severity}", 0, 1)
    imagenet("c/weather/snow/2", 0)
    result = robustness("--classifier fitted --data clean --corrupted c")
    assert (result["mce"], result["cut"], result["partial"]["over"]) == (None, ["snow/2"], ["fog"])
    assert (result["partial"]["mce"], result["partial"]["mrce"]) == pytest.approx((0.5 / 0.819, 0.25 / (0.819 - 0.435)))
    assert "The data is partial" in result["printed"]


def test_imagenet_r_restricts_the_logits_to_its_200_classes(robustness, imagenet):
    imagenet("r", 1, 2, 2, 2)  # it has the goldfish and the shark, and no tench
    assert robustness("--classifier fitted --data clean --renditions r")["renditions"] == {
        "error": 0.25,
        "classes": 200,
        "partial": True,
    }


def test_corrupted_images_keep_their_margin(robustness, encoder, monkeypatch):
    seen, pixels = [], photos(1, 160, 160)
    for folder in ("set/train/a", "set/train/b", "set/test/a", "c/fog/1/a"):
        Path(folder).mkdir(parents=True)
        for name in "12":
            Image.fromarray(pixels[0].permute(1, 2, 0).numpy()).save(f"{folder}/{name}.png")
    export_encoder(load_encoder("last.ckpt", 112), "large", program=False)
    monkeypatch.setattr(type(encoder), "normalize", lambda self, images: seen.append(images) or images)
    robustness("--encoder large --data set --corrupted c")
    whole = torch.nn.functional.interpolate(pixels / 255, 112, mode="bicubic", antialias=True)[0]
    corrupted_offset, clean_offset = ((images[0] - whole).abs().mean() for images in seen[-2:])
    assert corrupted_offset < 0.003 < clean_offset


@pytest.mark.needs("imagecorruptions")
def test_generated_corruptions_repeat_under_a_seed_and_are_labelled(robustness, small_folder):
    clean = Split(photos(2), torch.arange(2))
    first, again, other = (
        {
            cell: next(iter(Loader(open_cell(), 2, 32))).images
            for cell, open_cell in corruptions.generated(clean, 32, seed).items()
        }
        for seed in (0, 0, 1)
    )
    assert_identical(first, again)
    assert not torch.equal(first["impulse_noise", 3], other["impulse_noise", 3])
    assert [cell for cell, images in first.items() if torch.equal(images, clean.images)] == []

    result = robustness(f"--encoder last.ckpt --data {small_folder} --generate --max_samples 12")
    assert (result["generated"], result["partial"], list(result["corruptions"])) == (True, None, list(ALL))
    assert "were generated" in Path("out/robustness.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--classifier fitted", "either --encoder or --classifier"),
        ("--corrupted c --generate", "and not both"),
        ("", "pip install imagecorruptions-imaug"),
        ("--corrupted nowhere", "no folder nowhere"),
        ("--corrupted c/fog", "has no corruptions"),
        ("--corrupted c", "has the class 'z', which the classifier lacks"),
        ("--renditions c/fog/1", "has the class 'z'"),
        ("--renditions c --select", "need corruptions"),
        ("--generate", "pip install imagecorruptions-imaug"),
    ],
)
def test_bad_input(refusal, small_folder, monkeypatch, flags, message):
    for name in "az":
        shutil.copytree(small_folder / "test/a", f"c/fog/1/{name}")
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    assert message in refusal(f"robustness --encoder last.ckpt --data {small_folder} {flags}")
