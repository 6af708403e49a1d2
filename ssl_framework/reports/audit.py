"""The result of an audit: as text, as rrm.json, and as a report.html that needs no other file."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from ssl_framework.evaluation.rrm import figures, wording
from ssl_framework.evaluation.rrm.audit import Audit
from ssl_framework.evaluation.rrm.gaps import Gaps
from ssl_framework.reports import formats
from ssl_framework.reports.result import Result, writable_folder
from ssl_framework.storage.locations import Place
from ssl_framework.storage.plain_files import write_json

FORMAT = 1
_HEADER = ("Quantity", "Meaning", "Value")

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


class Audits(Result, Audit):
    """The result of `audit`. It is the `Audit` of the first input, with `by_name` for an `Audit` of each."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # by identity, as for the other results

    def __init__(self, by_name: dict[str, Audit]) -> None:
        super().__init__(**vars(next(iter(by_name.values()))))
        self.by_name = by_name

    def save(self, out: Place) -> None:
        """Write rrm.json and report.html to a folder."""
        write_report(self.by_name, writable_folder(out))

    def _text(self) -> str:
        return "\n".join(summary(name, audit) for name, audit in self.by_name.items())

    def _html(self) -> Iterable[str]:
        return page_body(self.by_name)


def write_report(audits: Mapping[str, Audit], folder: Place) -> None:
    """Write rrm.json and report.html for named audits. The first audit's fields form the top level of the JSON."""
    results = [{"encoder": name, **audit.as_dict()} for name, audit in audits.items()]
    content = {"format": FORMAT, **results[0], **({"encoders": results} if len(results) > 1 else {})}
    write_json(Path(folder, "rrm.json"), content)
    formats.write_page(Path(folder, "report.html"), "RRM audit", page_body(audits))


def summary(name: str, audit: Audit, fields: Iterable[str] = wording.ROWS) -> str:
    """An audit as text for the terminal."""
    shown = [field for field in fields if field in wording.informative(audit)]
    table = formats.text_table(_HEADER, _rows(audit.headline, shown), text_columns=2)
    verdict = formats.paragraphs([wording.setup(audit), *audit.verdict])
    remarks = formats.paragraphs([*wording.remarks(audit), *wording.experiment_findings(audit).values()])
    return "\n".join([name, verdict, table, remarks, ""])


def _rows(gaps: Gaps, fields: Iterable[str]) -> list[list[str]]:
    return [[*wording.ROWS[field], wording.cell_of(gaps, field)] for field in fields]


def page_body(audits: Mapping[str, Audit]) -> Iterator[str]:
    yield formats.text(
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
    yield formats.text(
        "p",
        "± is one standard error across trials. Figures, tables and theorems are numbered as in Bansal, Kaplun and "
        "Barak, “For self-supervised learning, rationality implies generalization, provably” (2021).",
        "note",
    )


def _comparison(audits: Mapping[str, Audit]) -> Iterator[str]:
    yield formats.text("h2", "Side by side (Figures 1 and 2)")
    fields = "test", "generalization_gap", "rrm_bound", "memorization_bound"
    rows = ([name, *(wording.cell(audit, field) for field in fields)] for name, audit in audits.items())
    yield formats.table(["Encoder", "Test", "Gap", "RRM bound", "Memorization bound"], rows)
    numbered = {str(number): audit for number, audit in enumerate(audits.values(), 1)}
    yield formats.image(figures.bounds_by_encoder(numbered), "Each encoder's bounds against its generalization gap")
    yield formats.image(figures.gaps_by_encoder(numbered), "Each encoder's three gaps against its test accuracy")


def _section(name: str, audit: Audit) -> Iterator[str]:
    yield formats.text("h2", name) + formats.note(wording.setup(audit))
    yield from formats.findings(audit.verdict)
    yield from (formats.text("p", remark) for remark in wording.remarks(audit))
    yield formats.image(figures.overview(audit), "The four accuracies, and the three gaps between them")
    yield formats.table(_HEADER, _rows(audit.headline, wording.informative(audit)))
    if audit.conditioned:
        note = "The figures above sum over each sample's own noise exactly. These count only the noise that was drawn."
        everything = formats.note(note) + formats.table(_HEADER, _rows(audit.gaps, wording.ROWS))
        yield formats.folded("The paper's estimator", everything)
    elif vacuous := [field for field in wording.ROWS if field not in wording.informative(audit)]:
        yield formats.folded("Vacuous bounds", formats.table(_HEADER, _rows(audit.gaps, vacuous)))
    for experiment, finding in wording.experiment_findings(audit).items():
        title, draw = _EXPERIMENTS[experiment]
        yield formats.text("h3", title) + formats.text("p", finding) + formats.image(draw(audit), title)
    by_class = (
        [str(label), f"{samples:,}", *("" if math.isnan(share) else f"{share:.1%}" for share in shares)]
        for label, samples, *shares in zip(audit.classes, *audit.by_class.values(), strict=True)
    )
    table = formats.table(["Class", "Samples", "Train", "Test", "Train(η)", "NTrain(η)"], by_class)
    yield formats.folded("By class", table, is_open=len(audit.classes) <= 20)
