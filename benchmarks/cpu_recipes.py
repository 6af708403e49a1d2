"""Train each `cifar10-cpu` recipe as a user would, and print the table of docs/results.md. Needs an idle machine."""

import argparse
import csv
import subprocess
import sys
import time
from pathlib import Path

import torch

from ssl_framework import load_encoder
from ssl_framework.backbones import Backbone, build_backbone
from ssl_framework.data import Loader, Splits, open_source
from ssl_framework.evaluation import encode, knn_accuracy, rankme, ridge_accuracy
from ssl_framework.runs.recipes import recipes
from ssl_framework.storage.checkpoint import HEADER, read_checkpoint

_OTHERS = ("linear", "finetune", "distill")
PRETRAINING = [name for name in recipes() if name.endswith("/cifar10-cpu") and not name.startswith(_OTHERS)]


def scores(encoder: Backbone, splits: Splits) -> list[str]:
    train, test = (encode(encoder, Loader(split, 128, encoder.image_size)) for split in (splits.train, splits.val))
    return [f"{ridge_accuracy(train, test):.1%}", f"{knn_accuracy(train, test):.1%}", f"{rankme(test.values):.0f}"]


def train(recipe: str, data: str, seed: int, out: Path) -> tuple[Path, float]:
    """The run's folder, and the minutes that the whole command took."""
    name = recipe.partition("/")[0]
    flags = ["--data.source", data, "--seed_everything", str(seed), "--trainer.default_root_dir", str(out)]
    flags += ["--name", name]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "ssl_framework", "fit", "-c", recipe, *flags], check=True, stdout=sys.stderr)
    minutes = (time.perf_counter() - start) / 60
    return max((out / name).rglob("last.ckpt"), key=lambda path: path.stat().st_mtime).parent, minutes


def last_logged(run: Path, metric: str) -> float:
    with (run / "metrics.csv").open() as file:
        return [float(row[metric]) for row in csv.DictReader(file) if row[metric]][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="a dataset's name, or a folder with train/ and test/")
    parser.add_argument("--recipes", nargs="+", default=PRETRAINING)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    args = parser.parse_args()

    splits = open_source(args.data)
    print("| Recipe | Epochs | Untrained | Linear | kNN | Rank | Online probe | Minutes |\n" + "|---" * 8 + "|")
    untrained: dict[str, str] = {}
    for recipe in args.recipes:
        run, minutes = train(recipe, args.data, args.seed, args.out)
        spec = read_checkpoint(run)[HEADER]["encoder"]
        if str(spec) not in untrained:
            torch.manual_seed(args.seed)  # the weights that the run started from
            untrained[str(spec)] = scores(build_backbone(spec["name"], spec["image_size"], **spec["args"]), splits)[0]
        epochs, probe = f"{last_logged(run, 'epoch') + 1:.0f}", f"{last_logged(run, 'val/probe_top1'):.1%}"
        cells = [
            f"`{recipe}`",
            epochs,
            untrained[str(spec)],
            *scores(load_encoder(run), splits),
            probe,
            f"{minutes:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
