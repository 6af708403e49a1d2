"""Tiny methods, real images and a quiet trainer."""

import io
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

from ssl_framework import (
    AMDIM,
    BYOL,
    CMC,
    CPC,
    CURL,
    DINO,
    IBOT,
    IJEPA,
    MAE,
    NNCLR,
    PIRL,
    BarlowTwins,
    BigBiGAN,
    Colorization,
    Denoising,
    DINOv2,
    Distillation,
    FineTune,
    ImageDataModule,
    InfoMin,
    Inpainting,
    InsDis,
    Jigsaw,
    LeJEPA,
    LinearEval,
    MoCo,
    MoCoV3,
    ReLIC,
    RotNet,
    SimCLR,
    SimSiam,
    Supervised,
    SwAV,
    VICReg,
)
from ssl_framework.data import Splits, open_source
from ssl_framework.reports.embeddings import Embeddings

TINY = {"backbone": "small_cnn", "backbone_args": {"widths": [4, 8, 8, 16]}, "image_size": 16, "optimizer": "adamw"}
BANK = {"dim": 8, "negatives": 20}
GRID = TINY["backbone_args"] | {"patch_size": 8, "stride": 4}
VIT = {"backbone": "timm/test_vit", "backbone_args": {"patch_size": 4, "embed_dim": 16, "depth": 2}, "lr": 0.02}
ONE_BLOCK = VIT | {"backbone_args": VIT["backbone_args"] | {"depth": 1}}
REGISTERS = ONE_BLOCK["backbone_args"] | {"reg_tokens": 2, "no_embed_class": True}
# A narrower head would start with outputs so small that their gradients overflow float16.
PROTOTYPES = {"hidden_dim": 192, "dim": 8, "prototypes": 12, "local_crops": 1}
TEACHER = str(Path(__file__).with_name("released") / "export-1")
TAUGHT = {"teacher": TEACHER, "lr": 0.02, "similarity_weight": 1.0}

