"""Audits on the screen."""

from collections.abc import Collection, Mapping

from rich import box
from rich.console import Console
from rich.table import Table

from ssl_framework.evaluation import Audit
from ssl_framework.evaluation.rrm import wording

BRIEF = ("generalization_gap", *wording.GAPS, "memorization_bound", "bound_floor")


def print_audits(audits: Mapping[str, Audit], fields: Collection[str] = wording.ROWS) -> None:
    console = Console(markup=False, emoji=False, highlight=False)  # names are text
    for name, audit in audits.items():
        console.print(name, style="bold", soft_wrap=True)
        console.print(wording.setup(audit), style="dim")
        table = Table("Quantity", "Meaning", box=box.SIMPLE_HEAD)
        table.add_column("Value", justify="right")
        for field in fields:
            table.add_row(*wording.ROWS[field], wording.cell(audit, field))
        console.print(table)
        for sentence in [*wording.findings(audit), *wording.experiment_findings(audit).values()]:
            console.print(sentence, end="\n\n")
