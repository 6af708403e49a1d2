"""`learn`, from images to a model that `predict` and ONNX use alike."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import ssl_framework as sf
from ssl_framework.api import students
from ssl_framework.backbones import build_backbone
from ssl_framework.backbones.readout import part_widths, read_out
from ssl_framework.evaluation.learning import looks
from tests.api.test_framing import strips  # noqa: F401
from tests.encoders.test_preprocessing import readme
from tests.helpers import Clock, fashion, photos, shots, write_folder


def cnn(size=28, **args):
    torch.manual_seed(0)
    return build_backbone("small_cnn", size, widths=[8, 16, 32], **args).eval()


def vit(size=28):
    torch.manual_seed(0)
    return build_backbone("timm/test_vit", size, patch_size=7, embed_dim=16, depth=4).eval()


def arrays(start, stop):
    return fashion().train.images[start:stop, 0].numpy(), fashion().train.labels[start:stop].numpy()


@pytest.fixture
def folders():
    write_folder(Path("labelled"), 8, classes="abcd", enlarge=True)
    write_folder(Path("pile"), 15, classes="abcd", split="val", enlarge=True)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only while `learn` encodes images for a look, by their area."""

    def timed(network, *args, batches=looks.encoded_batches):
        for features, indices in batches(network, *args):
            clock.now += clock.step_seconds * len(indices) * (network.image_size / 56) ** 2 * len(network.net.rows)
            yield features, indices

    clock = Clock(step_seconds=0.01)
    monkeypatch.setattr("ssl_framework.clock.time", clock)
    monkeypatch.setattr(looks, "encoded_batches", timed)
    return clock


def test_a_readout_pools_timms_layers_over_a_mirrored_and_a_zoomed_view():
    encoder, images = vit(), photos(2, 56, 56) / 255
    network = read_out(encoder, looks.TWO_VIEWS)
    views = [F.interpolate(x, 28, mode="bicubic", antialias=True) for x in (images.flip(3), images[..., 4:52, 4:52])]
    parts = dict(zip(widths := part_widths(network), network(images).split(list(widths.values()), 1), strict=True))
    second = [encoder.net.get_intermediate_layers(encoder.normalize(view), [1], norm=True)[0] for view in views]
    torch.testing.assert_close(parts["output"], sum(map(encoder, views)) / 2, atol=1e-4, rtol=0)
    torch.testing.assert_close(parts["layer 2 maximum"], sum(x.amax(1) for x in second) / 2, atol=1e-4, rtol=0)
    assert len(parts) == 13


def test_it_beats_the_plain_probe_on_new_images_and_its_score_and_confidences_are_true():
    (images, labels), encoder = arrays(1000, 2500), cnn()
    model = sf.learn(arrays(0, 150), arrays(150, 800)[0], encoder)
    found, probe = sf.predict(model, images), sf.predict(sf.evaluate(encoder, arrays(0, 150), checks=False), images)
    hits, plain = (np.array(each.classes).astype(int) == labels for each in (found, probe))
    assert hits.mean() > plain.mean() + 0.03
    assert model.interval[0] < hits.mean() < model.interval[1]
    assert found.confidences.mean() == pytest.approx(hits.mean(), abs=0.07)
    assert (model.task, model.labelled_images, model.unlabelled_images) == ("classify", 150, 650)
    assert model.baseline == np.bincount(arrays(0, 150)[1]).max() / 150 < model.plain
    assert found.unfamiliar.mean() < 0.03 < 0.8 < sf.predict(model, 255 - images[:50]).unfamiliar.mean()


@pytest.mark.parametrize("encoder", [cnn, vit])
@pytest.mark.needs("onnx", "onnxscript", "onnxruntime")
def test_the_command_writes_one_folder_that_predict_and_onnx_use_alike(cli, folders, encoder):
    sf.export(encoder(), "net")
    printed = cli("learn --data labelled --unlabelled pile --encoder net --out model")
    saved = json.loads(Path("model/learning.json").read_text())
    assert all(f"{saved[name]:.1%}" in printed for name in ("score", "plain", "baseline"))
    assert "Task: classify." in printed
    assert [row["path"] for row in csv.DictReader(Path("model/label_next.csv").open())] == saved["label_next"]  # noqa: SIM115
    assert set(saved["label_next"]) == {str(path.absolute()) for path in Path("pile").glob("*/*")}
    cli("predict --classifier model --data pile --out found.csv")
    cli("export --classifier model --onnx --out exported")
    rows = list(csv.DictReader(Path("found.csv").read_text().splitlines()))
    images = torch.stack(list(map(readme("exported")["preprocess"], [row["path"] for row in rows])))
    session = pytest.importorskip("onnxruntime").InferenceSession("exported/model.onnx")
    logits = session.run(None, {"images": images.numpy()})[0]
    confidences, classes = torch.tensor(logits).softmax(1).max(1)
    assert [saved["classes"][number] for number in classes] == [row["class"] for row in rows]
    assert confidences.tolist() == pytest.approx([float(row["confidence"]) for row in rows], abs=5e-3)
    assert sf.embed("model", "pile", image_size=84).features.shape[1] == sf.load_encoder("exported").dim
    for start in ({"encoder": "model"}, {"encoder": "net", "student": "model"}):
        with pytest.raises(sf.InputError, match="can't be the start of another"):
            sf.learn("labelled", "pile", **start)
    assert sf.predict("exported", "pile").unfamiliar.tolist() == [row["unfamiliar"] == "1" for row in rows]


