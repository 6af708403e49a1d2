"""A first ten minutes on one idle GPU: our speed beside lightly's, each recipe's speed, and one real training run."""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import yaml

import ssl_framework as sf
from benchmarks.speed.__main__ import data_parser, print_tables, read_data
from benchmarks.speed.clock import Clock, repeated
from benchmarks.speed.ours import timed_fit
from benchmarks.speed.settings import NETWORKS, Data
from ssl_framework.data import Split
from ssl_framework.runs.job import quiet_console
from ssl_framework.runs.recipes import recipes

STEPS, ROUNDS = 8, 3
RECIPES = [name for name in recipes() if name.endswith("/cifar10") and not name.startswith(("linear", "finetune"))]
TRAINING = {"trainer.max_epochs": 200}
PUBLISHED = "lightly reports 84.8% for SimCLR's best epoch of 200, with SGD, on the original CIFAR-10."


def built(recipe: str) -> tuple[sf.Method, int]:
    """The recipe's method and batch size."""
    config = yaml.safe_load(recipes()[recipe].read_text())
    method = getattr(sf, config["model"]["class_path"].rpartition(".")[2])
    return method(**config["model"]["init_args"]), config["data"]["batch_size"]


def recipe_row(recipe: str, data: Data) -> list[str]:
    method, batch = built(recipe)
    if data.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    split, clock = Split(*data.images(50_000)), Clock(batch, STEPS, ROUNDS)
    result, images = timed_fit(method, split, clock, data.device), split.images[:batch].to(data.device)
    views = Clock(batch, STEPS, ROUNDS).run(repeated(lambda: method.views(images))).result()
    rate = statistics.median(result["rates"])
    share = rate / statistics.median(views["rates"])
    spread = f"{min(result['rates']):,.0f} to {max(result['rates']):,.0f}"
    return [f"`{recipe}`", str(batch), f"{rate:,.0f}", spread, f"{share:.0%}", f"{result['memory'] / 1e9:.1f} GB"]


def print_recipes(data: Data) -> None:
    print(
        "\n| Recipe | Batch | Images a second | Range | The views' share of a step | Peak memory |\n" + "|---" * 6 + "|"
    )
    with quiet_console():
        for recipe in RECIPES:
            print(f"| {' | '.join(recipe_row(recipe, data))} |", flush=True)


def train(source: str, device: str) -> None:
    """If this is stopped, the same command resumes it."""
    overrides = TRAINING | {"trainer.accelerator": device, "trainer.devices": 1}
    run = sf.pretrain("simclr/cifar10", data=source, name="bench-gpu", ckpt_path="last", overrides=overrides)
    scores = f"kNN {run.metrics['val/knn_top1']:.1%}, online probe {run.metrics['val/probe_top1']:.1%}"
    print(f"\n`simclr/cifar10` after {overrides['trainer.max_epochs']} epochs: {scores}. By kNN, {PUBLISHED}")


def main(argv: Sequence[str] | None = None) -> None:
    parser, parts = data_parser("gpu", __doc__), [*NETWORKS, "recipes", "training"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        data = read_data(args.data, args.photos, args.device, Path(name))
        print_tables([part for part in args.parts if part in NETWORKS], data, Path(name))
        if "recipes" in args.parts:
            print_recipes(data)
    if "training" in args.parts:
        train(args.data, args.device)


if __name__ == "__main__":
    main()
