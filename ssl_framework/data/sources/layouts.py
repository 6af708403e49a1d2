"""Works out, from a manifest's content, how it is separated, where its header is, and what its columns hold."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ssl_framework.console import announce
from ssl_framework.data.labels import whole
from ssl_framework.data.sources.columns import (
    are_numeric_labels,
    count_usual_titles,
    group_places,
    like_labels,
    listed,
    mask_titles,
    part_of,
    places_in,
    tell_of_other_labels,
    usual_places,
)
from ssl_framework.data.sources.finding import Finder, is_image_name
from ssl_framework.data.sources.label_studio import bookkeeping
from ssl_framework.data.sources.tables import Reading, Row, readings, top_rows
from ssl_framework.errors import InputError, setting
from ssl_framework.storage.locations import Table

IsImage = Callable[[str], object]

ROBOFLOW = "_classes.csv"


@dataclass(frozen=True)
class Layout:
    """Where a manifest's data is.

    Attributes:
        titles: The header's cells, or None if there is no header.
        top: The first rows of data.
        path: The column of the images.
    """

    manifest: Path
    reading: Reading
    titles: list[str] | None
    top: list[Row]
    path: int

    @cached_property
    def header(self) -> list[str]:
        """Without titles, the columns go by their numbers."""
        return self.titles or [str(n + 1) for n in range(max(_width(cells) for _, cells in self._rows()))]

    def data_rows(self) -> Iterator[Row]:
        """The rows below the header, each at least as wide as it."""
        width = _width(self.header)
        for line, cells in self._rows():
            if any(cells[width:]):
                fix = "Put names with separators in quotes."
                raise InputError(f"{self.manifest}, line {line} has more cells than the header. {fix}")
            yield line, cells + [""] * (len(self.header) - len(cells))

    def first_names(self) -> list[str]:
        return [_at(cells, self.path) for _, cells in self.top]

    def masks(self, table: Table) -> list[int]:
        """The place of the masks, if any. A column called mask may also say who wears one."""
        places = [place for place in places_in(table, "mask", self.header) if place != self.path]
        return [n for n in places if table.get("mask_column") is not None or any(map(is_image_name, self._cells(n)))]

    def roles(
        self, table: Table, with_labels: bool, with_groups: bool, needs_labels: bool = False
    ) -> tuple[list[int], list[int], list[int]]:
        """The places of the label, the split and the group. Whatever was guessed is announced.

        For a job that `needs_labels`, the only other column is the label if it holds numbers.
        """
        header, fix = self.header, setting("data.label_column")
        if not any(table.get(f"{kind}_column") for kind in ("label", "split", "group")) and (
            flags := self._roboflow_classes()
        ):  # one may be called person or set
            return flags if with_labels else [], [], []
        masks, splits, added = self.masks(table), places_in(table, "split", header), bookkeeping(header)
        labels = [n for n in places_in(table, "label", header) if n not in masks]
        known = (self.path, *labels, *splits, *masks, *added)
        others = [n for n, title in enumerate(header) if title and n not in known]
        if table.get("split_column") is None:
            splits = splits or [n for n in others if self._holds_splits(n)][:1]
        taken = [self.path, *labels, *splits, *masks]
        groups = group_places(table, header, taken, str(self.manifest), self._cells) if with_groups else []
        others = [n for n in others if n not in (*splits, *groups)]
        if self.titles is None:
            labels = labels or [n for n in others if n > self.path][:1]
        if added:  # Label Studio's answers are named as the user chose, and its templates call them "choice"
            labels = labels or (others if len(others) == 1 else [n for n in others if header[n].lower() == "choice"])
        if needs_labels and len(others) == 1 and not (labels or masks or table.get("mask_folder")):
            labels = [n for n in others if are_numeric_labels(header[n], self._cells(n))]
        if with_labels:
            unused = [header[n] for n in others if n not in labels]
            alike = unused if added else like_labels(unused)
            tell_of_other_labels(str(self.manifest), [header[n] for n in labels], alike, table)
        roles = {"path": [self.path], "label": labels if with_labels else [], "split": splits}
        guessed = {
            kind: places[0] for kind, places in roles.items() if places and places != places_in(table, kind, header)
        }
        if guessed and len(header) > 1:
            what = ", ".join(f"{self._called(place)} as the {kind}" for kind, place in guessed.items())
            hint = f" {fix} chooses another label." * ("label" in guessed and len(others) > 1)
            announce(f"{self.manifest}{' has no header' * (self.titles is None)}: taking {what}.{hint}")
        if with_labels and others and not (labels or masks or table.get("mask_folder")):
            titles = listed(sorted((header[n] for n in others), key=lambda title: not like_labels([title])))
            announce(f"{self.manifest} has no column called label, so it is unlabelled. {fix} can name one: {titles}.")
        return roles["label"], splits, groups

    def _rows(self) -> Iterator[Row]:
        for line, cells in self.reading():
            is_comment = cells[0].startswith("#") and not any(map(is_image_name, cells))
            if line >= self.top[0][0] and not is_comment and cells != self.titles:
                yield line, cells

    def _cells(self, place: int) -> Iterator[str]:
        return (_at(row, place) for _, row in self._rows())

    def _roboflow_classes(self) -> list[int]:
        """In Roboflow's table, every column but the first is a class. A user may have added others."""
        if self.manifest.name.lower() != ROBOFLOW or not self.titles:
            return []
        places = [n for n, title in enumerate(self.titles) if title and n != self.path]
        flags = [n for n in places if all(whole(_at(cells, n)) in ("0", "1", "") for _, cells in self.top)]
        others = [self.titles[n] for n in places if n not in flags]
        if not flags or count_usual_titles(others):
            return []
        if others:
            announce(f"{self.manifest}: ignoring {listed(others)}, as the column of a class holds only 0 and 1.")
        return flags

    def _holds_splits(self, place: int) -> bool:
        parts = (part_of(cell, "") for cell in self._cells(place) if cell)
        return bool(next(parts, None)) and all(parts)

    def _called(self, place: int) -> str:
        return repr(self.titles[place]) if self.titles and self.titles[place] else f"column {place + 1}"