def test_it_chooses_the_whole_image_when_the_crop_misses_the_class(strips):  # noqa: F811
    model = sf.learn(strips, encoder=cnn())
    assert (model.choices["look"], model.score) == ("2 views of whole images at 28 px", 1)
    assert "beats the plain probe" in str(model)
    assert "central crops" in sf.learn(strips, encoder=cnn(), crop_share=1).choices["look"]


def test_it_says_when_it_gained_nothing():
    labels = np.arange(40) % 2
    model = sf.learn(
        ((np.random.default_rng(0).random((40, 28, 28)) * 99 + 150 * labels[:, None, None]).astype("u1"), labels),
        encoder=cnn(),
    )
    assert model.score == model.plain == 1
    assert "gained nothing" in str(model)


def test_rows_without_a_label_are_unlabelled_and_copies_of_labelled_images_arent(folders):
    rows = [f"{path},{path.parent.name}" for path in Path("labelled").glob("*/*")]
    Path("all.csv").write_text("\n".join(["path,label", *rows, *(f"{path}," for path in Path("pile").glob("*/*"))]))
    for unlabelled in (None, "labelled"):
        model = sf.learn("all.csv", unlabelled, cnn())
        assert (model.labelled_images, model.unlabelled_images) == (32, 60)


def test_repeated_shots_dont_flatter_the_score():
    torch.manual_seed(0)
    images, labels, _ = shots(40, 4)
    model = sf.learn((images, labels), encoder=cnn(32))
    assert (model.scored["groups"], model.scored["cut"]) == ("inferred", 0)
    assert model.score < 0.7
    assert "isn't clearly better than ignoring the image" in " ".join(str(model).split())


def test_a_test_split_scores_the_model_and_doesnt_train_it(small_folder):
    model = sf.learn(small_folder, encoder=cnn())
    found = sf.predict(model, small_folder, split="test")
    assert (model.labelled_images, model.scored["samples"]) == (48, 18)
    hits = [Path(path).parent.name == name for path, name in zip(found.paths, found.classes, strict=True)]
    assert model.score == pytest.approx(np.mean(hits))


def test_images_can_have_several_labels(folders):
    tags = {"a": "top", "b": "legs", "c": "top|warm", "d": "top|legs"}
    rows = [f"{path},{tags[path.parent.name]}" for path in Path("labelled").glob("*/*")]
    Path("tags.csv").write_text("\n".join(["path,labels", *rows]))
    model = sf.learn("tags.csv", "pile", cnn(), out="model", label_separator="|")
    assert (model.task, model.score > model.baseline + 0.2) == ("multi-label", True)
    found = sf.predict("model", "pile")
    truth = np.array(["legs" in tags[Path(path).parent.name] for path in found.paths])
    assert ((found.probabilities["legs"] > 0.5) == truth).mean() > 0.75


def test_deep_images_keep_their_range_and_unreadable_ones_are_skipped(capsys):
    for number, (pixels, label) in enumerate(zip(*arrays(0, 80), strict=True)):
        (path := Path(f"labelled/{label % 2}" if number < 40 else "pile", f"{number}.png")).parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels.astype("u2") * 16).save(path)
    for folder in ("labelled/0", "pile"):
        Path(folder, "cut.png").write_bytes(path.read_bytes()[:60])
    model = sf.learn("labelled", "pile", cnn(), out="model")
    assert (model.labelled_images, model.unlabelled_images) == (40, 40)
    assert list(sf.load_encoder("model/classifier").chosen_range) == [0, 4095]
    assert capsys.readouterr().err.count("cut.png") == 2


@pytest.mark.parametrize(("minutes", "largest"), [(0.3, 28), (1, 56)])
def test_minutes_go_on_larger_images_and_end_in_time(clock, capsys, minutes, largest):
    model = sf.learn(arrays(0, 60), arrays(60, 360)[0], cnn(), minutes=minutes)
    sizes = [int(line.split()[-2]) for line in capsys.readouterr().err.splitlines() if line.startswith("Trying")]
    assert (max(sizes), model.unlabelled_images) == (largest, 300)
    assert clock.now < 60 * minutes


def test_a_slow_machine_encodes_fewer_unlabelled_images_and_still_ends_in_time(clock):
    clock.step_seconds = 0.05
    model = sf.learn(arrays(0, 60), arrays(60, 1060)[0], cnn(), minutes=1, whole_image=True)
    assert 200 < model.unlabelled_images < 500
    assert clock.now < 60


