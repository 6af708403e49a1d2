"""The functions give what the commands give, from any form of input, and write nothing unless asked."""

import copy
import csv
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder

import ssl_framework as sf
from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.evaluation import rrm_audit
from ssl_framework.evaluation.arrays import ARRAYS
from ssl_framework.evaluation.rrm import figures
from tests.helpers import assert_identical, fashion, fit, pixel_features, state, tiny, write_folder

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    saver = LastCheckpoint()
    fit(tiny("simclr", image_size=28), saver, default_root_dir=tmp_path_factory.mktemp("run"), max_steps=2)
    return sf.Run(saver.path.parent)


def arrays(count=60):
    return fashion().train.images[:count, 0].numpy(), fashion().train.labels[:count].numpy() % 3


def contents(path):
    files = sorted(Path(path).rglob("*.*")) if Path(path).is_dir() else [Path(path)]
    assert files
    if files[0].suffix == ".npz":
        return {name: array.tolist() for name, array in np.load(path).items()}
    # A page's figures have random ids, and a safetensors header has no fixed order.
    return [
        (file.stat().st_size, file.suffix in (".json", ".csv", ".md") and file.read_text())
        for file in files
        if file.suffix != ".html"
    ]


@pytest.mark.parametrize("folder", ["small_folder", "photo_folder"])
@pytest.mark.parametrize(
    ("function", "command", "options", "suffix"),
    [
        (sf.evaluate, "evaluate --seed 3 --max_samples 40", {"seed": 3, "max_samples": 40}, ""),
        (sf.audit, "rrm --trials 3 --sweep_eta 0.1 0.2", {"trials": 3, "sweep_eta": [0.1, 0.2]}, ""),
        (sf.embed, "embed --image_size 16", {"image_size": 16}, ".npz"),
        (sf.embed, "embed --split train", {"split": "train"}, ".csv"),
    ],
)
def test_a_function_equals_its_command(cli, request, run, folder, function, command, options, suffix):
    source = request.getfixturevalue(folder)
    result = function(run, source, **options)
    assert list(Path().iterdir()) == []
    result.save(f"saved{suffix}")
    function(run, source, out=f"direct{suffix}", **options)
    printed = cli(f"{command} --encoder {run.folder} --data {source} --out command{suffix}")
    assert contents(f"saved{suffix}") == contents(f"direct{suffix}") == contents(f"command{suffix}")
    assert str(result) in printed


def test_results_have_the_keys_of_their_files_as_attributes(run, small_folder):
    scores = sf.evaluate(run, small_folder, out="out")
    errors = sf.robustness(classifier=scores, data=small_folder, renditions=small_folder / "test", out="out")
    for result, file in ((scores, "evaluation.json"), (errors, "robustness.json")):
        saved = json.loads(Path("out", file).read_text())
        assert {name: getattr(result, name) for name in saved} == saved
    assert errors.clean_error == errors.renditions["error"] == pytest.approx(1 - scores.linear_top1)


def test_predict_takes_the_result_of_evaluate_or_its_folder(cli, run, small_folder):
    scores = sf.evaluate(run, small_folder, out="scores")
    cli(f"predict --classifier scores --data {small_folder} --split test --out command.csv")
    labels = sf.predict(scores, small_folder, split="test", out="function.csv")
    assert Path("function.csv").read_text() == Path("command.csv").read_text()
    assert labels.classes == [row["class"] for row in csv.DictReader(Path("command.csv").read_text().splitlines())]
    right = [Path(path).parent.name == name for path, name in zip(labels.paths, labels.classes, strict=True)]
    assert np.mean(right) == scores.linear_top1


def test_an_export_equals_the_commands_and_serves_as_an_encoder(cli, run):
    cli(f"export --encoder {run.folder} --out command")
    exported = sf.export(run, "function")
    exported.save("again")
    assert [[f.name for f in sorted(Path(name).iterdir())] for name in ("command", "again")] == [
        sorted(f.name for f in exported.files)
    ] * 2
    assert_identical(sf.load_encoder(exported).state_dict(), sf.load_encoder("command").state_dict())
    assert (sf.embed(exported, arrays()).features == sf.embed(run, arrays()).features).all()


@pytest.mark.parametrize("size", [None, 16])
def test_an_encoder_may_be_in_memory_and_is_left_as_it_was(run, size):
    method = sf.SimCLR.load_from_checkpoint(run.checkpoint).train()
    before, expected = state(method), sf.embed(run.checkpoint, arrays(), image_size=size).features
    for encoder in (run, run.encoder, method, method.backbone):
        assert (sf.embed(encoder, arrays(), image_size=size).features == expected).all()
    sf.evaluate(method, arrays(), value_range=(0, 100))
    assert_identical(method.state_dict(), before)
    assert (method.backbone.training, method.backbone.value_range, method.backbone.image_size) == (True, None, 28)


