"""What `fit` and `validate` print at the end."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from pytorch_lightning import LightningModule, Trainer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ssl_framework.callbacks import BeforeAfter, RRMGaps
from ssl_framework.cli.progress import on_screen
from ssl_framework.cli.rrm_summary import BRIEF, print_audits
from ssl_framework.methods import Classifier, Method

_TITLES = {
    "top1": "Top-1",
    "top5": "Top-5",
    "chosen_lr": "Learning rate, chosen on held-out training images",
    "ridge_top1": "Linear classifier (ridge), top-1",
    "probe_top1": "Online probe, top-1",
    "probe_top5": "Online probe, top-5",
    "knn_top1": "kNN, top-1",
    "rank": "Effective rank (RankMe)",
    "spread": "Spread",
    "loss": "Loss",
    "return": "Mean return",
    "human_normalized": "Human-normalised score",
}


def print_scores(trainer: Trainer, metrics: Mapping[str, float]) -> None:
    scores = {name.removeprefix("val/"): value for name, value in metrics.items() if name.startswith("val/")}
    before: dict[str, float] = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, BeforeAfter) and callback.after:
            before, scores = callback.before, scores | callback.after
    if not scores:
        return
    columns = {"Untrained": before, "Trained": scores} if before else {"Score": scores}
    table = Table("Validation split", box=box.SIMPLE_HEAD)
    for title in columns:
        table.add_column(title, justify="right")
    for name in {name: None for name in [*_TITLES, *scores] if name in scores}:
        cells = (on_screen(name, column[name]) if name in column else "" for column in columns.values())
        table.add_row(Text(_TITLES.get(name, name)), *cells)
    Console().print(table)


def print_audit(trainer: Trainer) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, RRMGaps) and callback.audit:
            print_audits({"Why it generalises (RRM audit; figures are in report.html)": callback.audit}, BRIEF)


def print_files(folder: Path, imports: list[str], model: LightningModule) -> None:
    shown = Path(os.path.relpath(folder)) if folder.absolute().is_relative_to(Path.cwd()) else folder
    print(f"Files are in {shown}: {', '.join(sorted(path.name for path in folder.glob('[!.]*')))}")
    if (folder / "last.ckpt").is_file():
        checkpoint = str(shown / "last.ckpt")

        def command(*words: str) -> str:
            return shlex.join(["ssl-framework", *words, *imports])

        steps = {
            "Measure it again": command("validate", "--ckpt_path", checkpoint),
            "Use it in Python": f"encoder = ssl_framework.load_encoder({checkpoint!r})",
            "Export it": command("export", "--encoder", checkpoint, "--out", "encoder"),
        }
        if isinstance(model, Classifier):
            steps["Label images"] = command(
                "predict", "--classifier", checkpoint, "--data", "FOLDER", "--out", "labels.csv"
            )
        elif isinstance(model, Method):
            steps["Train on your own"] = "ssl-framework fit -c relic/folder --data.source FOLDER"
        steps["See what else"] = "ssl-framework recipes"
        print("\nNext:", *(f"  {title:18}  {step}" for title, step in steps.items()), sep="\n")
