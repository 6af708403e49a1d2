"""Run the distillation recipes as a user would, and print the table of docs/results.md. Needs an idle machine.

Each run starts with an empty cache, so its minutes include the teacher's pass.
"""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

import torch
import yaml

import ssl_framework as sf
from benchmarks.learn import SETS, Row, manifest, pool_and_test
from ssl_framework.backbones import Backbone
from ssl_framework.data import open_source
from ssl_framework.data.loader import loader_for
from ssl_framework.evaluation import Features, encode, ridge_accuracy
from ssl_framework.evaluation.comparison import tuned_ridge
from ssl_framework.seeding import seeded_permutation, share_of_each_class

Score = Callable[[Features, Features], float]
_LABELS, DRAWN_FROM = 200, 400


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


def score_of(encoder: Backbone, labelled: Sequence[Row], test: Sequence[Row]) -> float:
    classes = sorted({label for _, label, _ in (*labelled, *test)})
    sides = (
        Features(
            torch.tensor(sf.embed(encoder, [path for path, _, _ in side]).features),
            torch.tensor([classes.index(label) for _, label, _ in side]),
        )
        for side in (labelled, test)
    )
    return over_ten_draws(_LABELS / len(labelled))(*sides)


def cifar(folder: Path, out: Path, runs: dict[str, float]) -> Iterator[list[str]]:
    splits = open_source(folder, val_part="test")
    for name, minutes in runs.items():
        flags = "--data.source", str(folder), "--model.cache", str(not name.startswith("live")).lower()
        run, taken = fit("distill/cifar10-cpu", minutes, out, name, *flags)
        features = (encode(run.encoder, loader_for(run.encoder, part)) for part in (splits.train, splits.val))
        yield ["CIFAR-10", name, f"{ridge_accuracy(*features):.1%}", f"{taken:.1f}"]


def student(data: Path, name: str, unlabelled: int, minutes: float, out: Path) -> Iterator[list[str]]:
    """`distill/folder` as a user runs it. The rivals of its verdict are then scored on test images of new groups."""
    out.mkdir(parents=True, exist_ok=True)
    train, test = pool_and_test(name, data.absolute(), unlabelled + DRAWN_FROM)
    labelled, title = train[-DRAWN_FROM:], f"{name}-{unlabelled}"
    pool, few = manifest(out / "pool.csv", [], train[:unlabelled]), manifest(out / "few.csv", labelled[:_LABELS])
    run, taken = fit("distill/folder", minutes, out, title, "--data.source", str(pool), "--data.labelled", str(few))
    given = yaml.safe_load((run.folder / "config.yaml").read_text())["model"]["init_args"]
    assert run.verdict
    for rival, facts in (run.verdict.rivals or {}).items():
        options = {"image_size": facts["image_size"], "whole_image": True, **given["teacher_args"]}
        encoder = run.encoder if rival == "student" else sf.load_encoder(given["teacher"], **options)
        about = f"{rival} at {facts['image_size']} px, {facts['images_per_second']:.0f} a second"
        yield [title, about, f"{score_of(encoder, labelled, test):.1%}", f"{taken:.2f}" * (rival == "student")]


def learnt_student(data: Path, name: str, unlabelled: int, minutes: float, out: Path) -> Iterator[list[str]]:
    """`learn --student` as a user runs it, and its model's accuracy on the test images."""
    out.mkdir(parents=True, exist_ok=True)
    (train, test), start = pool_and_test(name, data.absolute(), _LABELS + unlabelled), time.perf_counter()
    flags = "--data", manifest(out / "images.csv", train[:_LABELS], train[_LABELS:]), "--minutes", str(minutes)
    command = sys.executable, "-m", "ssl_framework", "learn", "--student", "hf/facebook/dinov2-small", *flags
    subprocess.run([*command, "--out", out / "model"], check=True, stdout=sys.stderr)
    taken, found = (time.perf_counter() - start) / 60, sf.predict(out / "model", [path for path, _, _ in test])
    top1 = fmean(guess == label for guess, (_, label, _) in zip(found.classes, test, strict=True))
    yield [f"{name}-{unlabelled}", "learn --student", f"{top1:.1%}", f"{taken:.2f}"]


def solar_manifest(folder: Path, out: Path) -> Path:
    """2,000 cells to train on, and the other 624 to test on. A probability above 0 is a defect."""
    cells = [line.split() for line in (folder / "labels.csv").read_text().splitlines()]
    out.mkdir(parents=True, exist_ok=True)
    with (table := out / "solar-cells.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "label", "split"])
        for (path, chance, _), place in zip(cells, seeded_permutation(len(cells), 0).tolist(), strict=True):
            label, split = "defect" if float(chance) > 0 else "sound", "train" if place < 2000 else "test"
            writer.writerow([(folder / path).absolute(), label, split])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, help="CIFAR-10 as train/ and test/, for the recipe's 15 minutes")
    parser.add_argument("--cache", type=Path, help="the same folder, for the cache against a teacher at every step")
    parser.add_argument("--data", type=Path, help="the folder of benchmarks.learn, for distill/folder")
    parser.add_argument("--learn", action="store_true", help="run learn --student in place of distill/folder")
    parser.add_argument("--set", choices=SETS, default="clothing")
    parser.add_argument("--unlabelled", type=int, default=900)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    args = parser.parse_args()

    tables = [
        args.data
        and (learnt_student if args.learn else student)(args.data, args.set, args.unlabelled, args.minutes, args.out),
        args.cifar and cifar(args.cifar, args.out, {"cifar10": 15}),
        args.cache and cifar(args.cache, args.out, {"cached": 4, "live": 12}),
    ]
    print("| Data | Encoder | Top-1 | Minutes |\n|---|---|---|---|")
    for row in (row for table in filter(None, tables) for row in table):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
