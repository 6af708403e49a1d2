"""Whole runs on CIFAR-10, for one GPU. If it is stopped, the same command resumes our runs.

ours      our SimCLR for 100 epochs
lightly   lightly's, with the same settings
fast      fast/cifar10, to set beside lightly's time and accuracy
recipes   the cifar10 recipes of the mission's methods, each with its audit and its corruption error
"""

import argparse
import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

import ssl_framework as sf
from benchmarks.speed import peers
from benchmarks.speed.settings import DIM, HIDDEN, SMALL_VIEWS
from ssl_framework.backbones import build_backbone
from ssl_framework.data import open_source
from ssl_framework.data.workers import default_workers
from ssl_framework.optim.schedules import warmup_cosine

LR, WEIGHT_DECAY, TEMPERATURE, WARMUP_EPOCHS = 0.5, 5e-4, 0.5, 10
METHODS = ("simclr", "relic", "byol", "moco", "amdim")
SMALL: dict[str, Any] = {}  # overrides for a rehearsal


class _Stopwatch(Callback):
    """The first ten steps, which compile, are timed apart."""

    starting = training = math.nan

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._began, self._steps = time.perf_counter(), 0

    def on_train_batch_end(self, *_: object) -> None:
        self._steps += 1
        if self._steps == 10:
            self.starting = time.perf_counter() - self._began

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.training = time.perf_counter() - self._began - self.starting


def ours(recipe: str, name: str, args: argparse.Namespace, **overrides: Any) -> tuple[sf.Run, str]:
    settings = {"trainer.accelerator": args.device, "trainer.devices": 1} | overrides | SMALL
    options: dict[str, Any] = {"name": name, "ckpt_path": "last", "out": args.out, "callbacks": [watch := _Stopwatch()]}
    run = sf.pretrain([recipe, "gpu"], args.data, overrides=settings, **options)
    return run, f"{watch.training:.0f} + {watch.starting:.0f}"


def lightlys(args: argparse.Namespace) -> tuple[sf.backbones.Backbone, str]:
    from lightly.transforms import SimCLRTransform

    network, on_a_gpu = build_backbone(args.backbone, 32), args.device == "cuda"
    learner, objective = peers.lightly_method("simclr", network, network.dim, TEMPERATURE)
    views = SimCLRTransform(input_size=32, gaussian_blur=0.0, normalize=None)
    dataset = peers.in_memory(open_source(args.data).train.images, views)
    workers = default_workers(1) * on_a_gpu
    options: dict[str, Any] = {"num_workers": workers, "persistent_workers": on_a_gpu, "pin_memory": on_a_gpu}
    loader = torch.utils.data.DataLoader(dataset, args.batch, shuffle=True, drop_last=True, **options)
    weights = list(learner.to(args.device).parameters())
    groups = [{"params": [p for p in weights if p.ndim > 1], "weight_decay": WEIGHT_DECAY}]
    optimizer = torch.optim.SGD([*groups, {"params": [p for p in weights if p.ndim <= 1]}], LR, momentum=0.9)
    steps, warmup = args.epochs * len(loader), round(min(WARMUP_EPOCHS, args.epochs / 2) * len(loader))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: warmup_cosine(step, steps, warmup, 0.0))
    torch.backends.cudnn.benchmark, began = on_a_gpu, time.perf_counter()
    for _ in range(args.epochs):
        for batch in loader:
            with torch.autocast(args.device, torch.bfloat16, enabled=on_a_gpu):
                loss = objective([view.to(args.device, non_blocking=True) for view in batch])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    return network.cpu().eval(), f"{time.perf_counter() - began:.0f}"


def same_settings(args: argparse.Namespace) -> dict[str, Any]:
    model = {"backbone": args.backbone, "views": SMALL_VIEWS, "hidden_dim": HIDDEN, "dim": DIM, "optimizer": "sgd"}
    model |= {"lr": LR, "lr_scaling": "none", "weight_decay": WEIGHT_DECAY, "temperature": TEMPERATURE}
    run = {
        "data.batch_size": args.batch,
        "trainer.max_epochs": args.epochs,
        "trainer.callbacks": ["OnlineProbe", "CudaGraphs"],
    }
    run |= {"trainer.check_val_every_n_epoch": args.epochs} | (
        {"trainer.precision": "32-true"} if args.device == "cpu" else {}
    )
    return {f"model.{name}": value for name, value in (model | {"warmup_epochs": WARMUP_EPOCHS}).items()} | run


def print_row(title: str, encoder: Any, seconds: str, args: argparse.Namespace, is_audited: bool = False) -> None:
    out, shared = f"{args.out}/scores/{title}", {"data": args.data, "device": args.device}
    scores = sf.evaluate(encoder, checks=False, out=out, **shared)
    figures = [scores.knn_top1, scores.linear_top1, getattr(encoder, "metrics", {}).get("val/probe_top1")]
    if is_audited:
        gaps = sf.audit(encoder, checks=False, out=out, **shared).gaps
        errors = sf.robustness(classifier=out, generate=True, max_samples=1000, out=out, **shared)
        figures += [gaps.robustness_gap, gaps.rationality_gap, gaps.memorization_gap, errors.mean_error]
    cells = ["" if figure is None else f"{100 * figure:.1f}" for figure in figures]
    print(f"| {title} | {seconds} | {' | '.join(cells)} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["ours", "lightly", "fast", "recipes"])
    parser.add_argument("--data", default="cifar10", help="a dataset's name, or a folder with train/ and test/")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS, help="for recipes")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--backbone", default="resnet18_cifar", help="for ours and lightly")
    parser.add_argument("--epochs", type=int, default=100, help="for ours and lightly")
    parser.add_argument("--batch", type=int, default=512, help="for ours and lightly")
    parser.add_argument("--out", default="runs/accuracy")
    args = parser.parse_args(argv)

    titles = "Run", "Seconds + start", "kNN", "Linear", "Online probe", "Robustness", "Rationality", "Memorization"
    print(f"| {' | '.join(titles)} | Corruption error |\n" + "|---" * 9 + "|")
    if "ours" in args.parts:
        print_row("ours", *ours("simclr/cifar10", "parity", args, **same_settings(args)), args)
    if "lightly" in args.parts:
        torch.manual_seed(0)
        print_row("lightly", *lightlys(args), args)
    if "fast" in args.parts:
        print_row("fast", *ours("fast/cifar10", "fast", args, **{"model.compile": args.device == "cuda"}), args)
    for method in args.methods if "recipes" in args.parts else ():
        print_row(method, *ours(f"{method}/cifar10", method, args), args, is_audited=True)


if __name__ == "__main__":
    main()
