"""The result of `compare`: as text, as comparison.json and as a page."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ssl_framework.data.targets import ANOMALY
from ssl_framework.evaluation.folds import CROSS_VALIDATED
from ssl_framework.evaluation.protocols import in_words
from ssl_framework.evaluation.ranking import Contender
from ssl_framework.evaluation.tasks import task_named
from ssl_framework.reports import formats
from ssl_framework.reports.groups import Group, groups_html
from ssl_framework.reports.result import Document, writable_folder
from ssl_framework.storage.locations import Place
from ssl_framework.types import in_pixels

COLUMNS = ("Against the first", "Parameters", "Size", "Images/s")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Document):
    """The result of `compare`, with the keys of comparison.json as attributes. `encoders` has the best first."""

    encoders: list[Contender]
    recommended: str
    recommendation: str
    data: str
    task: str
    classes: list[str]
    folds: int
    repeats: int
    seed: int
    device: str
    cautions: list[str]
    baseline: float
    balanced_baseline: float
    uneven: bool
    samples: int
    scored_groups: int
    unscorable: int
    unscored_classes: int
    cut: int
    trained_on: int
    left_out_as_seen: int
    protocol: str
    groups: str
    _groups: list[Group]

    def save(self, out: Place) -> None:
        """Write comparison.json and comparison.html to a folder."""
        self._write(writable_folder(out), "comparison", "Comparison of encoders")

    def _content(self) -> dict[str, Any]:
        return super()._content() | {"encoders": list(map(asdict, self.encoders))}

    def _text(self) -> str:
        table = formats.text_table(*self._table())
        return "\n".join([formats.paragraphs([self._setup()]), table, self.recommendation, *self.cautions])

    def _html(self) -> Iterator[str]:
        yield formats.text("h2", self.data)
        yield formats.text("p", self.recommendation, "finding")
        yield from (formats.text("p", caution) for caution in self.cautions)
        yield formats.table(*self._table())
        yield formats.image(
            _figure(self.encoders, self.uneven, task_named(self.task).title),
            "Each encoder's score, with the interval of its difference",
        )
        yield formats.note(self._setup())
        yield from groups_html(self._groups)

    def _table(self) -> tuple[list[str], list[list[str]]]:
        """Features have no network to describe."""
        header = ["Encoder", *["Balanced"] * self.uneven, task_named(self.task).title, *COLUMNS]
        width = len(header) - 3 * all(each.parameters is None for each in self.encoders)
        return header[:width], [row[:width] for row in self._rows()]

    def _setup(self) -> str:
        how = f"by {self.repeats} x {self.folds}-fold cross-validation"
        how = how if self.protocol == CROSS_VALIDATED else "after fitting it to the training images"
        probe = "A bank of normal patches" if self.task == ANOMALY else "A linear probe"
        classes = f" in {len(self.classes):,} classes" * (bool(self.classes) and self.task != ANOMALY)
        sentences = [f"{probe} on {self.samples:,} images{classes}, {how}."]
        sentences += in_words(vars(self))
        if self.uneven:
            sentences.append("The classes are uneven, so the ranking and the differences are in balanced accuracy.")
        return " ".join([*sentences, f"Ranges are 95% intervals. Speeds are on {self.device}."])

    def _rows(self) -> Iterator[list[str]]:
        for place, each in enumerate(self.encoders):
            points = (100 * value for value in (each.difference, *each.interval))
            against = "{:+.1f} ({:+.1f} to {:+.1f})".format(*points) if place else ""
            network = ["", "", ""]
            if each.parameters is not None:
                network = [
                    f"{each.parameters / 1e6:.3g}M",
                    in_pixels(each.image_size or 0),
                    f"{each.images_per_second:,.0f}",
                ]
            yield [each.name, *self._accuracies(each.balanced_accuracy or 0, each.accuracy), against, *network]
        yield ["Ignoring the image", *self._accuracies(self.balanced_baseline, self.baseline), "", "", "", ""]

    def _accuracies(self, balanced: float, plain: float) -> list[str]:
        return [*[f"{balanced:.1%}"] * self.uneven, f"{plain:.1%}"]


def _figure(ranked: Sequence[Contender], uneven: bool, title: str) -> Figure:
    figure = Figure(figsize=(9.5, 1.1 + 0.45 * len(ranked)), layout="constrained")
    axes, best = figure.subplots(), (ranked[0].balanced_accuracy or 0) if uneven else ranked[0].accuracy
    axes.axvline(best, color="grey", lw=1, ls=":")
    for place, each in enumerate(ranked):
        axes.plot([best + end for end in each.interval], [place, place], color=formats.BLUE)
        axes.plot(best + each.difference, place, "o", color=formats.BLUE)
    names = [each.name if len(each.name) <= 40 else f"...{each.name[-37:]}" for each in ranked]
    axes.set_yticks(range(len(ranked)), names, parse_math=False)
    axes.set(
        ylim=(len(ranked) - 0.5, -0.5),
        xlabel=f"{'Balanced accuracy' if uneven else title}. A bar that reaches the dotted line is a tie",
    )
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure
