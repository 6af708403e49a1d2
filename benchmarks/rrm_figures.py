"""Draw Figures 1 and 2 of the RRM paper from the runs of `cpu_recipes.py`, and print the tables of docs/rrm.md.

Figure 1 audits every self-supervised encoder on all the images. Figure 2 audits them on a subset, beside a supervised
network that is trained again for each trial.
"""

import argparse
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
import yaml

from ssl_framework import ImageDataModule, Supervised, load_encoder
from ssl_framework.checkpoint import HEADER, read_checkpoint
from ssl_framework.data import Loader, Split, Splits, open_source
from ssl_framework.evaluation import Audit, encode, rrm_audit, rrm_audit_procedure
from ssl_framework.evaluation.rrm import figures
from ssl_framework.methods import retraining
from ssl_framework.runs.folder import last_checkpoints
from ssl_framework.runs.job import quiet_console
from ssl_framework.runs.recipes import recipes

SUPERVISED = "supervised/cifar10-memorize"
FIELDS = ("train", "test", "robustness_gap", "rationality_gap", "memorization_gap", "memorization_bound")


def audit_encoder(checkpoint: Path, splits: Splits, rows: torch.Tensor) -> tuple[Audit, Audit]:
    """On all training images, and on those in `rows`."""
    encoder = load_encoder(checkpoint)
    train, test = (encode(encoder, Loader(split, 128, encoder.image_size)) for split in (splits.train, splits.val))
    whole, subset = (rrm_audit(*part, *test, random_labels=True, checks=False) for part in (train, train.rows(rows)))
    return replace(whole, conditioned=None), replace(subset, conditioned=None)  # estimated as the network's gaps are


def audit_supervised(splits: Splits, rows: torch.Tensor, trials: int) -> Audit:
    recipe = yaml.safe_load(recipes()[SUPERVISED].read_text())
    data = ImageDataModule("cifar10", recipe["data"]["batch_size"])
    data.splits = Splits(splits.train.subset(rows), splits.val, splits.classes)
    procedure = retraining(
        lambda: Supervised(**recipe["model"]["init_args"]), data, enable_progress_bar=False, **recipe["trainer"]
    )
    with quiet_console():
        labels = data.splits.train.labels, splits.val.labels
        return rrm_audit_procedure(procedure, *labels, trials=trials, random_labels=True)


def print_table(audits: Mapping[str, Audit]) -> None:
    print(
        "\n| | Train | Test | Robustness | Rationality | Memorization | Theorem II | Random labels |\n"
        + "|---" * 8
        + "|"
    )
    for name, audit in audits.items():
        values = [*(getattr(audit.gaps, field) for field in FIELDS), audit.experiments["random_labels"]["train"]]
        print(f"| {name} | {' | '.join(f'{100 * value:.1f}' for value in values)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="a dataset's name, or a folder with train/ and test/")
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmark"), help="the --out of cpu_recipes.py")
    parser.add_argument("--subset", type=int, default=4000, help="training images for Figure 2")
    parser.add_argument("--trials", type=int, default=2, help="noisy trials of the supervised network")
    parser.add_argument("--out", type=Path, default=Path("docs/figures"))
    args = parser.parse_args()

    newest = {run.name: found[0] for run in sorted(args.runs.glob("*")) if (found := last_checkpoints(run))}
    # An encoder that has seen the labels would carry them into the noisy trials.
    checkpoints = {name: file for name, file in newest.items() if "heads" not in read_checkpoint(file)[HEADER]}
    if not checkpoints:
        parser.error(f"{args.runs} has no runs. Make them with `make bench-recipes`.")
    splits = open_source(args.data)
    numbers = torch.arange(len(splits.train))
    rows = Split(numbers, numbers).sample(args.subset).labels  # the images that `rrm --max_samples` takes

    whole, subset = {}, {}
    for name, file in checkpoints.items():
        whole[name], subset[name] = audit_encoder(file, splits, rows)
    print_table(whole)
    subset["supervised"] = audit_supervised(splits, rows, args.trials)
    print_table(subset)

    args.out.mkdir(parents=True, exist_ok=True)
    for file, draw, audits in (
        ("rrm-1.png", figures.bounds_by_encoder, whole),
        ("rrm-2.png", figures.gaps_by_encoder, subset),
    ):
        draw(audits).savefig(args.out / file, dpi=130)


if __name__ == "__main__":
    main()
