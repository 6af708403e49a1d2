"""Run the distillation recipes as a user would, and print the table of docs/results.md. Needs an idle machine.

Each run starts with an empty cache, so its minutes include the teacher's pass.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

import yaml

import ssl_framework as sf
from ssl_framework.backbones import Backbone
from ssl_framework.data import open_source
from ssl_framework.data.loader import loader_for
from ssl_framework.evaluation import Features, encode, ridge_accuracy
from ssl_framework.evaluation.comparison import tuned_ridge
from ssl_framework.seeding import seeded_permutation, share_of_each_class

Score = Callable[[Features, Features], float]


def fit(recipe: str, minutes: float, out: Path, name: str, *flags: str) -> tuple[sf.Run, float]:
    """The run, and the minutes that the whole command took."""
    with tempfile.TemporaryDirectory() as cache:
        own = ["--minutes", str(minutes), "--data.root", cache, "--trainer.default_root_dir", str(out), "--name", name]
        start = time.perf_counter()
        command = [sys.executable, "-m", "ssl_framework", "fit", "-c", recipe, *own, *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
        taken = (time.perf_counter() - start) / 60
    return sf.Run(max((out / name).iterdir(), key=lambda path: path.stat().st_mtime)), taken


def over_ten_draws(share: float) -> Score:
    """The mean test accuracy of the verdict's probe, fitted on `share` of each class's labels."""

    def score(train: Features, test: Features) -> float:
        draws = (train.rows(share_of_each_class(train.labels, share, seed)) for seed in range(10))
        return fmean((tuned_ridge(few, test.values) == test.labels).double().mean().item() for few in draws)

    return score


def rows(title: str, data: Path, score: Score, run: sf.Run, minutes: float, with_others: bool) -> Iterator[list[str]]:
    splits, encoders = open_source(data, val_part="test"), {}
    if with_others:
        given = yaml.safe_load((run.folder / "config.yaml").read_text())["model"]["init_args"]
        encoders["Start"] = sf.load_encoder(given["backbone"], given["image_size"], crop_share=given["crop_share"])
        encoders["Teacher"] = sf.load_encoder(given["teacher"], given["teacher_size"], **given["teacher_args"] or {})

    def measured(encoder: Backbone) -> str:
        return f"{score(*(encode(encoder, loader_for(encoder, part)) for part in (splits.train, splits.val))):.1%}"

    yield from ([title, name, measured(encoder), ""] for name, encoder in encoders.items())
    yield [title, run.folder.parent.name, measured(run.encoder), f"{minutes:.1f}"]


def cifar(folder: Path, out: Path, runs: dict[str, float]) -> Iterator[list[str]]:
    for name, minutes in runs.items():
        flags = "--data.source", str(folder), "--model.cache", str(not name.startswith("live")).lower()
        yield from rows(
            "CIFAR-10", folder, ridge_accuracy, *fit("distill/cifar10-cpu", minutes, out, name, *flags), False
        )


def clothing(folder: Path, out: Path) -> Iterator[list[str]]:
    run = fit("distill/folder", 10, out, "clothing", "--data.source", str(folder))
    yield from rows("Clothing", folder, over_ten_draws(0.1), *run, True)


def solar_manifest(folder: Path, out: Path) -> Path:
    """2,000 cells to train on, and the other 624 to test on. A probability above 0 is a defect."""
    cells = [line.split() for line in (folder / "labels.csv").read_text().splitlines()]
    out.mkdir(parents=True, exist_ok=True)
    with (manifest := out / "solar-cells.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for (path, chance, _), place in zip(cells, seeded_permutation(len(cells), 0).tolist(), strict=True):
            label, split = "defect" if float(chance) > 0 else "sound", "train" if place < 2000 else "test"
            writer.writerow([(folder / path).absolute(), label, split])
    return manifest


def solar_cells(folder: Path, out: Path) -> Iterator[list[str]]:
    manifest = solar_manifest(folder, out)
    run = fit("distill/folder", 5, out, "solar-cells", "--data.source", str(manifest))
    yield from rows("Solar cells", manifest, over_ten_draws(0.1), *run, True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, help="CIFAR-10 as train/ and test/, for the recipe's 15 minutes")
    parser.add_argument("--cache", type=Path, help="the same folder, for the cache against a teacher at every step")
    parser.add_argument("--clothing", type=Path, help="clothing-dataset-small, with train/, validation/ and test/")
    parser.add_argument("--solar-cells", type=Path, help="the ELPV dataset, with images/ and labels.csv")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    args = parser.parse_args()

    tables = [
        args.clothing and clothing(args.clothing, args.out),
        args.cifar and cifar(args.cifar, args.out, {"cifar10": 15}),
        args.solar_cells and solar_cells(args.solar_cells, args.out),
        args.cache and cifar(args.cache, args.out, {"cached": 4, "live": 12}),
    ]
    print("| Data | Encoder | Top-1 | Minutes |\n|---|---|---|---|")
    for row in (row for table in filter(None, tables) for row in table):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
