"""Does ReLIC's invariance penalty help? Trains its CPU recipe with and without, and prints docs/results.md's table."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from scipy import stats

import ssl_framework as sf
from benchmarks.records import require_same_setup
from ssl_framework.data import Loader, corruptions, open_source
from ssl_framework.runs.recipes import recipes

# These views cost 40% of two whole images, which pays for the seeds.
VIEWS = yaml.safe_load(recipes()["best/cifar10-cpu"].read_text())["model"]["init_args"]["views"]
UNWATCHED = {"trainer.callbacks": [], "trainer.limit_val_batches": 0}
PENALTIES: dict[str, dict[str, Any]] = {
    "none": {"model.alpha": 0},
    "kl": {"model.alpha": 0.5},
    "kl-2": {"model.alpha": 2},
    "kl-8": {"model.alpha": 8},
    "euclidean": {"model.alpha": 0.5, "model.invariance": "euclidean"},
}
# Each measure's scale, and its digits.
MEASURES = {
    "Linear, %": (100, 1),
    "kNN, %": (100, 1),
    "Fisher ratio": (1, 3),
    "Within-class variance": (1, 3),
    "Corruption error, %": (100, 1),
    "Over clean, %": (100, 1),
}
CORRUPTED_IMAGES = 1000


def corrupted(data: str, folder: Path) -> Path:
    """Corrupted test images in CIFAR-10-C's layout. Making them for each run would take as long as its training."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = [name for name in corruptions.TEST if not (folder / f"{name}.npy").is_file()]
    cells = corruptions.generated(open_source(data).val.sample(CORRUPTED_IMAGES), 32, seed=0) if missing else {}
    for name in missing:
        batches = [batch for level in corruptions.SEVERITIES for batch in Loader(cells[name, level](), 256, 32)]
        np.save(folder / "labels.npy", torch.cat([batch.labels for batch in batches]))
        np.save(folder / f"{name}.npy", torch.cat([batch.images for batch in batches]).permute(0, 2, 3, 1))
    return folder


def measure(penalty: str, seed: int, args: argparse.Namespace) -> list[float]:
    """One run's MEASURES. Whatever an earlier call left in its folder is used again."""
    name = f"{penalty}-{seed}"
    folder = args.out / name
    scores, errors = folder / "evaluation.json", folder / "robustness.json"
    if not scores.is_file():
        overrides = PENALTIES[penalty] | UNWATCHED | {"model.views": VIEWS, "seed_everything": seed}
        run = sf.pretrain(
            "relic/cifar10-cpu", args.data, overrides=overrides, name=name, ckpt_path="last", out=args.out
        )
        sf.evaluate(run, args.data, checks=False, out=folder)
    if not errors.is_file():
        sets = corrupted(args.data, args.out / "corrupted")
        sf.robustness(classifier=folder, data=args.data, corrupted=sets, max_samples=CORRUPTED_IMAGES, out=folder)
    score, error = (json.loads(file.read_text()) for file in (scores, errors))
    spread = score["fisher_ratio"]["median"], score["within_class_variance"]
    corruption = error["mean_error"], error["mean_error"] - error["clean_error"]
    return [score["linear_top1"], score["knn_top1"], *spread, *corruption]


def row(values: np.ndarray, baseline: np.ndarray | None = None) -> list[str]:
    """The means of (seeds, measures), or the mean differences from the same seeds' baseline, with 95% intervals."""
    cells = []
    for column, (scale, digits) in enumerate(MEASURES.values()):
        if baseline is None:
            cells.append(f"{scale * values[:, column].mean():.{digits}f}")
        else:
            gains = scale * (values - baseline)[:, column]
            margin = stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)
            cells.append(f"{gains.mean():+.{digits}f} ± {margin:.{digits}f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="a dataset's name, or a folder with train/ and test/")
    parser.add_argument("--penalties", nargs="+", choices=PENALTIES, default=list(PENALTIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3], help="at least two, for an interval")
    parser.add_argument("--out", type=Path, default=Path("runs/relic-claim"))
    args = parser.parse_args()

    if len(set(args.seeds)) < 2:
        parser.error("An interval needs at least two --seeds.")
    require_same_setup(args.out / "data.json", any(args.out.glob("*/")), args.data, open_source(args.data))
    penalties = dict.fromkeys(["none", *args.penalties])
    values = np.array([[measure(penalty, seed, args) for penalty in penalties] for seed in args.seeds])
    print(f"| Penalty | {' | '.join(MEASURES)} |\n" + "|---" * (1 + len(MEASURES)) + "|")
    for index, penalty in enumerate(penalties):
        print(f"| `{penalty}` | {' | '.join(row(values[:, index], values[:, 0] if index else None))} |")


if __name__ == "__main__":
    main()
