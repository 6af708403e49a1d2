"""The commands on features do their large products on the chosen device, and find there what they find on a CPU."""

import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image

import ssl_framework as sf
from ssl_framework.data import Decoding, Split, sketches
from ssl_framework.data.stores import Files
from ssl_framework.evaluation.diagnosis import checks
from tests.helpers import TEACHER, fashion
from tests.pretend_gpu import pretend_gpu
from tests.scenes import write_parts, write_prices, write_scenes


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    """Of 160 images, some of which are unlabelled, greyed, cropped or shot twice."""
    root, source = tmp_path_factory.mktemp("images"), fashion().train
    rows = (source.labels < 3).nonzero()[:160, 0]
    labels, greys = source.labels[rows].numpy(), source.images[rows, 0].numpy()
    tinted = (greys[..., None] * [1, 0.8, 0.5]).astype(np.uint8)
    images = [Image.fromarray(each).resize((80, 80), Image.Resampling.BICUBIC) for each in tinted]
    values = greys[:, ::3, ::3].reshape(160, -1) / np.float32(255)
    detail = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 20, 3), dtype=np.uint8))
    images[1] = Image.blend(images[1], detail.resize((80, 80)), 0.3)  # or a crop couldn't be placed
    images[-2:], labels[-2:] = [images[0].convert("L"), images[1].crop((4, 8, 76, 76))], labels[:2]
    values[-2:], values[20:26], labels[20:26] = values[:2], values[10:16] + 0.01, labels[10:16]
    labels[100:110] = -1
    paths = [str(root / f"{row}.png") for row in range(160)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    arrays = {"features": values, "labels": labels, "paths": paths, "classes": list("abc")}
    np.savez(root / "features.npz", **arrays, splits=["train"] * 120 + ["test"] * 40)
    return root / "features.npz"


def diagnosed(features, device):
    found = sf.diagnose(features=features, device=device)
    assert len(found.copies) == 2
    scores = [score for *_, score in sorted(found.suspects)]
    return [found.checks, found.copies, found.outliers, sorted(found.label_next), scores]


def evaluated(features, device):
    found = sf.evaluate(features=features, device=device)
    return [found.checks, found.headline, found.penalty, found.knn_top1, found.mean_classifier_top1, found.rankme]


def audited(features, device):
    (found,) = sf.audit(features=features, device=device, trials=2).by_name.values()
    return found.as_dict()


def assert_close(ours, theirs):
    if isinstance(ours, dict):
        assert_close(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair)
    else:
        assert ours == (pytest.approx(theirs, abs=0.01, nan_ok=True) if isinstance(ours, float) else theirs)


@pytest.fixture
def three_threads(monkeypatch):
    """In name only."""
    counts = [3]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    yield
    assert counts[-1] == 3


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize(
    "gpu", [pretend_gpu, pytest.param(nullcontext, marks=pytest.mark.gpu)], ids=["pretend", "real"]
)
@pytest.mark.parametrize(
    ("command", "is_large"), [(diagnosed, False), (diagnosed, True), (evaluated, False), (audited, True)]
)
def test_a_gpu_does_the_products_and_agrees_with_a_cpu(features, command, is_large, gpu, monkeypatch):
    if is_large:
        for name, value in {"SAMPLED_TRAIN": 60, "MAX_SKETCHED": 60, "_SEARCH_DIM": 32}.items():
            monkeypatch.setattr(checks, name, value)
    expected = command(features, "cpu")
    with gpu() as counted:
        assert_close(command(features, "cuda"), expected)
    if counted:
        shrinking = 160 * 3 * 80 * (80 * 48 + 16**2 + 32**2)  # which is done as the images are read
        assert counted.multiplications["cpu"] - shrinking < 0.02 * counted.multiplications["cuda"]
        assert counted.threads == {1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "gpu", [pretend_gpu, pytest.param(nullcontext, marks=pytest.mark.gpu)], ids=["pretend", "real"]
)
@pytest.mark.parametrize("task", ["classify", "regress", "segment", "anomaly"])
def test_a_model_that_is_learnt_on_a_gpu_scores_as_on_a_cpu(task, gpu, small_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ssl_framework.evaluation.heads.detector.BANK", 200)
    write = {"regress": lambda root: write_prices(root / "all")[0], "segment": write_scenes, "anomaly": write_parts}
    source = write[task](tmp_path) if task in write else small_folder
    expected = sf.learn(source, encoder=TEACHER, device="cpu")
    with gpu() as counted:
        model = sf.learn(source, encoder=TEACHER, device="cuda")
        assert sf.predict(model, small_folder, device="cuda").paths == sf.predict(expected, small_folder).paths
    assert (model.score, model.plain) == pytest.approx((expected.score, expected.plain), abs=0.06)
    assert counted is None or counted.operations > 100


@pytest.mark.parametrize(
    "fault",
    [lambda x: x + torch.ones(2), lambda x: torch.ones(2)[x.long()], lambda x: x.numpy(), lambda x: torch.eye(2) @ x],
)
def test_the_pretend_gpu_catches(fault):
    with pretend_gpu(), pytest.raises((RuntimeError, TypeError), match=r"both devices|numpy"):
        fault(torch.ones(2).to("cuda"))


@pytest.mark.usefixtures("three_threads")
def test_on_a_cpu_single_images_are_worked_on_with_one_thread(features, monkeypatch):
    def watched(name):
        module, _, function = name.rpartition(".")
        original = getattr(sys.modules[module], function)
        monkeypatch.setattr(
            name,
            lambda *args, **kwargs: (threads.add((function, torch.get_num_threads())), original(*args, **kwargs))[1],
        )

    threads = set()
    for name in (
        "data.sketches._shrunk",
        *(f"evaluation.diagnosis.copies.{f}" for f in ("shows_no_more", "aligned", "nearest")),
    ):
        watched(f"ssl_framework.{name}")
    diagnosed(features, "cpu")
    assert threads == {("_shrunk", 1), ("shows_no_more", 1), ("aligned", 1), ("nearest", 3)}


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("setting", ["_FOR_A_PROCESS", "DECODED_SIDE"], ids=["processes", "threads"])
def test_sketches_are_the_same_side_by_side(features, setting, monkeypatch):
    paths = [*np.load(features)["paths"].tolist(), "missing.png"]
    split = Split(Files.of(paths, Decoding()), torch.zeros(len(paths), dtype=torch.long))
    alone = sketches.Sketches.of([split])
    monkeypatch.setattr(sketches, setting, 60)
    shared = sketches.Sketches.of([split])
    assert alone.sides.tolist() == [80] * 159 + [68, 0]
    for name in sketches._COLUMNS:
        torch.testing.assert_close(
            getattr(shared, name), getattr(alone, name), atol=int(name == "finer"), rtol=1e-3 * (name == "pixels")
        )
