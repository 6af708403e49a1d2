"""rrm.json, and a report.html that needs no other file."""

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ssl_framework.evaluation import page
from ssl_framework.evaluation.rrm import figures, wording
from ssl_framework.evaluation.rrm.audit import Audit

FORMAT = 1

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
    page.write_json(Path(folder, "rrm.json"), content)
    page.write_page(Path(folder, "report.html"), "RRM audit", _body(audits))


def _body(audits: Mapping[str, Audit]) -> Iterator[str]:
    yield page.text(
        "p",
        "A classifier is fitted once with the true labels, and again in trials where a share η of them is wrong: a "
        "simple one on an encoder's frozen features, or a whole network end to end. Its generalization gap is at most "
        "the sum of three gaps: robustness, rationality and memorization.",
    )
    named = {f"{number}. {name}" if len(audits) > 1 else name: a for number, (name, a) in enumerate(audits.items(), 1)}
    if len(named) > 1:
        yield from _comparison(named)
    for name, audit in named.items():
        yield from _section(name, audit)
    yield page.text(
        "p",
        "± is one standard error across trials. Figures, tables and theorems are numbered as in Bansal, Kaplun and "
        "Barak, “For self-supervised learning, rationality implies generalization, provably” (2021).",
        "note",
    )


def _comparison(audits: Mapping[str, Audit]) -> Iterator[str]:
    yield page.text("h2", "Side by side (Figures 1 and 2)")
    columns = {
        "test": "Test",
        "generalization_gap": "Gap",
        "rrm_bound": "RRM bound",
        "memorization_bound": "Memorization bound",
    }
    rows = ([name, *(wording.cell(audit, field) for field in columns)] for name, audit in audits.items())
    yield page.table(["Encoder", *columns.values()], rows)
    numbered = {str(number): audit for number, audit in enumerate(audits.values(), 1)}
    yield page.image(figures.bounds_by_encoder(numbered), "Each encoder's bounds against its generalization gap")
    yield page.image(figures.gaps_by_encoder(numbered), "Each one's three gaps against its test accuracy")


def _section(name: str, audit: Audit) -> Iterator[str]:
    yield page.text("h2", name) + page.text("p", wording.setup(audit), "note")
    yield from (page.text("p", finding, "finding") for finding in wording.findings(audit))
    yield page.image(figures.overview(audit), "The four accuracies, and the three gaps between them")
    rows = ([title, meaning, wording.cell(audit, field)] for field, (title, meaning) in wording.ROWS.items())
    yield page.table(["Quantity", "Meaning", "Value"], rows)
    for experiment, finding in wording.experiment_findings(audit).items():
        title, draw = _EXPERIMENTS[experiment]
        yield page.text("h3", title) + page.text("p", finding) + page.image(draw(audit), title)
    by_class = (
        [str(label), f"{samples:,}", *("" if math.isnan(share) else f"{share:.1%}" for share in shares)]
        for label, samples, *shares in zip(audit.classes, *audit.by_class.values(), strict=True)
    )
    table = page.table(["Class", "Samples", "Train", "Test", "Train(η)", "NTrain(η)"], by_class)
    yield f"<details{' open' * (len(audit.classes) <= 20)}><summary>By class</summary>{table}</details>"