def test_images_may_be_in_memory(run):
    images, labels = arrays()
    np.savez("set.npz", images=images, labels=labels)
    expected = sf.embed(run, "set.npz")
    tensor = torch.from_numpy(images)[:, None]
    dataset = torch.utils.data.TensorDataset(tensor, torch.from_numpy(labels))
    for source in (
        (images, labels),
        (images, labels.tolist()),
        {"x": images, "y": labels},
        (tensor / 255, labels),
        dataset,
    ):
        found = sf.embed(run, source)
        np.testing.assert_allclose(found.features, expected.features, atol=1e-5)
        assert (found.labels.tolist(), found.classes) == (labels.tolist(), ["0", "1", "2"])
    assert set(sf.embed(run, images).labels) == {-1}
    assert sf.evaluate(run, (images, labels)).confusion == sf.evaluate(run, "set.npz").confusion
    parts = {
        "train_images": images[:50],
        "train_labels": labels[:50],
        "test_images": images[50:],
        "test_labels": labels[50:],
    }
    assert sf.embed(run, parts).splits == ["train"] * 50 + ["test"] * 10


def test_a_torchvision_dataset_equals_its_folder(run, small_folder):
    dataset, folder = sf.embed(run, ImageFolder(small_folder / "train")), sf.embed(run, small_folder / "train")
    assert (dataset.classes, dataset.labels.tolist()) == (folder.classes, folder.labels.tolist())
    np.testing.assert_allclose(dataset.features, folder.features, atol=1e-5)


def test_a_classifier_is_never_tested_on_the_arrays_that_it_learnt_from(run, small_folder):
    source = fashion().train.images[:60], np.array(list("abc") * 20)
    write_folder(Path("renditions"), 2, "abc")
    scores = sf.evaluate(run, source)
    assert (
        sf.robustness(classifier=scores, data=source, renditions="renditions").clean_images == scores.test_samples == 6
    )


def test_audit_takes_features_in_memory_and_several_encoders(run, small_folder):
    features = dict(zip(ARRAYS, pixel_features(), strict=True))
    result = sf.audit(features=features, trials=3)
    assert result.gaps == rrm_audit(*pixel_features(), trials=3).gaps
    assert (result.train_samples, pickle.loads(pickle.dumps(result)).gaps, copy.copy(result).dim) == (
        600,
        result.gaps,
        100,
    )
    both = sf.audit([run, run.encoder, run.encoder], small_folder, trials=2).by_name
    assert list(both) == [os.fspath(run), "small_cnn", "small_cnn (2)"]
    assert len({audit.gaps.train_eta for audit in both.values()}) == 1


def test_the_figures_of_an_audit_take_the_result_of_audit():
    result = sf.audit(features=dict(zip(ARRAYS, pixel_features(), strict=True)), trials=2)
    (first,) = result.by_name.values()
    assert (result.as_dict().keys(), result.verdict) == (first.as_dict().keys(), first.verdict)
    assert result.conditioned is first.conditioned is not None
    assert figures.gaps_by_encoder({"pixels": result}).axes[0].texts[0].get_text() == "pixels"


def test_every_result_shows_in_a_notebook_with_names_as_text(run):
    write_folder(Path("<i>set"), 12, ["<script>", "$x_{$"])
    scores = sf.evaluate(run, "<i>set")
    shown = {
        scores: 2 + round(2 * (1 - scores.linear_top1)),  # and each of the two held-out images that it gets wrong
        sf.audit(run, "<i>set", eta=0.2, trials=2): 1,
        sf.embed(run, "<i>set"): 1,
        sf.predict(scores, "<i>set"): 0,
        sf.robustness(run, "<i>set", renditions="<i>set"): 0,
        sf.export(run, "<i>out"): 0,
    }
    for result, pictures in shown.items():
        page = result._repr_html_()
        assert ("<table>" in page, page.count("<img"), "<script" in page, "<i>" in page) == (
            True,
            pictures,
            False,
            False,
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: sf.embed(torch.nn.Flatten(), arrays()), "not a Flatten. For a network of your own"),
        (lambda run: sf.embed(run, arrays(), out="a.txt"), "`out` is a file that ends in .npz or .csv"),
        (lambda run: sf.embed(run, (arrays()[0], [0, 1])), "60 images and 2 labels"),
        (lambda run: sf.embed(run, np.zeros((5, 7))), "has no images"),
        (
            lambda run: sf.evaluate(run, arrays()[0]),
            "has no labels, and this command needs them. Give (images, labels)",
        ),
        (lambda run: sf.embed(run, arrays()[0] / 128 - 1), "Remove any Normalize"),
        (lambda run: sf.predict(run.encoder, arrays()), "not a Backbone"),
        (lambda run: sf.predict(run, arrays()), "an encoder but no classifier"),
        (lambda run: sf.audit(run), "`encoder` needs labelled images. Add `data`"),
        (lambda run: sf.audit(features={"train_features": 1}), "a dict with the keys train_features"),
        (lambda run: sf.audit(run, arrays(), overrides={"model.lr": 1}), "`model.lr` goes with `recipe`"),
        (lambda run: sf.robustness(run), "Give `data`"),
        (lambda run: sf.Run("nowhere"), "no run in nowhere"),
    ],
)
def test_bad_input_names_arguments_and_never_flags(run, call, message):
    with pytest.raises(sf.InputError) as error:
        call(run)
    assert message in str(error.value)
    assert " --" not in str(error.value)
