"""rrm.json, and a report.html that needs no other file."""

import base64
import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ssl_framework.atomic import write_atomically
from ssl_framework.evaluation.rrm import figures, wording
from ssl_framework.evaluation.rrm.audit import Audit

FORMAT = 1

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1b1b; background: #fff; max-width: 54rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd }
img { width: 100% }
.table { overflow-x: auto }
table { border-collapse: collapse; width: 100%; margin: 1rem 0; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #eee; text-align: right; white-space: pre }
tr > :first-child { text-align: left; white-space: pre-wrap; min-width: 9rem }
td:nth-child(2):nth-last-child(2), th:nth-child(2):nth-last-child(2) { text-align: left; color: #555 }
.note { color: #555; font-size: .9rem }
.finding { background: #f1f6fa; border-left: 4px solid #0072b2; padding: .6rem 1rem }
"""
_EXPERIMENTS = {
    "sweep_eta": ("Noise level (Figure D.1)", lambda a: figures.sweep(a.experiments["sweep_eta"], "eta", "η")),
    "copies": (
        "Augmentation (Figure 5)",
        lambda a: figures.sweep(a.experiments["copies"], "copies", "Augmented copies"),
    ),
    "convergence": ("Convergence in trials (Figure D.2)", lambda a: figures.convergence(a.experiments["convergence"])),
    "random_labels": ("Random labels (Table D.1)", figures.random_labels),
    "margin": ("The margin bound (Lemma F.1)", figures.margin),
    "refit": ("Performance on the table (Theorem 3.2)", figures.refit),
}


def write_report(audits: Mapping[str, Audit], folder: str | os.PathLike[str]) -> None:
    """Write rrm.json and report.html for audits by name. The first one's fields are the JSON's top level."""
    results = [{"encoder": name, **audit.as_dict()} for name, audit in audits.items()]
    content = {"format": FORMAT, **results[0], **({"encoders": results} if len(results) > 1 else {})}
    write_atomically(Path(folder, "rrm.json"), json.dumps(_without_nan(content), indent=2) + "\n")
    write_atomically(Path(folder, "report.html"), "\n".join(_page(audits)))


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _page(audits: Mapping[str, Audit]) -> Iterator[str]:
    yield '<!doctype html><html lang="en"><head><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1"><title>RRM audit</title>'
    yield f"<style>{_STYLE}</style></head><body><h1>RRM audit</h1>"
    yield _text(
        "p",
        "A simple classifier is fitted to an encoder's frozen features, once with the true labels and again in trials "
        "where a share η of them is wrong. Its generalization gap is at most the sum of three gaps: robustness, "
        "rationality and memorization.",
    )
    named = {f"{number}. {name}" if len(audits) > 1 else name: a for number, (name, a) in enumerate(audits.items(), 1)}
    if len(named) > 1:
        yield from _comparison(named)
    for name, audit in named.items():
        yield from _section(name, audit)
    yield _text(
        "p",
        "± is one standard error across trials. Figures, tables and theorems are numbered as in Bansal, Kaplun and "
        "Barak, “For self-supervised learning, rationality implies generalization, provably” (2021).",
        "note",
    )
    yield "</body></html>"


def _comparison(audits: Mapping[str, Audit]) -> Iterator[str]:
    yield _text("h2", "Side by side (Figures 1 and 2)")
    columns = {
        "test": "Test",
        "generalization_gap": "Gap",
        "rrm_bound": "RRM bound",
        "memorization_bound": "Memorization bound",
    }
    rows = ([name, *(wording.cell(audit, field) for field in columns)] for name, audit in audits.items())
    yield _table(["Encoder", *columns.values()], rows)
    yield _image(
        figures.bounds_by_encoder(list(audits.values())), "Each encoder's bounds against its generalization gap"
    )
    yield _image(figures.gaps_by_encoder(list(audits.values())), "Each encoder's three gaps")


def _section(name: str, audit: Audit) -> Iterator[str]:
    yield _text("h2", name) + _text("p", wording.setup(audit), "note")
    yield from (_text("p", finding, "finding") for finding in wording.findings(audit))
    yield _image(figures.overview(audit), "The four accuracies, and the three gaps between them")
    rows = ([title, meaning, wording.cell(audit, field)] for field, (title, meaning) in wording.ROWS.items())
    yield _table(["Quantity", "Meaning", "Value"], rows)
    for experiment, finding in wording.experiment_findings(audit).items():
        title, draw = _EXPERIMENTS[experiment]
        yield _text("h3", title) + _text("p", finding) + _image(draw(audit), title)
    by_class = (
        [str(label), f"{samples:,}", *("" if math.isnan(share) else f"{share:.1%}" for share in shares)]
        for label, samples, *shares in zip(audit.classes, *audit.by_class.values(), strict=True)
    )
    table = _table(["Class", "Samples", "Train", "Test", "Train(η)", "NTrain(η)"], by_class)
    yield f"<details{' open' * (len(audit.classes) <= 20)}><summary>By class</summary>{table}</details>"


def _text(tag: str, text: str, style: str = "") -> str:
    """The only way in which text enters the page, so all of it is escaped."""
    attribute = f' class="{style}"' if style else ""
    return f"<{tag}{attribute}>{escape(text)}</{tag}>"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(_text("th", title) for title in header), *("".join(_text("td", c) for c in row) for row in rows)]
    return f'<div class="table"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _image(figure: Figure, description: str) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return (
        f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}">'
    )
