"""Speed on one idle GPU. Each part runs alone, and the usual ones are sized for five minutes together."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from pytorch_lightning import Callback

import ssl_framework as sf
from benchmarks.speed.__main__ import data_parser, print_tables, read_data
from benchmarks.speed.clock import Clock, repeated
from benchmarks.speed.ours import photos, timed_fit
from benchmarks.speed.settings import NETWORKS, Data
from ssl_framework.callbacks import CudaGraphs, Pictures, VerdictCheck
from ssl_framework.data import Split
from ssl_framework.nn.compiling import compiling
from ssl_framework.nn.graphs import Graphed, Recorder
from ssl_framework.nn.state import State
from ssl_framework.runs.job import quiet_console
from ssl_framework.runs.recipes import recipes

STEPS, ROUNDS = 32, 3  # a round is as long as the workers' queue
RECIPES = [name for name in recipes() if name.endswith("/cifar10") and not name.startswith(("linear", "finetune"))]
VIEWED = {"simclr/cifar10": 512, "simclr/imagenet": 128, "dino/imagenet": 64}
USUAL = ["cifar", "resnet", "dino-photos", "embed"]
ENCODER, EMBEDDED = "hf/facebook/dinov2-small", 20_000
DISTILLING: dict[str, Any] = {"minutes": 1}
WATCHED: dict[str, Any] = {"trainer.max_epochs": 11}
UNWATCHED = {"callbacks": None, "limit_val_batches": 0, "enable_progress_bar": False, "log_every_n_steps": 10**9}


def built(recipe: str, **changes: Any) -> tuple[sf.Method, int]:
    """The recipe's method and batch size."""
    config = yaml.safe_load(recipes()[recipe].read_text())
    method = getattr(sf, config["model"]["class_path"].rpartition(".")[2])
    return method(**config["model"]["init_args"] | changes), VIEWED.get(recipe, config["data"]["batch_size"])


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder() if device.type == "cuda" else None


def views_rate(method: sf.Method, split: Split, batch: int, device: torch.device, compiled: bool) -> float:
    """Images a second, with the views in a graph of their own."""
    loaded = next(iter(sf.data.Loader(split, batch, method.image_size, method.views, training=True)))
    inputs = None if loaded.images is None else loaded.images.to(device), [crop.to(device) for crop in loaded.crops]
    graphs = Graphed("The views", recorder, State(list)) if (recorder := recorder_for(device)) else None

    def views(*given: Any) -> dict[str, Any]:
        return {"views": method.views(*given)}

    with compiling(device, compiled), torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
        work = repeated(lambda: graphs(views, inputs) if graphs else views(*inputs))
        return statistics.median(Clock(batch, STEPS, ROUNDS).run(work).result()["rates"])


def recipe_row(recipe: str, data: Data, compiled: bool) -> list[str]:
    method, batch = built(recipe, compile=compiled)
    if data.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    clock = Clock(batch, STEPS, ROUNDS)
    split = photos(data, clock.total * batch) if method.image_size > 32 else Split(*data.images(50_000))
    result = timed_fit(method, split, clock, data.device, fast=True)
    rate = statistics.median(result["rates"])
    share = rate / views_rate(method, split, batch, torch.device(data.device), compiled)
    spread = f"{min(result['rates']):,.0f} to {max(result['rates']):,.0f}"
    memory = f"{result['memory'] / 1e9:.1f} GB"
    return [f"`{recipe}`", str(batch), f"{rate:,.0f}", spread, f"{share:.0%}", memory, result["note"]]


def print_recipes(names: Sequence[str], data: Data, compiled: bool) -> None:
    print("\n| Recipe | Batch | Images a second | Range | The views' share | Peak memory | |\n" + "|---" * 7 + "|")
    with quiet_console():
        for recipe in names:
            if data.photos or recipe in RECIPES:
                print(f"| {' | '.join(recipe_row(recipe, data, compiled))} |", flush=True)


def print_embedding(data: Data) -> None:
    """The whole function, which also opens the model."""
    print("\n| `embed` | Images a second | Lowest cosine to float32 |\n|---|---|---|")
    images, exact = data.images(EMBEDDED)[0], None
    sf.embed(ENCODER, images[:2], device=data.device)
    for precision in ("32-true", "16-mixed", "bf16-mixed"):
        began = time.perf_counter()
        features = sf.embed(ENCODER, images, precision=precision, device=data.device).features
        rate, unit = len(images) / (time.perf_counter() - began), features / np.linalg.norm(features, axis=1)[:, None]
        exact = unit if exact is None else exact
        print(f"| `{precision}` | {rate:,.0f} | {(unit * exact).sum(1).min():.5f} |", flush=True)


class _FirstStep(Callback):
    at = 0.0

    def on_train_batch_end(self, *_: object) -> None:
        self.at = self.at or time.perf_counter()


def print_distillation(source: str, device: str, folder: Path) -> None:
    began, watched = time.perf_counter(), [first := _FirstStep(), graphs := CudaGraphs()]
    overrides = {"trainer.accelerator": device, "trainer.devices": 1, "data.root": folder}
    settings = DISTILLING | {"overrides": overrides | DISTILLING.get("overrides", {})}
    run = sf.pretrain(["distill/folder", "gpu"], source, callbacks=watched, out=folder, **settings)
    speed = f"{run.metrics['train/images_per_second']:,.0f} images a second at {run.encoder.image_size} px"
    replays = sum(part.replays for part in graphs.parts.values())
    print(f"\n`distill/folder`: first step after {first.at - began:.0f} s, {speed}, {replays:,} replays.")


class _EpochStarts(Callback):
    def __init__(self) -> None:
        self.at: list[float] = []

    def on_train_epoch_start(self, *_: object) -> None:
        self.at.append(time.perf_counter())


def print_cost_of_watching(source: str, device: str, folder: Path) -> None:
    """Epochs of a recipe with its probe, monitors and logging, and without. The first one records the graphs."""
    seconds = []
    for changes in ({}, {f"trainer.{name}": value for name, value in UNWATCHED.items()}):
        callbacks = [starts := _EpochStarts(), CudaGraphs(), VerdictCheck(enabled=False), Pictures(enabled=False)]
        overrides = {"trainer.accelerator": device, "trainer.devices": 1} | WATCHED | changes
        sf.pretrain(["simclr/cifar10", "gpu"], source, overrides=overrides, callbacks=callbacks, out=folder)
        seconds.append((starts.at[-1] - starts.at[1]) / len(starts.at[2:]))
    watched, bare = seconds
    print(f"\nAn epoch takes {watched:.2f} s, and {bare:.2f} s unwatched: {watched / bare - 1:+.1%}.")


def main(argv: Sequence[str] | None = None) -> None:
    parser, parts = data_parser("gpu", __doc__), [*NETWORKS, "views", "recipes", "embed", "distill", "watching"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=USUAL)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--compile", action="store_true", help="compile our steps, which adds a minute to each")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        data = read_data(args.data, args.photos, args.device, Path(name))
        print_tables([part for part in args.parts if part in NETWORKS], data, Path(name), compiled=args.compile)
        for part, names in (("views", list(VIEWED)), ("recipes", RECIPES)):
            if part in args.parts:
                print_recipes(names, data, args.compile)
        if "embed" in args.parts:
            print_embedding(data)
        if "distill" in args.parts:
            print_distillation(args.photos or args.data, args.device, Path(name))
        if "watching" in args.parts:
            print_cost_of_watching(args.data, args.device, Path(name))


if __name__ == "__main__":
    main()
