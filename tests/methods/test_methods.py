"""What holds for every method."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from ssl_framework import ImageDataModule, InputError, Method, Output, View, load_encoder, methods
from ssl_framework.callbacks import BeforeAfter, HealthMonitor, KNNMonitor, LastCheckpoint, OnlineProbe, RRMGaps
from ssl_framework.losses import byol_loss
from ssl_framework.nn import MLP, Target
from tests.helpers import (
    TINY,
    UNLIKE,
    VARIANTS,
    Hook,
    any_classes,
    assert_identical,
    data,
    fashion,
    fit,
    photos,
    state,
    stop_at,
    tiny,
    trainer,
)

every_method = pytest.mark.parametrize("variant", VARIANTS)


def evaluators():
    return [OnlineProbe(), KNNMonitor(), HealthMonitor(), BeforeAfter(), RRMGaps(every_n_epochs=1, trials=3)]


def test_no_method_escapes_these_tests():
    others = {"Method", "Classifier"}
    assert {method.__name__ for method, _ in VARIANTS.values()} == set(methods.__all__) - others


@every_method
def test_every_parameter_learns(variant):
    method = tiny(variant, weight_decay=0.0)
    before = state(method)
    fit(method)
    part = {"linear": "backbone.", "moco-v3-vit": ".patch_embed.", "mae": ".pos_embed", "ijepa": ".pos_embed"}.get(
        variant
    )
    frozen = [name for name, _ in method.named_parameters() if part and part in name]
    assert [name for name, parameter in method.named_parameters() if torch.equal(parameter, before[name])] == frozen


@every_method
def test_evaluation_leaves_training_bit_identical_and_repeats(variant):
    watched, alone = tiny(variant), tiny(variant)
    fitted = fit(watched, *evaluators(), datamodule=data(16), max_epochs=2, num_sanity_val_steps=2)
    fit(alone, datamodule=data(16), max_epochs=2, limit_val_batches=0)
    assert_identical(watched.state_dict(), alone.state_dict())
    first, second = (fitted.validate(watched, data(16), verbose=False) for _ in range(2))
    assert_identical(watched.state_dict(), alone.state_dict())
    assert first == second
    assert {"val/loss", "val/probe_top1", "val/probe_top5", "val/knn_top1", "val/rank", "val/spread"} <= first[0].keys()


def assert_resumes_exactly(variant, stops, datamodule=data, **options):
    whole, whole_probe, options = tiny(variant), OnlineProbe(), {"max_epochs": 4} | options
    fit(whole, whole_probe, datamodule=datamodule(), **options)
    start = None
    for stop in [*stops, None]:
        resumed, probe, other_data = tiny(variant), OnlineProbe(), datamodule()
        if start:
            resumed._seed, other_data.seed = 123, 456  # the checkpoint must bring both seeds
        stoppers = [stop_at(stop), LastCheckpoint()] if stop else []
        fitted = fit(resumed, probe, *stoppers, datamodule=other_data, ckpt_path=start, **options)
        assert fitted.global_step == (stop or whole.global_step)
        start = "last.ckpt"
    assert_identical(resumed.state_dict(), whole.state_dict())
    assert_identical(probe.head.state_dict(), whole_probe.head.state_dict())


@every_method
def test_resuming_after_two_epochs_and_within_one_is_bit_identical(variant):
    count = 32 if variant == "linear" else 16  # it holds some images out
    validates = variant in (*UNLIKE, "linear", "supervised")  # the others' validation is shared, and changes nothing
    assert_resumes_exactly(variant, [3, 4], lambda: data(count), max_epochs=3, limit_val_batches=float(validates))


@pytest.mark.parametrize(
    ("stop", "options"),
    [
        (3, {"accumulate_grad_batches": 3}),
        (4, {"accumulate_grad_batches": 3}),
        (4, {"limit_val_batches": 0}),
        (7, {"limit_val_batches": 0}),
        (6, {"val_check_interval": 2}),
        (4, {"check_val_every_n_epoch": 2}),
        (4, {"limit_train_batches": 3}),
        (3, {"limit_train_batches": 3}),
        (4, {"max_steps": 11}),
        (6, {"max_steps": 11}),
    ],
)
def test_resuming_is_bit_identical_under_other_loops(stop, options):
    assert_resumes_exactly("moco-v2", [stop], **options)


def test_resuming_is_bit_identical_on_photos(photo_folder):
    assert_resumes_exactly(
        "relic-multi-crop", [4], lambda: ImageDataModule(photo_folder, 16, num_workers=0), max_epochs=3
    )


@every_method
def test_checkpoints_are_plain_data_and_rebuild_the_method(variant):
    method, images = tiny(variant), photos(3) / 255
    fit(method, *evaluators(), LastCheckpoint(), datamodule=data(16))
    assert torch.load("last.ckpt", weights_only=True)["ssl_framework"]["format"] == 3
    assert_identical(type(method).load_from_checkpoint("last.ckpt").state_dict(), method.state_dict())
    assert_identical(load_encoder("last.ckpt")(images), method.eval()(images))


@pytest.mark.parametrize(
    ("variant", "precision"),  # test_precision.py trains and validates every method in bfloat16
    [(variant, "64-true") for variant in VARIANTS] + [(variant, "bf16-mixed") for variant in UNLIKE],
)
def test_other_precisions(variant, precision):
    metrics = fit(tiny(variant), *evaluators(), precision=precision, datamodule=data(16)).callback_metrics
    assert metrics["val/loss"].isfinite()


@every_method
def test_photos_train(variant, photo_folder):
    method = tiny(variant, **any_classes(variant))
    fitted = fit(method, KNNMonitor(), datamodule=ImageDataModule(photo_folder, 20, num_workers=0))
    assert fitted.global_step == 2
    assert fitted.callback_metrics["val/knn_top1"] > 0


def test_a_bank_takes_its_size_from_the_data_or_else_the_checkpoint():
    method = tiny("insdis")
    fit(method, LastCheckpoint(), datamodule=data(24))
    assert len(method.bank.vectors) == 24
    other = tiny("insdis")
    trainer().validate(other, data(32), ckpt_path="last.ckpt", verbose=False)
    assert_identical(other.state_dict(), method.state_dict())
    with pytest.raises(InputError, match="24 slots for 32 images"):
        fit(method, datamodule=data(32))
    with pytest.raises(InputError, match="needs an ImageDataModule, or bank_size"):
        trainer().fit(tiny("insdis"), DataLoader(photos(8), batch_size=4))


@pytest.mark.parametrize(
    "options", [{"batch_size": 4, "shuffle": True}, {"batch_size": 4, "num_workers": 1, "persistent_workers": True}]
)
def test_a_plain_loader_fills_the_bank_and_still_gives_a_whole_epoch(options):
    method, lengths = tiny("insdis", bank_size=8), []
    loader = DataLoader(TensorDataset(photos(8), torch.zeros(8), torch.arange(8)), **options)
    measure = Hook(on_train_epoch_start=lambda *_: lengths.append(method.bank.vectors.norm(dim=1)))
    trainer(measure).fit(method, loader)
    torch.testing.assert_close(lengths, [torch.ones(8)])
    assert method.global_step == 2


def test_a_stream_is_not_spent_on_filling_the_bank(capsys):
    method = tiny("insdis", bank_size=8, lr_scaling="none")
    stream = ((photos(4), torch.zeros(4), rows) for rows in torch.arange(8).split(4))
    trainer(limit_train_batches=2).fit(method, stream)
    assert method.global_step == 2
    assert "starts random" in "".join(capsys.readouterr())


def test_each_step_draws_new_views_and_a_seed_repeats_them():
    def views_seen(seed):
        seen, method = [], tiny("byol")
        method._seed = seed
        method.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        trainer(max_epochs=2).fit(method, DataLoader(photos(1).expand(8, -1, -1, -1), batch_size=4))
        return torch.stack(seen)

    first = views_seen(0)
    assert len(first.unique(dim=0)) == 8
    assert_identical(views_seen(0), first)
    assert not torch.equal(views_seen(1), first)


def test_the_rate_is_scaled_and_scheduled_per_optimiser_step():
    rates = []
    record = Hook(on_train_batch_end=lambda t, _: rates.append([group["lr"] for group in t.optimizers[0].param_groups]))
    fit(tiny("simclr", lr=16.0, warmup_epochs=1, optimizer="lars"), record, max_epochs=3, accumulate_grad_batches=2)
    expected = torch.tensor([0.5, 1, 1, 0.8536, 0.5, 0.1464])  # 16 x (8 x 2) / 256 = 1
    torch.testing.assert_close(torch.tensor(rates[1::2]), expected[:, None].expand(-1, 2), atol=1e-4, rtol=0)


def test_a_plain_loader_of_grey_floats_works():
    split = fashion().train
    loader = DataLoader(TensorDataset(split.images[:16, :1] / 255, split.labels[:16]), batch_size=8)
    fitted = trainer(OnlineProbe(num_classes=10), HealthMonitor())
    fitted.fit(tiny("relic"), loader, loader)
    assert {"val/probe_top1", "val/rank"} <= fitted.callback_metrics.keys()


def test_a_new_method_is_a_constructor_and_an_objective():
    class MyBYOL(Method):
        def __init__(self, dim=256, **kwargs):
            super().__init__(**kwargs)
            self.projector = MLP(self.backbone.dim, 32, dim)
            self.predictor = MLP(dim, 32, dim)
            self.target = Target(self.backbone, self.projector, decay=(0.996, 1.0))

        def objective(self, batch):
            a, b = batch.views
            ha, hb = self.backbone(a), self.backbone(b)
            pa, pb = (self.predictor(self.projector(h)) for h in (ha, hb))
            return Output(byol_loss(pa, self.target(b)) + byol_loss(pb, self.target(a)), features=ha)

    method = MyBYOL(dim=4, **TINY)
    assert "train/ema_decay" in fit(method, OnlineProbe(), LastCheckpoint()).callback_metrics
    assert_identical(MyBYOL.load_from_checkpoint("last.ckpt").state_dict(), method.state_dict())
    assert_identical(load_encoder("last.ckpt").state_dict(), method.backbone.state_dict())


def test_a_subclass_that_fixes_its_parents_arguments_reloads():
    class Contrastive(methods.ReLIC):
        def __init__(self, **kwargs):
            super().__init__(alpha=0.0, hidden_dims=[8], **kwargs)

    fit(Contrastive(**TINY), LastCheckpoint())
    assert Contrastive.load_from_checkpoint("last.ckpt").alpha == 0


def test_a_subclass_with_its_own_optimiser_keeps_its_rate():
    class Slow(methods.SimCLR):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=1e-5)

    assert fit(Slow(**TINY)).optimizers[0].param_groups[0]["lr"] == 1e-5


def test_a_method_left_in_eval_mode_still_trains():
    after_eval, fresh = tiny("moco-v1").eval(), tiny("moco-v1")
    fit(after_eval)
    fit(fresh)
    assert_identical(after_eval.state_dict(), fresh.state_dict())


def test_numpy_numbers_and_view_objects_become_plain_data():
    rate, views = np.logspace(-3, -2, 2)[0], [View(blur=0.0), View(size=8)]
    fit(tiny("simclr", lr=rate, temperature=np.float32(0.5), image_size=np.int64(16), views=views), LastCheckpoint())
    reloaded = methods.SimCLR.load_from_checkpoint("last.ckpt", weights_only=True)
    assert (reloaded.optimization.lr, reloaded.temperature, [v.size for v in reloaded.views]) == (1e-3, 0.5, [16, 8])


def test_predict_gives_the_features():
    method = tiny("byol")
    (features,) = trainer().predict(method, DataLoader(photos(3, 16, 16), batch_size=3))
    torch.testing.assert_close(features, method.eval()(photos(3, 16, 16) / 255))


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (lambda: photos(4) / 127.5 - 1, "Remove any Normalize"),
        (lambda: photos(4).float(), r"floats in \[0, 1\]"),
        (lambda: photos(4).permute(0, 2, 3, 1), r"not \(4, 32, 32, 3\)"),
        (lambda: photos(5), "drop_last=True"),
    ],
)
def test_bad_plain_loaders(images, message):
    with pytest.raises(InputError, match=message):
        trainer().fit(tiny("simclr"), DataLoader(images(), batch_size=4))


def test_a_bare_loss_is_explained():
    class Bare(Method):
        def objective(self, batch):
            return self.backbone(batch.views[0]).mean()

    with pytest.raises(InputError, match=r"must return Output\(loss, features\)"):
        fit(Bare(**TINY))


@pytest.mark.parametrize(("changes", "options"), [({"sync_batchnorm": True}, {}), ({}, {"sync_batchnorm": True})])
def test_moco_refuses_synchronised_batch_norm(changes, options):
    method = tiny("moco-v2", **changes)
    method.trainer = trainer(devices=2, strategy="ddp", **options)
    with pytest.raises(InputError, match="undo MoCo's shuffling"):
        method.configure_model()


def test_an_endless_run_is_refused():
    with pytest.raises(InputError, match="max_epochs or max_steps"):
        fit(tiny("simclr"), max_epochs=-1)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        *[(name, {"temperature": -0.1}, "temperature must be a positive") for name in ("relic", "simclr", "moco-v1")],
        ("relic", {"alpha": -1}, "alpha must be a number at least 0"),
        ("relic", {"views": [{}]}, "number of views"),
        ("byol", {"ema_decay": 1.5}, "ema_decay must be a number from 0 to 1"),
        ("byol", {"views": [{}, {}, {}]}, "BYOL takes 2 views"),
        ("byol", {"backbone": torch.nn.Identity()}, "@register_backbone"),
        ("relic", {"small_crops": 1, "small_crop_size": 4}, "can't take 4 px views"),
        ("moco-v2", {"version": 3}, "1 or 2"),
        ("cpc", {"offsets": [3]}, "don't fit 3 rows"),
        ("cmc", {"channels": 1}, "needs at least two"),
        ("cmc", {"own_statistics": True}, "statistics of its own"),
        ("pirl", {"image_size": 16}, "can't take 5 px"),
        ("rotnet", {"head_widths": [0]}, "positive widths"),
        ("jigsaw", {"permutations": 1}, "permutations must be a number from 2 to 10"),
        ("colorization", {"channels": 1}, "needs RGB images"),
        ("denoising", {"decoder_widths": []}, "positive widths"),
        ("inpainting", {"cells": 17}, "cells must be a number from 2 to 16"),
        ("simclr", {"head_layers": 0}, "head_layers must be a positive"),
        ("amdim-cnn", {"backbone": "resnet18", "backbone_args": {}, "image_size": 4}, "two feature maps"),
        ("amdim-cnn", {"views": [{}, {"size": 8}]}, "same size"),
    ],
)
def test_bad_arguments(variant, changes, message):
    with pytest.raises(InputError, match=message):
        tiny(variant, **changes)