def test_refusals(refusal, folders, monkeypatch):
    sf.export(cnn(), "net")
    command = "learn --encoder net --data"
    assert "Choose from: classify, multi-label" in refusal(f"{command} labelled --task x")
    assert "have one label each, so the task can't be multi-label" in refusal(f"{command} labelled --task multi-label")
    assert "Give some with --unlabelled" in refusal(f"{command} labelled --student small_cnn", notes=1)
    assert "nowhere" in refusal(f"{command} labelled --unlabelled nowhere")
    assert "only one class" in refusal(f"{command} {write_folder(Path('one'), 5, 'a')} --task classify")
    monkeypatch.setattr("ssl_framework.api.learning.size_and_speed", lambda _: {"images_per_second": 1})
    assert "need about 3.2 minutes here. Give --minutes 7" in refusal(f"{command} labelled --minutes 1", notes=1)


@pytest.mark.slow
def test_a_student_stands_in_for_the_encoder_and_is_shown_beside_it():
    torch.manual_seed(0)
    student = sf.export(build_backbone("small_cnn", 16, widths=[8, 8]), "student")
    model = sf.learn(arrays(0, 60), arrays(60, 160)[0], cnn(56), student=str(student.folder), out="model")
    network = sf.load_encoder("model/classifier")
    assert (network.spec["args"]["widths"], len(network.trained_on)) == ([8, 8], 100)
    assert model.score == model.rivals["student"]["score"] > 2 * model.baseline
    assert all(
        f"The {name} has {each['score']:.1%}" in " ".join(str(model).split()) for name, each in model.rivals.items()
    )
    assert model.rivals["teacher"]["image_size"] == 56
    images, labels = arrays(1000, 1500)
    assert (np.array(sf.predict("model", images).classes).astype(int) == labels).mean() > 0.35


@pytest.mark.slow
def test_a_student_is_taught_in_time_and_without_an_unreadable_image(monkeypatch):
    monkeypatch.setattr("ssl_framework.clock.time", clock := Clock(step_seconds=0.5))
    pretrain = students.pretrain
    monkeypatch.setattr(
        students, "pretrain", lambda *a, callbacks, **k: pretrain(*a, callbacks=[*callbacks, clock], **k)
    )
    write_folder(Path("labelled"), 8, classes="abcd")
    Path(write_folder(Path("pile"), 20, classes="abcd", split="val"), "a/0.png").write_text("no image")
    model = sf.learn("labelled", "pile", cnn(), student=str(sf.export(cnn(), "student").folder), minutes=1)
    assert (model.unlabelled_images, 30 < clock.now < 60) == (79, True)


@pytest.mark.slow
def test_a_student_sees_no_shot_of_an_object_that_scores_it(monkeypatch):
    torch.manual_seed(0)
    (images, labels, owners), seen = shots(60, 4), []
    monkeypatch.setattr(
        "ssl_framework.api.students.pretrain", lambda _, overrides, **__: seen.append(overrides["data.source"]) or 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        sf.learn((images[::4], labels[::4]), images[torch.arange(240) % 4 > 0], cnn(32), student="small_cnn")
    taught = torch.stack(
        [owners[(images[:, 0] == image[0]).flatten(1).all(1)][0] for image in seen[0].store.read_all("")]
    )
    assert len(taught.unique()) == pytest.approx(42, abs=2)  # three of ten folds score it


def test_predict_takes_the_newer_of_a_model_and_an_export_in_its_folder(folders, capsys):
    write_folder(Path("two"), 8, classes="xy", enlarge=True)
    first = sf.learn("labelled", encoder=cnn(), out="model")
    sf.export(classifier="model", out="model")
    sf.learn("two", encoder=cnn(32), out="model")
    assert (set(sf.predict("model", "two").classes), sf.load_encoder("model").image_size) == ({"x", "y"}, 64)
    assert "Using the newer, in model/classifier." in capsys.readouterr().err
    sf.export(classifier=first, out="model")
    assert sf.predict("model", "two").classes == sf.predict(first, "two").classes


@pytest.mark.parametrize("per_class", [2, 5])
def test_a_score_from_tiny_classes_is_doubted(per_class):
    write_folder(Path("few"), per_class, classes="abc")
    assert ("may be far too low" in " ".join(str(sf.learn("few", encoder=cnn())).split())) == (per_class < 5)


@pytest.mark.parametrize("is_other", [False, True])
def test_a_pile_of_other_images_is_pointed_out(is_other, capsys):
    pile = np.random.default_rng(0).integers(0, 2, (60, 28, 28), np.uint8) * 255 if is_other else arrays(100, 160)[0]
    sf.learn(arrays(0, 100), pile, encoder=cnn())
    assert ("of the 60 unlabelled images are unlike all" in capsys.readouterr().err) == is_other
