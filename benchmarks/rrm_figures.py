"""Draw Figures 1 and 2 of the RRM paper over the encoders of the CPU recipes, and print the table of docs/results.md.

Figure 1 audits every self-supervised encoder on all the images. Figure 2 audits them on a subset, beside a supervised
network that is trained again for each trial. That takes hours, so each audit is added to rrm.csv as it ends, and a
later call does only those that the file lacks. rrm.json records the data and flags, which that call must repeat.
"""

import argparse
import csv
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path

import torch
import yaml

from benchmarks.cpu_recipes import PRETRAINING
from benchmarks.records import require_same_setup
from ssl_framework import ImageDataModule, Supervised, load_encoder, pretrain, retraining
from ssl_framework.data import Loader, Split, Splits, open_source
from ssl_framework.evaluation import Audit, encode, rrm_audit, rrm_audit_procedure
from ssl_framework.evaluation.rrm import figures
from ssl_framework.evaluation.rrm.gaps import Gaps
from ssl_framework.evaluation.rrm.settings import END_TO_END, Settings
from ssl_framework.runs.job import quiet_console
from ssl_framework.runs.recipes import recipes

# An encoder that has seen the labels would carry them into the noisy trials.
ENCODERS = [recipe for recipe in PRETRAINING if not recipe.startswith("supervised")]
SUPERVISED = "supervised/cifar10-memorize"
COLUMNS = {
    "train": "Train",
    "test": "Test",
    "robustness_gap": "Robustness",
    "rationality_gap": "Rationality",
    "memorization_gap": "Memorization",
    "memorization_bound": "Theorem II",
    "random_labels": "Fits random labels",
}

Row = Mapping[str, str]


def train(recipe: str, data: str, runs: Path) -> Path:
    """The folder of the recipe's run with seed 0 on `data`. A run that is already in `runs` is finished and used."""
    name = recipe.partition("/")[0]
    return pretrain(recipe, data, overrides={"seed_everything": 0}, name=name, ckpt_path="last", out=runs).folder


def audit_encoder(run: Path, splits: Splits, subset: torch.Tensor) -> list[Audit]:
    """On all training images, and on those in `subset`."""
    encoder = load_encoder(run)
    whole, test = (encode(encoder, Loader(split, 128, encoder.image_size)) for split in (splits.train, splits.val))
    return [rrm_audit(*part, *test, random_labels=True, checks=False) for part in (whole, whole.rows(subset))]


def audit_supervised(splits: Splits, subset: torch.Tensor, trials: int) -> Audit:
    recipe = yaml.safe_load(recipes()[SUPERVISED].read_text())
    data = ImageDataModule("cifar10", recipe["data"]["batch_size"])
    data.splits = Splits(splits.train.subset(subset), splits.val, splits.classes)
    procedure = retraining(
        lambda: Supervised(**recipe["model"]["init_args"]), data, enable_progress_bar=False, **recipe["trainer"]
    )
    with quiet_console():
        labels = data.splits.train.labels, splits.val.labels
        return rrm_audit_procedure(procedure, *labels, trials=trials, random_labels=True)


def read(file: Path) -> list[Row]:
    return list(csv.DictReader(file.read_text().splitlines())) if file.is_file() else []


def add(file: Path, recipe: str, audits: Sequence[Audit]) -> None:
    """Only the paper's estimates are kept, since the supervised network has no conditioned ones."""
    rows = []
    for audit in audits:
        values = asdict(audit.gaps) | {"random_labels": audit.experiments["random_labels"]["train"]}
        rows.append({"recipe": recipe, "labels": audit.train_samples} | {k: f"{v:.5g}" for k, v in values.items()})
    with file.open("a", newline="") as output:
        writer = csv.DictWriter(output, rows[0], lineterminator="\n")
        if not output.tell():
            writer.writeheader()
        writer.writerows(rows)


def as_audit(row: Row) -> Audit:
    """As much of an audit as the figures read."""
    gaps = Gaps(**{field.name: float(row[field.name]) for field in fields(Gaps)})
    settings = Settings(classifier=END_TO_END) if row["recipe"] == SUPERVISED else Settings()
    return Audit(gaps, settings, int(row["labels"]), 0, None, [], None, {}, {})


def table_row(name: str, rows: Sequence[Row]) -> str:
    """Each column's range over `rows`, in percent."""
    cells = [name, f"{int(rows[0]['labels']):,}"]
    for column in COLUMNS:
        values = [100 * float(row[column]) for row in rows]
        cells.append(" to ".join(dict.fromkeys(f"{end(values):.1f}" for end in (min, max))))
    return f"| {' | '.join(cells)} |"


def report(rows: Sequence[Row], subset: int, out: Path) -> None:
    few, whole = ([row for row in rows if (int(row["labels"]) == subset) == is_few] for is_few in (True, False))
    print(f"| Classifier | Labels | {' | '.join(COLUMNS.values())} |\n" + "|---" * (2 + len(COLUMNS)) + "|")
    print(table_row("Myrtle-5, end to end", [row for row in few if row["recipe"] == SUPERVISED]))
    for part in (few, whole):
        linear = [row for row in part if row["recipe"] != SUPERVISED]
        print(table_row(f"Linear, on each of the {len(linear)}", linear))
    for file, draw, part in (
        ("rrm-1.png", figures.bounds_by_encoder, whole),
        ("rrm-2.png", figures.gaps_by_encoder, few),
    ):
        draw({row["recipe"].partition("/")[0]: as_audit(row) for row in part}).savefig(out / file, dpi=130)


def main(argv: Sequence[str] | None = None) -> None:
    everything = [*ENCODERS, SUPERVISED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="a dataset's name, or a folder with train/ and test/")
    parser.add_argument("--recipes", nargs="+", choices=everything, default=everything, metavar="RECIPE")
    parser.add_argument("--runs", type=Path, default=Path("runs/benchmark"), help="the --out of cpu_recipes.py")
    parser.add_argument("--subset", type=int, default=4000, help="training images for Figure 2")
    parser.add_argument("--trials", type=int, default=2, help="noisy trials of the supervised network")
    parser.add_argument("--out", type=Path, default=Path("docs/figures"))
    args = parser.parse_args(argv)

    file, splits = args.out / "rrm.csv", open_source(args.data)
    if args.subset >= len(splits.train):
        parser.error(f"--subset must be under the {len(splits.train):,} training images.")
    require_same_setup(args.out / "rrm.json", file.is_file(), args.data, splits, subset=args.subset, trials=args.trials)
    numbers = torch.arange(len(splits.train))
    subset = Split(numbers, numbers).sample(args.subset).labels  # the images that `rrm --max_samples` takes

    def missing() -> list[str]:
        return [recipe for recipe in everything if recipe not in {row["recipe"] for row in read(file)}]

    for recipe in args.recipes:
        if recipe == SUPERVISED and recipe in missing():
            add(file, recipe, [audit_supervised(splits, subset, args.trials)])
        elif recipe in missing():
            add(file, recipe, audit_encoder(train(recipe, args.data, args.runs), splits, subset))
    if missing():
        print(f"The figures wait for {', '.join(missing())}.")
    else:
        report(read(file), args.subset, args.out)


if __name__ == "__main__":
    main()