def layout_of(manifest: Path, table: Table, finder: Finder) -> Layout:
    """Look for a column of paths, then for names that can be found with or without an extension, then for any names."""
    tops = [(reading, top_rows(reading)) for reading in readings(manifest)]
    sure: list[IsImage] = [finder.exists, lambda cell: is_image_name(cell) and finder.matches(cell)]
    for is_image in (*sure, finder.matches, is_image_name):
        found = [each for top in tops if (each := _read_as(manifest, table, *top, is_image, is_image not in sure))]
        if found:
            best = max(found, key=lambda layout: _fit(layout, is_image, tops[-1][0]))
            if best.reading is tops[-1][0] and not best.titles and len({len(cells) for _, cells in best.top}) > 1:
                raise InputError(f"The rows of {manifest} have different numbers of words. Separate cells by commas.")
            return (
                best
                if table.get("path_column") is None
                else replace(best, path=places_in(table, "path", best.header)[0])
            )
    if len(tops) == 1:
        list(tops[0][0]())  # this raises a JSON file's own error, which says more
    if any(len(rows) == 1 and usual_places("path", rows[0][1]) for _, rows in tops):
        raise InputError(f"{manifest} lists no images. Add a row for each.")
    fix = f"Add a column of their paths, or name their folder with {setting('data.image_folder')}."
    raise InputError(f"{manifest} has no column of images that are in {finder.folder}, with any extension. {fix}")


def _read_as(
    manifest: Path, table: Table, reading: Reading, rows: list[Row], is_image: IsImage, may_overrule_titles: bool
) -> Layout | None:
    added = {place for _, cells in rows for place in bookkeeping(cells)}
    if table.get("path_column") is None:
        added |= {place for _, cells in rows for place in mask_titles(table, cells)}
    hits = [
        {(place, cell) for place, cell in enumerate(cells) if cell and place not in added and is_image(cell)}
        if any(map(is_image_name, cells)) or not usual_places("path", cells) or number
        else set()  # a header, though there may be a file called image.png
        for number, (_, cells) in enumerate(rows)
    ]
    if not (counts := Counter(place for place, _ in set().union(*hits))):
        return None
    fullest, start = max(sorted(counts), key=counts.__getitem__), next(n for n, found in enumerate(hits) if found)
    while start and is_image_name(_at(rows[start - 1][1], fullest)):  # the first files may be missing
        start -= 1
    titles, start = _header_above(rows, start)
    usual = usual_places("path", titles or ())
    if usual and not may_overrule_titles and not counts.keys() & usual:
        return None

    def likelihood(place: int) -> tuple[bool, bool, int]:
        """Prefer a title that suggests files, since a column of row numbers may match file names too."""
        title = _at(titles or (), place).lower()
        return bool(re.search(r"image|img|file|path|(?<!un)name|id\b", title)), bool(title), counts[place]

    by_content = max(sorted(counts), key=likelihood)
    return Layout(manifest, reading, titles, rows[start:], next((n for n in usual if n in counts), by_content))


def _header_above(rows: list[Row], start: int) -> tuple[list[str] | None, int]:
    """The header, if there is one above the row `start`, and the row at which the data begins."""
    if not start:
        return None, start
    usual, number = max((count_usual_titles(cells), number) for number, (_, cells) in enumerate(rows[:start]))
    titles, width = rows[number][1], _width(rows[start][1])
    are_longer = all(_width(cells) == len(titles) + 1 > 2 for _, cells in rows[start:])
    if are_longer and not usual_places("path", titles):  # as R writes a table, with no title above the rows' names
        titles = ["", *titles]
    is_heading = not usual and (_width(titles) < max(2, width) or titles[0].startswith("#"))
    return (None, start) if is_heading else (titles, number + 1)


def _fit(layout: Layout, is_image: IsImage, last_resort: Reading) -> tuple[int, ...]:
    found = sum(bool(name and is_image(name)) for name in layout.first_names()[:20])
    has_columns = any(len(cells) > 1 for _, cells in layout.top)
    return found, layout.reading is not last_resort, count_usual_titles(layout.titles or ()), has_columns


def _at(cells: Sequence[str], place: int) -> str:
    return cells[place] if place < len(cells) else ""


def _width(cells: Sequence[str]) -> int:
    return max(place for place, cell in enumerate(cells, start=1) if cell)
