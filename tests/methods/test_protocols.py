"""Linear evaluation and fine-tuning."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from ssl_framework import FineTune, ImageDataModule, InputError, LinearEval, load_encoder
from ssl_framework.augment import center_view
from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.data import open_source
from ssl_framework.seeding import share_of_each_class
from tests.commands import RUN, logged
from tests.helpers import Hook, assert_identical, data, fashion, fit, state, tiny, trainer, write_folder

FIXED = {"crop_scale": None, "flip": 0}
LINEAR = Path("runs/lineareval/version_0")


def linear(**changes):
    return tiny("linear", **{"optimizer": None, "lr_scaling": "none"} | changes)


def batches_seen(method, **options):
    seen, watch = [], Hook()
    watch.on_train_batch_start = lambda _, __, batch, ___: seen.append(batch)
    fit(method, watch, **options)
    return seen


def test_the_defaults_are_the_papers():
    assert LinearEval(backbone="small_cnn").head_rates() == (0.4, 0.3, 0.2, 0.1, 0.05, 0.01)
    for method in (LinearEval(backbone="small_cnn"), FineTune(backbone="small_cnn")):
        settings = method.optimization.build(method).defaults
        assert (settings["momentum"], settings["nesterov"], settings["weight_decay"]) == (0.9, True, 0)
        ((view,), warmup) = method.views, method.optimization.warmup_epochs
        assert (view.crop_scale, view.flip, view.jitter, view.grayscale, view.blur, warmup) == (
            (0.08, 1),
            0.5,
            0,
            0,
            0,
            0,
        )


def test_each_head_follows_nesterov_sgd_at_its_own_rate_and_the_encoder_stays_frozen():
    rates = [3.0, 1.0, 0.1]
    method = linear(lrs=rates, views=FIXED).double()
    before = state(method)
    batches = batches_seen(method, max_epochs=2, precision="64-true", datamodule=data(48))
    assert_identical(
        method.backbone.state_dict(prefix="backbone."), {k: v for k, v in before.items() if "backbone" in k}
    )
    for head, rate in zip(method.heads, rates, strict=True):
        weight = np.c_[before["heads.0.weight"].numpy(), before["heads.0.bias"].numpy()]
        velocity = np.zeros_like(weight)
        for step, batch in enumerate(batches):
            x = np.c_[method.eval()(center_view(batch.images, 16).double()).numpy(), np.ones(8)]
            p = np.exp(x @ weight.T)
            gradient = (p / p.sum(1, keepdims=True) - np.eye(10)[batch.labels]).T @ x / 8
            velocity = 0.9 * velocity + gradient
            weight -= rate * (1 + np.cos(np.pi * step / len(batches))) / 2 * (gradient + 0.9 * velocity)
        np.testing.assert_allclose(np.c_[head.weight.detach(), head.bias.detach()], weight, atol=1e-9)


def test_the_head_is_chosen_on_training_images_that_it_never_learns_from():
    def run(val_labels):
        method, datamodule = linear(lrs=[1e-6, 30.0], backbone_args={}), data(400, 61, batch_size=40)
        datamodule.splits.val.labels[:] = val_labels
        seen = torch.cat([batch.images for batch in batches_seen(method, datamodule=datamodule, max_epochs=6)])
        return method, datamodule.splits, seen

    method, splits, seen = run(fashion().val.labels[:61])
    held = method._held_out
    assert 30 <= len(held) <= 40
    assert not (held.images.flatten(1)[:, None] == seen.unique(dim=0).flatten(1)).all(2).any()
    logits = method.logits(method.eval()(center_view(held.images, 16)))
    torch.testing.assert_close(method.held_out_top1, (logits.argmax(2) == held.labels).float().mean(1))
    assert method.held_out_top1[1] > method.held_out_top1[0]

    # With validation labels that the bad head gets right, the choice is the same.
    features = method(center_view(splits.val.images, 16))
    misled, _, _ = run(method.logits(features)[0].argmax(1))
    metrics = misled.trainer.callback_metrics
    assert metrics["val/chosen_lr"] == 30
    assert metrics["val/top1"] == metrics["lr_30/val_top1"] < metrics["lr_1e-06/val_top1"] == 1


@pytest.mark.parametrize("variant", ["linear", "finetune"])
def test_the_scores_are_of_the_labelled_unaugmented_images(variant):
    method, datamodule = tiny(variant), data(40, 29)
    val = datamodule.splits.val
    val.labels[::4] = -1
    metrics = fit(method, datamodule=datamodule).callback_metrics
    labels, logits = val.labels[val.labels >= 0], method.eval().classify(center_view(val.images[val.labels >= 0], 16))
    ranks = (logits > logits.gather(1, labels[:, None])).sum(1)
    expected = [(ranks < 1).float().mean(), (ranks < 5).float().mean(), torch.nn.CrossEntropyLoss()(logits, labels)]
    torch.testing.assert_close([metrics[f"val/{name}"] for name in ("top1", "top5", "loss")], expected)


def test_a_share_of_the_labels_is_the_one_that_evaluate_uses():
    datamodule = data(200, batch_size=2)
    train = datamodule.splits.train
    train.labels[100:] = -1
    images = tiny("finetune", label_share=0.2, label_seed=3).training_images(datamodule.splits)
    assert_identical(images.images, train.images[:100][share_of_each_class(train.labels[:100], 0.2, 3)])
    assert images.labels.bincount().tolist() == [max(1, round(0.2 * n)) for n in train.labels[:100].bincount().tolist()]
    seen = batches_seen(tiny("finetune", label_share=0.2, label_seed=3), datamodule=datamodule, max_epochs=2)
    assert len(seen) == 2 * (len(images) // 2)
    assert (
        (torch.cat([batch.images for batch in seen]).flatten(1)[:, None] == images.images.flatten(1))
        .all(2)
        .any(1)
        .all()
    )


def test_fine_tuning_learns_with_its_head_at_a_rate_of_its_own():
    method = tiny("finetune", backbone_args={}, optimizer=None, lr=0.2, head_lr_factor=3)
    fitted = fit(method, datamodule=data(1000, 200, batch_size=50), max_epochs=3)
    assert fitted.callback_metrics["val/top1"] > 0.6
    rates = {p: group["lr"] for group in fitted.optimizers[0].param_groups for p in group["params"]}
    (backbone,), (head,) = ({rates[p] for p in part.parameters()} for part in (method.backbone, method.heads))
    assert head == pytest.approx(3 * backbone)


def test_no_choice_is_reported_before_one_is_made():
    method, seen = linear(), []
    assert "val/chosen_lr" not in trainer().validate(method, data(), verbose=False)[0]
    watch = Hook(on_validation_end=lambda t, _: seen.append(t.callback_metrics["lr_0.4/held_out_top1"]))
    fit(method, watch, val_check_interval=1)
    assert len(seen) > 1
    assert min(seen) >= 0


def test_a_number_of_classes_does_not_excuse_other_names(small_folder):
    method = tiny("finetune", num_classes=6)
    fit(method, datamodule=ImageDataModule(small_folder, 8))
    with pytest.raises(InputError, match="only one of them has 'f'"):
        trainer().validate(method, ImageDataModule(write_folder(Path("others"), 4, classes="abcdeg")))


def test_a_checkpoint_brings_its_classes(small_folder):
    method = tiny("linear", num_classes=None)
    fit(method, LastCheckpoint(), datamodule=ImageDataModule(small_folder, 8))
    reloaded, images = LinearEval.load_from_checkpoint("last.ckpt"), torch.rand(3, 3, 16, 16)
    assert reloaded.classes == list("abcdef")
    assert_identical(reloaded.eval().classify(images), method.eval().classify(images))


def test_a_plain_loader_needs_the_number_of_classes_and_one_rate():
    loader = DataLoader(TensorDataset(fashion().train.images[:16], fashion().train.labels[:16]), batch_size=8)
    fitted = trainer()
    fitted.fit(linear(lr=0.1), loader, loader)
    assert "val/top1" in fitted.callback_metrics
    with pytest.raises(InputError, match="Set one lr"):
        trainer().fit(linear(), loader)
    with pytest.raises(InputError, match="set num_classes"):
        trainer().fit(tiny("finetune", num_classes=None), loader)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lrs": []}, "list of different rates"),
        ({"lrs": [0.1, 0.1]}, "list of different rates"),
        ({"lrs": [0.1], "lr": 0.1}, "either lr"),
        ({"lrs": [0.1, 0]}, "lr must be a positive"),
        ({"label_share": 10}, "from 0 to 1"),
        ({"label_share": 0}, "label_share must be a positive"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(InputError, match=message):
        linear(**changes)


def test_from_pretraining_to_labels_and_robustness(cli, refusal, tiny_fit, small_folder):
    cli(tiny_fit)
    flags = f"--data.source {small_folder} --data.batch_size 8 --trainer.max_epochs 2"
    printed = cli(f"fit -c linear/folder {flags} --model.init_from {RUN}")
    metrics = logged(LINEAR)
    assert "from 42 labelled images" in printed
    assert "untrained" not in printed
    assert f"{metrics['val/top1']:.1%}" in printed
    assert_identical(load_encoder(LINEAR).state_dict(), load_encoder(RUN).state_dict())

    cli(f"predict --classifier {LINEAR} --data {small_folder} --split test --out labels.csv")
    with Path("labels.csv").open(encoding="utf-8-sig") as file:
        hits = [Path(row["path"]).parent.name == row["class"] for row in csv.DictReader(file)]
    assert np.mean(hits) == pytest.approx(metrics["val/top1"])

    # Labels for the validation corruption that one head gets all right, so that --select must find it.
    method, val = LinearEval.load_from_checkpoint(LINEAR / "last.ckpt").eval(), open_source(small_folder).val
    pixels = np.stack([Image.fromarray(image).resize((16, 16)) for image in val.images.permute(0, 2, 3, 1).numpy()])
    predictions = method.logits(method(torch.tensor(pixels).permute(0, 3, 1, 2) / 255)).argmax(2)
    other = next(i for i, row in enumerate(predictions) if not row.equal(predictions[method.chosen_head()][0]))
    for number, (image, label) in enumerate(zip(pixels, predictions[other], strict=True)):
        Path("c/spatter/1", method.classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(f"c/spatter/1/{method.classes[label]}/{number}.png")
    for flag, rate in (("", metrics["val/chosen_lr"]), ("--select", method.head_rates()[other])):
        cli(f"robustness --classifier {LINEAR} --data {small_folder} --corrupted c --out errors {flag}")
        assert json.loads(Path("errors/robustness.json").read_text())["lr"] == pytest.approx(rate)

    assert "has an encoder but no classifier" in refusal(f"predict --classifier {RUN} --data c --out x.csv")
    write_folder(Path("others"), 4, classes="abcdeg")
    assert "only one of them has 'f'" in refusal(f"validate --ckpt_path {LINEAR} --data.source others", notes=3)
    assert "where the checkpoint had" not in cli(f"validate --ckpt_path {LINEAR}")


def test_what_the_protocols_cannot_run_on(cli, refusal, small_folder):
    flags = "fit -c finetune/cifar10-cpu --trainer.max_steps 1 --data.batch_size 4 --data.source"
    assert "the data has none" in refusal(f"{flags} {small_folder / 'train/a'}")
    assert "Set --data.batch_size to 6 or less" in refusal(f"{flags} {small_folder} --data.batch_size 8")
    assert "The encoder is untrained" in cli(f"{flags} {small_folder}")
