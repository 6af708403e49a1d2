"""The result of `diagnose`: as text, as diagnosis.json, as lists of images, and as a page that shows them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from ssl_framework.data.sources.manifests import manifest_rows
from ssl_framework.data.stores import Files
from ssl_framework.evaluation.diagnosis.inventory import Inventory
from ssl_framework.reports import formats
from ssl_framework.reports.groups import groups_html, pictured_groups
from ssl_framework.reports.pictures import thumbnail_of
from ssl_framework.reports.result import Document, writable_file, writable_folder
from ssl_framework.seeding import seeded_permutation
from ssl_framework.storage.locations import Place
from ssl_framework.storage.plain_files import as_text, write_csv
from ssl_framework.storage.user_files import discard

CLEANED, SUSPECTS = "cleaned.csv", "suspects.csv"
HEADER = ("Check", "Result")
LIKELY = 0.5
_GROUPS, _OF_A_GROUP, _IMAGES, _CLASSES, _OF_A_CLASS = 24, 3, 48, 8, 6
_SHIFT_HEADER = ("Class", "Images", "Held-out", "New", "Drop", "AUC", "")


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Document):
    """The result of `diagnose`. Its attributes are the keys of diagnosis.json: see docs/reference/findings.md."""

    encoder: str
    data: str
    findings: list[str]
    verdict: list[str]
    leaked: list[str]
    shifted_classes: list[str]
    copies: list[dict[str, Any]]
    outliers: list[str]
    blank: list[str]
    label_next: list[str]
    classes: list[str]
    checks: dict[str, Any]
    _inventory: Inventory
    _source: object
    _drop_suspects: int

    @property
    def suspects(self) -> list[tuple[str, str, str, float]]:
        """The rows of suspects.csv: each labelled training image's path, label, suggested class and score."""
        inventory, (rows, (scores, suggested)) = self._inventory, self._inventory.suspects
        ranked = zip(rows.tolist(), suggested.tolist(), scores.tolist(), strict=True)
        return [(inventory.paths[row], inventory.label_of(row), self.classes[c], score) for row, c, score in ranked]

    @property
    def has_manifest(self) -> bool:
        """Whether `save` writes cleaned.csv, which can only name images that are files."""
        return all(part.images and isinstance(part.images.images, Files) for part in self._inventory.parts.values())

    def save(self, out: Place) -> None:
        """Write diagnosis.json, diagnosis.html, suspects.csv and cleaned.csv to a folder."""
        folder = diagnosis_folder(out, self._source)
        self._write(folder, "diagnosis", "Diagnosis")
        suspects = ([*map(as_text, names), f"{score:.6g}"] for *names, score in self.suspects)
        self._write_rows(folder / SUSPECTS, ["path", "label", "suggested", "score"], suspects)
        if self.has_manifest:
            rows = manifest_rows(self._inventory.cleaned(self._drop_suspects), self.classes)
            header = ["path", "label", "split"]
            if groups := self._inventory.given_groups():
                header, rows = [*header, "group"], ([*row, group] for row, group in zip(rows, groups, strict=True))
            self._write_rows(folder / CLEANED, header, rows)
        else:  # an earlier diagnosis's manifest would pass for this one's
            discard(folder / CLEANED)

    def _write_rows(self, file: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        write_csv(file, header, rows, chain(self._inventory.paths, self.classes))

    def _setup(self) -> str:
        sizes = ", ".join(f"{len(part):,} {name}" for name, part in self._inventory.parts.items())
        sizes = f"{len(self._inventory.paths):,} images" + f" ({sizes})" * (len(self._inventory.parts) > 1)
        return f"{sizes} {f'in {len(self.classes):,} classes' if self.classes else 'without labels'}."

    def _text(self) -> str:
        table = formats.text_table(HEADER, _overview(self._inventory))
        return f"{formats.paragraphs([self._setup(), *self.verdict])}\n{table}"

    def _html(self) -> Iterator[str]:
        title = self.data if self.data == self.encoder else f"{self.data}, as {self.encoder} sees it"
        yield formats.note(f"{title}: {self._setup()}")
        yield from formats.findings(self.verdict)
        yield formats.table(HEADER, _overview(self._inventory))
        yield from _sections(self._inventory)


def diagnosis_folder(out: Place, data: object) -> Path:
    """Check that `out` can be written, and that neither of its lists is the `data`."""
    folder = writable_folder(out)
    for name in (CLEANED, SUSPECTS):
        writable_file(folder / name, [".csv"], data)
    return folder


def _overview(inventory: Inventory) -> Iterator[tuple[str, str]]:
    facts = inventory.checked.facts
    yield "Training images that repeat another", f"{facts['redundant_images']:,}"
    if facts["groups"] != "none":
        yield f"Groups, {facts['groups']}", f"{facts['group_count']:,} for {facts['images']:,} images"
    if inventory.classes:
        yield "Copies whose labels disagree", f"{facts['conflicting_images']:,}"
    for name, split in facts["splits"].items():
        yield f"Leaked {name} images", f"{split['leaked_images']:,} of {split['images']:,}"
        shift = split["shift"]
        if split["leaked_images"] and not math.isnan(split["accuracy"]):
            both = (_percent(split[key]) for key in ("accuracy", "accuracy_without_leaked"))
            yield "  accuracy with and without them", " and ".join(both)
        if not math.isnan(shift["drop"]):
            yield f"Accuracy on new {name} images", _percent(shift["test"], shift["test_se"])
        if shift["train_images"] > len(shift["by_class"]):  # a class's only image can't be held out and still be known
            yield "  on held-out training images", _percent(shift["held_out"], shift["held_out_se"])
        if not math.isnan(shift["auc"]):
            yield f"Telling {name} from training (AUC)", _auc(shift)
    if ranked := len(inventory.suspects[0]):
        yield "Labels to review", f"{_to_review(inventory):,} of {ranked:,}"
    if wrong := facts["wrong_labels"]:
        share = "{:.1f}% ({:.1f} to {:.1f})".format(*(100 * x for x in wrong.values()))
        yield "  disagreement with a sure classifier", share
    yield "Outliers", f"{len(inventory.outliers):,}"
    if facts["blank_images"]:
        yield "Blank images", f"{facts['blank_images']:,}"


def _sections(inventory: Inventory) -> Iterator[str]:
    yield from _copies(inventory)
    if len(images := [part.images for part in inventory.parts.values() if part.images]) == len(inventory.parts):
        yield from groups_html(pictured_groups(inventory.checked.rows, images, inventory.classes))
    for name, split in inventory.checked.facts["splits"].items():
        yield from _shift(inventory, name, split["shift"])
    yield from _suspects(inventory)
    about = "These lie unusually far from their nearest neighbours. They may be rare, damaged or from another dataset."
    yield from _listing(inventory, "Outliers", about, inventory.outliers)
    yield from _listing(inventory, "Blank images", "Each is one flat colour.", inventory.checked.blank.nonzero()[:, 0])
    about = "Each of these unlabelled images stands for many that are unlike the labelled ones, and those before it."
    yield from _listing(inventory, "What to label next", about, inventory.to_label)


def _copies(inventory: Inventory) -> Iterator[str]:
    if not (groups := inventory.copies):
        return
    yield formats.text("h2", "Copies")
    order = "Groups that leak from training come first, and then those whose labels disagree."
    yield formats.note(f"{_shown(len(groups), _GROUPS, 'groups')} {order}")
    cards = []
    for group in groups[:_GROUPS]:
        about = inventory.describe(group)
        marks = [f"{len(group):,} {'exact' if about['exact'] else 'near'} copies"]
        marks += ["leaked"] * bool(inventory.checked.leaked[group[-1]]) + ["labels disagree"] * about["conflicting"]
        shown = [*group[: min(_OF_A_GROUP, len(group)) - 1], group[-1]]  # the last is a leaked one, if any is
        cards.append(f"<div>{formats.text('h4', ', '.join(marks))}{_gallery(inventory, shown)}</div>")
    yield f'<div class="cards">{"".join(cards)}</div>'


def _shift(inventory: Inventory, name: str, shift: Mapping[str, Any]) -> Iterator[str]:
    yield formats.text("h2", f"Training images against {name} images")
    note = (
        f"A linear probe's accuracy on training images that it hasn't seen (held-out), and on the {name} images that "
        "are not copies (new). AUC says how well the features tell the two splits apart: 0.5 is not at all, and 1 is "
        "perfectly. ± is one standard error."
    )
    yield formats.note(note)
    by_class = sorted(shift["by_class"], key=lambda row: (not row["shifted"], -row["drop"]))
    rows = [_shift_row("All", shift), *(_shift_row(str(row["class"]), row) for row in by_class)]
    yield formats.table(_SHIFT_HEADER, rows[:21])
    if rows[21:]:
        yield formats.folded("The other classes", formats.table(_SHIFT_HEADER, rows[21:]))
    checked, tested = inventory.checked, inventory.rows_of(name)
    trained, tested = checked.is_training.nonzero()[:, 0], tested[~checked.leaked[tested]]
    shifted = [row["class"] for row in by_class if row["shifted"]][:_CLASSES]
    for title in shifted or ["All classes"] * shift["shifted"]:
        yield formats.text("h3", f"{title}: a sample of each split")
        for rows_of_split in (trained, tested):
            if shifted:
                rows_of_split = rows_of_split[inventory.labels[rows_of_split] == inventory.classes.index(title)]
            yield _gallery(inventory, rows_of_split[seeded_permutation(len(rows_of_split), 0)[:_OF_A_CLASS]].tolist())


def _shift_row(title: str, row: Mapping[str, Any]) -> list[str]:
    accuracies = (_percent(row[key], row[f"{key}_se"]) for key in ("held_out", "test", "drop"))
    return [title, f"{row['test_images']:,}", *accuracies, _auc(row), "shifted" * row["shifted"]]


def _suspects(inventory: Inventory) -> Iterator[str]:
    rows, (scores, suggested) = inventory.suspects
    if not len(rows):
        return
    yield formats.text("h2", "Labels to review")
    note = (
        "These are candidates for review, not proven mistakes: many are only hard images. A classifier that hasn't "
        f"seen an image gives it a score, and {_to_review(inventory):,} of {len(rows):,} score above {LIKELY:.0%}. "
        "suspects.csv ranks them all."
    )
    yield formats.note(note)
    count = min(_IMAGES, max(_IMAGES // 4, _to_review(inventory)))
    guesses = zip(suggested[:count].tolist(), scores[:count].tolist(), strict=True)
    yield _gallery(inventory, rows[:count].tolist(), [f"{inventory.classes[c]}? ({score:.0%})" for c, score in guesses])


def _listing(inventory: Inventory, title: str, about: str, rows: Tensor) -> Iterator[str]:
    if len(rows):
        yield formats.text("h2", title) + formats.note(f"{about} {_shown(len(rows), _IMAGES // 2, 'images')}")
        yield _gallery(inventory, rows[: _IMAGES // 2].tolist())


def _gallery(inventory: Inventory, rows: Sequence[int], remarks: Iterable[str] = ()) -> str:
    def caption(row: int, remark: str) -> list[str]:
        where = inventory.split_of(row) * (len(inventory.parts) > 1)
        end_of_path = Path(*Path(inventory.paths[row]).parts[-3:])
        return [inventory.label_of(row) or "no label", remark or where, str(end_of_path)]

    pairs = zip(rows, list(remarks) or [""] * len(rows), strict=True)
    return formats.gallery((_thumbnail(inventory, row), caption(row, remark)) for row, remark in pairs)


def _thumbnail(inventory: Inventory, row: int) -> Image.Image | None:
    images, position = inventory.image_of(row)
    return thumbnail_of(images, position) if images else None


def _to_review(inventory: Inventory) -> int:
    return int((inventory.suspects[1].scores > LIKELY).sum())


def _shown(count: int, most: int, noun: str) -> str:
    return f"These are the first {most} of {count:,} {noun}; diagnosis.json lists them all." * (count > most)


def _percent(value: float, error: float = math.nan) -> str:
    return "none" if math.isnan(value) else f"{value:.1%}" + f" ± {100 * error:.1f}" * (error > 0)


def _auc(row: Mapping[str, Any]) -> str:
    return "too few" if math.isnan(row["auc"]) else f"{row['auc']:.2f} ± {row['auc_se']:.2f}"