# Every test that holds for all methods runs over these. test_methods.py checks that none is missing.
VARIANTS = {
    "relic": (ReLIC, {"hidden_dims": [16], "dim": 8}),
    "relic-one-network": (ReLIC, {"target_network": False, "hidden_dims": [16, 16], "dim": 8}),
    "relic-multi-crop": (
        ReLIC,
        {"hidden_dims": [16], "dim": 8, "large_crops": 3, "small_crops": 2, "small_crop_size": 8},
    ),
    "relic-euclidean": (ReLIC, {"hidden_dims": [16], "dim": 8, "invariance": "euclidean", "rho": 0.1}),
    "simclr": (SimCLR, {"head_layers": 3, "dim": 8}),
    "byol": (BYOL, {"hidden_dim": 16, "dim": 8}),
    "moco-v1": (MoCo, {"version": 1, "dim": 8, "queue_size": 20, "bn_splits": 2}),
    "moco-v2": (MoCo, {"dim": 8, "queue_size": 20, "bn_splits": 2, "symmetric": True}),
    "amdim": (AMDIM, {"backbone": "amdim", "image_size": 32, "backbone_args": {"width": 2, "dim": 16, "depth": 2}}),
    "amdim-cnn": (AMDIM, {"dim": 8}),
    "moco-v3": (MoCoV3, {"hidden_dim": 16, "dim": 8}),
    "moco-v3-vit": (MoCoV3, VIT | {"hidden_dim": 16, "dim": 8}),
    "curl": (CURL, {"dim": 8}),
    "insdis": (InsDis, BANK),
    "cmc": (CMC, BANK),
    "insdis-warm": (InsDis, BANK | {"warm_bank": True, "head_norm": True}),
    "pirl": (PIRL, BANK | {"image_size": 28}),
    "infomin": (InfoMin, {"image_size": 28, "dim": 8, "queue_size": 20, "bn_splits": 2}),
    "cpc": (CPC, {"backbone_args": GRID, "context_width": 8, "context_blocks": 1, "dim": 8, "offsets": [1, 2]}),
    "rotnet": (RotNet, {"head_widths": [8]}),
    "jigsaw": (Jigsaw, {"image_size": 28, "permutations": 5, "dim": 4, "lr": 0.02}),
    "colorization": (Colorization, {"decoder_widths": [8], "lr": 0.02}),
    "denoising": (Denoising, {"decoder_widths": [8], "lr": 0.02}),
    "inpainting": (Inpainting, {"decoder_widths": [8, 4], "cells": 4, "lr": 0.02}),
    "bigbigan": (BigBiGAN, {"dim": 4, "width": 4, "hidden_dim": 8, "blocks": 2, "lr": 0.02}),
    "bigbigan-latent": (BigBiGAN, {"dim": 4, "width": 2, "hidden_dim": 8, "blocks": 1, "latent_weight": 3, "lr": 0.02}),
    "simsiam": (SimSiam, {"dim": 8, "predictor_dim": 4}),
    "barlowtwins": (BarlowTwins, {"hidden_dim": 16, "dim": 8}),
    "vicreg": (VICReg, {"hidden_dim": 16, "dim": 8}),
    "nnclr": (NNCLR, {"hidden_dim": 16, "predictor_dim": 16, "dim": 8, "queue_size": 20}),
    "swav": (SwAV, {"hidden_dim": 16, "dim": 8, "prototypes": 12, "local_crops": 1, "queue_size": 12}),
    "lejepa": (LeJEPA, {"hidden_dim": 16, "dim": 8, "slices": 8, "local_crops": 1}),
    "dino": (DINO, PROTOTYPES),
    "ibot": (IBOT, ONE_BLOCK | PROTOTYPES),
    "dinov2": (DINOv2, ONE_BLOCK | PROTOTYPES | {"backbone_args": REGISTERS, "gram_weight": 2.0, "gram_start": 0.5}),
    "mae": (MAE, ONE_BLOCK | {"decoder_dim": 8, "decoder_depth": 1, "decoder_heads": 2}),
    "ijepa": (IJEPA, ONE_BLOCK | {"predictor_dim": 8, "predictor_depth": 1, "predictor_heads": 2}),
    "distill": (Distillation, TAUGHT),
    "distill-mixed": (Distillation, TAUGHT | ONE_BLOCK | {"mix_share": 0.5}),
    "distill-patches": (Distillation, TAUGHT | {"cache": False, "patch_weight": 0.5}),
    "supervised": (Supervised, {"num_classes": 10}),
    "linear": (LinearEval, {"lr": None, "num_classes": 10}),
    "finetune": (FineTune, {"head_lr_factor": 2, "num_classes": 10}),
}
# One of each kind of state and input, for tests of code that all methods share.
UNLIKE = ("relic", "moco-v2", "pirl", "ibot", "mae", "distill", "finetune")


def tiny(variant, **changes):
    method, arguments = VARIANTS[variant]
    torch.manual_seed(0)
    return method(**TINY | {"lr": 0.2, "lr_scaling": "linear"} | arguments | changes)


def ready(variant, **changes):
    """For use without a trainer, which would size and fill the memory banks."""
    banks = {"bank_size": 20, "warm_bank": False} if "negatives" in VARIANTS[variant][1] else {}
    return tiny(variant, **banks | changes)


def any_classes(variant):
    """For `tiny`, where the data hasn't the bundled sample's ten classes."""
    return {"num_classes": None} if "num_classes" in VARIANTS[variant][1] else {}


@cache
def fashion():
    return open_source("fashion-mnist-sample")


@cache
def _china():
    from sklearn.datasets import load_sample_image

    return torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)


def photos(count, height=32, width=32):
    """Different patches of a real colour photo, uint8 (count, 3, height, width)."""
    step = 2 if max(height, width) <= 64 else 1
    image = _china()[:, ::step, ::step]
    corners = [((60 + 37 * i) % (image.shape[1] - height), 53 * i % (image.shape[2] - width)) for i in range(count)]
    return torch.stack([image[:, top : top + height, left : left + width] for top, left in corners])


def data(train=32, val=13, batch_size=8, **options):
    """The first few images of the bundled sample."""
    module, full = ImageDataModule("fashion-mnist-sample", batch_size, **options), fashion()
    module.splits = Splits(full.train.subset(torch.arange(train)), full.val.subset(torch.arange(val)), full.classes)
    return module


def pixel_features(train=600, test=300):
    """A real task for the audit: 100 pixels of the bundled sample, as train and test features and labels."""
    splits = ((fashion().train, train), (fashion().val, test))
    return [
        a
        for s, n in splits
        for a in ((s.images[:n, 0, ::3, ::3].flatten(1) / 255).numpy(), s.labels[:n].numpy().copy())
    ]


def embedded(features, labels, splits=None, **more):
    """What `embed` would give for images that are gone."""
    labels, paths = np.asarray(labels), [f"gone/{row}.png" for row in range(len(labels))]
    classes, splits = [f"c{label}" for label in range(labels.max() + 1)], splits or ["all"] * len(labels)
    return Embeddings(np.asarray(features, np.float32), labels, paths, splits, classes, 0, base="gone", **more)


def shots(count, size):
    """`size` photos of each of `count` objects, moved a little and in other light, with their labels and objects."""
    owners = torch.arange(count).repeat_interleave(size)
    objects = torch.nn.functional.interpolate(torch.rand(count, 1, 7, 7), 36, mode="bicubic")
    moved = [
        objects[owner, :, x : x + 32, y : y + 32]
        for owner, (x, y) in zip(owners, torch.randint(3, (len(owners), 2)), strict=True)
    ]
    lit = torch.stack(moved) * (150 + 80 * torch.rand(len(owners), 1, 1, 1)) + 4 * torch.randn(len(owners), 1, 32, 32)
    return lit.clamp(0, 255).byte(), owners % 2, owners


def write_folder(root, per_class, classes="abcdef", split="train", enlarge=False):
    images = getattr(fashion(), split)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for i, pixels in enumerate(images.images[images.labels == label][:per_class]):
            image = Image.fromarray(pixels[0].numpy())
            (image.resize((130 + 7 * i, 150 - 5 * label)) if enlarge else image).save(root / name / f"{i}.png")
    return root


def write_shards(root, counts, prefix="train"):
    """Tar shards of the bundled images in order, each with its label. Returns their paths."""
    pytest.importorskip("webdataset")
    root.mkdir(parents=True, exist_ok=True)
    paths, images = [root / f"{prefix}-{n:02}.tar" for n in range(len(counts))], fashion().train
    for path, numbers in zip(paths, torch.arange(sum(counts)).split(counts), strict=True):
        with tarfile.open(path, "w") as shard:
            for number in numbers.tolist():
                png = io.BytesIO()
                Image.fromarray(images.images[number, 0].numpy()).save(png, "PNG")
                for suffix, content in (("cls", b"%d" % images.labels[number].item()), ("png", png.getvalue())):
                    member = tarfile.TarInfo(f"{number:04}.{suffix}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    return paths


def require_hub(repository):
    """Skip the test if the hub's own client can't reach this model. Our code has no say, so its faults still fail."""
    try:
        hf_hub_download(repository, "config.json")
    except LocalEntryNotFoundError:
        pytest.skip(f"huggingface.co can't be reached, and {repository} isn't in the cache")


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    checkpointing = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    defaults = quiet | {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": checkpointing}
    return pl.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(method, *callbacks, datamodule=None, ckpt_path=None, **options):
    fitted = trainer(*callbacks, **options)
    fitted.fit(method, datamodule or data(), ckpt_path=ckpt_path)
    return fitted


def state(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Hook(pl.Callback):
    """`Hook(on_train_batch_end=f)` calls `f(trainer, method)` there."""

    def __init__(self, **hooks):
        for name, function in hooks.items():
            setattr(self, name, lambda trainer, method, *_, function=function: function(trainer, method))


def stop_at(step):
    return Hook(on_train_batch_end=lambda t, _: setattr(t, "should_stop", t.global_step == step))


class Clock(pl.Callback):
    """Stands in for the `time` module. Only training steps take time, unless a test adds to `now`."""

    def __init__(self, step_seconds=1.0):
        self.now, self.step_seconds = 0.0, step_seconds

    def monotonic(self):
        return self.now

    def on_train_batch_end(self, *_):
        self.now += self.step_seconds
