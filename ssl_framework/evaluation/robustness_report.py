"""A robustness result as text, robustness.json, and a robustness.html that needs no other file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ssl_framework.data.corruptions import SEVERITIES
from ssl_framework.errors import setting
from ssl_framework.evaluation import formats

FORMAT = 1
HEADER = ("Corruption", "Error", "CE", "Relative CE")


def summary_rows(result: Mapping[str, Any]) -> Iterator[list[str]]:
    yield ["Clean", _percent(result["clean_error"]), "", ""]
    if result["corruptions"]:
        for name, row in result["corruptions"].items():
            yield [_title(name, row), *(_percent(row[key]) for key in ("error", "ce", "relative_ce"))]
        means = result["partial"] or result
        title = f"Partial mean of {len(means['over'])}" if result["partial"] else "Mean of the 15"
        yield [title, *(_percent(means[key]) for key in ("mean_error", "mce", "mrce"))]
    if renditions := result["renditions"]:
        yield [f"Renditions of {renditions['classes']:,} classes", _percent(renditions["error"]), "", ""]


def notes(result: Mapping[str, Any]) -> Iterator[str]:
    if result["generated"]:
        yield "These corruptions were generated from your images, so the errors don't compare with published ones."
    if result["selected_on_validation_corruptions"]:
        head = f"lr {result['lr']:g}" if result["lr"] else f"penalty {result['penalty']:.1g}"
        yield f"The head ({head}) was chosen on corruptions of the same test images, so its errors are optimistic."
    if partial := result["partial"]:
        cut = ", ".join([*partial["missing"], *result["cut"]][:3])
        count = len(partial["missing"]) + len(result["cut"])
        yield f"The data is partial: {count} of its sets are missing or short, such as {cut}. There is no mCE."
    if (result["renditions"] or {}).get("partial"):
        yield "The renditions are partial: some of ImageNet-R's 200 classes have no images."
    if result["corruptions"]:
        by = result["normalised_by"]
        yield f"CE is relative to {by}." if by else f"For CE, give an encoder to compare with as {setting('baseline')}."
        if by and any(row["ce"] is not None and row["relative_ce"] is None for row in result["corruptions"].values()):
            yield "Where a corruption doesn't hurt the baseline there is no relative CE, and then no mean of them."


def write_robustness(result: Mapping[str, Any], folder: Path) -> None:
    formats.write_json(folder / "robustness.json", {"format": FORMAT, **result})
    formats.write_page(folder / "robustness.html", "Robustness", page_body(result))


def page_body(result: Mapping[str, Any]) -> Iterator[str]:
    yield formats.text("h2", result["encoder"])
    yield from (formats.text("p", note, "finding") for note in notes(result))
    yield formats.table(HEADER, summary_rows(result))
    if result["corruptions"]:
        yield formats.image(heat_map(result), "The error for each corruption and severity")


def heat_map(result: Mapping[str, Any]) -> Figure:
    rows = result["corruptions"]
    errors = np.array([row["errors"] for row in rows.values()], float)
    figure = Figure(figsize=(7, 1.1 + 0.28 * len(rows)), layout="constrained")
    axes = figure.add_subplot(
        title="Top-1 error, %" + " (generated corruptions)" * result["generated"], xlabel="Severity"
    )
    axes.imshow(errors, cmap="OrRd", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(SEVERITIES)), list(map(str, SEVERITIES)))
    axes.set_yticks(range(len(rows)), [_title(name, row) for name, row in rows.items()])
    for (y, x), error in np.ndenumerate(errors):
        label = "missing" if np.isnan(error) else f"{100 * error:.0f}"
        axes.text(x, y, label, ha="center", va="center", color="white" if error > 0.65 else "black", size=9)
    return figure


def _title(name: str, row: Mapping[str, Any]) -> str:
    return name.replace("_", " ") + " (validation)" * row["validation"]


def _percent(value: float | None) -> str:
    return "" if value is None else f"{value:.1%}"
