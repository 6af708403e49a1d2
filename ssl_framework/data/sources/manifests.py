"""A table that lists images with optional labels and splits, in the forms in which such tables are published."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ssl_framework.console import announce, progress
from ssl_framework.data.catalog import PARTS, WHOLE, Catalog, by_part
from ssl_framework.data.groups import named_groups
from ssl_framework.data.labels import PRESENT, Labels, class_names, numbered, of_cells, of_flags, whole
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources.columns import part_in
from ssl_framework.data.sources.finding import Finder, is_address, is_image_name
from ssl_framework.data.sources.folders import part_in_path
from ssl_framework.data.sources.label_studio import bookkeeping, choices_in
from ssl_framework.data.sources.layouts import layout_of
from ssl_framework.data.sources.tables import LIST_SEPARATOR, row_name
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Files
from ssl_framework.errors import InputError, setting
from ssl_framework.storage.locations import Table
from ssl_framework.storage.plain_files import Verbatim, as_text, quoted

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".xml")
_QUOTED = r"""(?:'[^']*'|"[^"]*")"""
_CONVERTED = r"(?i)true|false|none|(?!(0|[1-9]\d{0,10})$)\d[\d\s.,:/%e+-]*"  # by a spreadsheet, or by pandas

Entries = dict[str, tuple[int, list[str], str, str]]
"""For each image's absolute path: its line, the cells of its label, its part and its group."""


def open_manifest(
    manifest: Path, decoding: Decoding, table: Table, with_labels: bool, needs_labels: bool = False
) -> Catalog:
    entries, titles = read_entries(manifest, table, with_labels, needs_labels=needs_labels)
    _, cells, parts, groups = zip(*entries.values(), strict=True)
    numbers, classes, label_sets = labels_of(cells, titles, manifest, table, parts)
    images = Split(Files.of(list(entries), decoding), numbers, groups=named_groups(groups))
    return by_part(images, parts, classes, label_sets)


def read_entries(
    manifest: Path, table: Table, with_labels: bool, with_groups: bool = False, needs_labels: bool = False
) -> tuple[Entries, list[str]]:
    """The images, and the titles of the label's columns. Groups come `with_labels` too."""
    folder = Path(table.get("image_folder") or manifest.parent).expanduser().absolute()
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Check {setting('data.image_folder')}.")
    layout = layout_of(manifest, table, finder := Finder(folder, manifest))
    label_places, split_places, group_places = layout.roles(
        table, with_labels, with_labels or with_groups, needs_labels
    )
    entries: Entries = {}
    are_paths = any(map(finder.exists, layout.first_names()))  # then the other rows' files needn't be checked
    repeats, searched, missing = 0, "", list[str]()
    for line, cells in progress(layout.data_rows(), f"Reading {manifest.name}"):
        where, name = f"{manifest}, {row_name(manifest, line)}", cells[layout.path]
        part, path = "".join(part_in(cells[n], layout.header[n], where) for n in split_places), finder.as_given(name)
        is_path = are_paths and not is_address(name)
        if not (is_path and is_image_name(name)) and not finder.exists(name):
            if not (found := name and finder.search(name, part)):
                if is_path or not name:
                    raise InputError(f"{where}: {name[:80]!r} isn't the path of an image. Correct or remove the row.")
                missing.append(path)
                continue
            path, searched = found, searched or f"{name!r} as {found}"
        label = [_label_in(cells[place], where) for place in label_places]
        group = "".join(cells[place] for place in group_places)
        earlier, known, its_part, _ = entries.setdefault(path, (line, label, part, group))
        if (known, its_part) == (label, part):
            repeats += earlier != line
        elif its_part == part and not (any(known) and any(label)) and bookkeeping(layout.header):
            known[:] = known if any(known) else label  # an annotation without a choice contradicts no other
        elif its_part == part and (separator := table.get("label_separator")):  # a row for each of an image's labels
            known[0] += (LIST_SEPARATOR if LIST_SEPARATOR in known[0] + label[0] else separator) + label[0]
        else:
            options = f"{setting('data.labels', 'False')} ignores them, and {setting('label_separator', '|')} keeps all"
            fix = "Keep one" + f". For labels, {options}" * (its_part == part)
            raise InputError(
                f"{where} lists the image of {row_name(manifest, earlier)} with another label or split. {fix}."
            )
    if not entries:
        fix = f"Correct the paths, or name the images' folder with {setting('data.image_folder')}."
        fix = f"Correct the paths, or put the images in {folder}." if table.get("image_folder") else fix
        raise InputError(f"No image of {manifest} can be found. One is {missing[0]}: No such file. {fix}")
    if searched:
        announce(f"Found the images of {manifest.name} by their names, such as {searched}.")
    if missing:
        announce(f"Leaving out {len(missing):,} rows of {manifest.name} whose image isn't there, such as {missing[0]}.")
    if repeats:
        announce(f"{manifest} repeats {repeats:,} rows. Each image counts once.")
    return entries, [layout.header[place] for place in label_places]


def labels_of(
    rows: Sequence[list[str]], titles: list[str], manifest: Path, table: Table, parts: Sequence[str] = ()
) -> Labels:
    """Number the labels. `rows` has each image's cells from the label columns, whose titles are `titles`."""
    if len(titles) > 1:
        return of_flags(*_without_unlabelled(rows, titles), str(manifest))
    cells, minus_one_is_class = (
        _as_spelt_elsewhere([row[0] if row else "" for row in rows]),
        table.get("minus_one_is_class"),
    )
    if any(LIST_SEPARATOR in cell and not isinstance(cell, Verbatim) for cell in cells):
        if separator := table.get("label_separator"):
            cells = [_as_list(cell, separator) for cell in cells]
        labels = of_cells([cell or None for cell in cells], LIST_SEPARATOR, minus_one_is_class)
    elif separator := table.get("label_separator"):
        labels = of_cells(cells, separator, minus_one_is_class)
    else:
        labels = numbered(cells, str(manifest), minus_one_is_class, parts)
    if warning := next(_doubts(labels.classes), None):
        announce(f"{manifest} has {warning}")
    return labels


def _as_list(cell: str, separator: str) -> str:
    return cell if isinstance(cell, Verbatim) or LIST_SEPARATOR in cell else cell.replace(separator, LIST_SEPARATOR)


def _without_unlabelled(rows: Sequence[list[str]], titles: list[str]) -> tuple[Sequence[list[str]], list[str]]:
    """A column called Unlabeled, as in Roboflow's tables, is no class. It marks the images that have no label."""
    place = next((n for n, title in enumerate(titles) if PARTS.get(title.lower()) == "unlabelled"), None)
    if place is None:
        return rows, titles
    rest = [(row[:place] + row[place + 1 :], whole(row[place]).lower() in PRESENT) for row in rows]
    return [["NA"] * len(row) if is_marked else row for row, is_marked in rest], titles[:place] + titles[place + 1 :]


def _as_spelt_elsewhere(cells: list[str]) -> list[str]:
    """A label that is typed without its quotes, as when it is corrected, joins the class that has them."""
    if not (exact := {cell: cell for cell in cells if isinstance(cell, Verbatim)}):
        return cells
    alike = Counter(map(_as_typed, exact))
    loose = {typed: name for name in exact if (typed := _as_typed(name)) and alike[typed] == 1}
    meant = {cell: exact.get(Verbatim(cell)) or loose.get(_as_typed(cell)) for cell in set(cells)}
    return [meant[cell] or cell for cell in cells]


def manifest_rows(images: Iterable[tuple[str, str, str]], classes: Sequence[str]) -> Iterator[list[str]]:
    """Each image's path, class and part as cells that read back exactly, even after a spreadsheet has saved them."""
    alike = Counter(map(_as_typed, classes))

    def is_plain(name: str) -> bool:
        is_kept = class_names([_tidy(name)]) == [name] and not re.fullmatch(_CONVERTED, name)
        return is_kept and alike[_as_typed(name)] == 1

    labels = {name: as_cell(name) if is_plain(name) else quoted(name) for name in classes} | {"": ""}
    rows = list(images)
    # Images without splits would take them from the names of their folders.
    unsplit = "train" if any(part == WHOLE and part_in_path(path) in ("val", "test") for path, _, part in rows) else ""
    splits = {part: part for part in PARTS.values()} | {WHOLE: unsplit}
    return (
        [as_cell(path), labels[name], splits[part] if part in splits else quoted(part)] for path, name, part in rows
    )


def as_cell(name: str) -> str:
    """A name as a cell that a table gives back unchanged."""
    is_plain = name.isprintable() and name == name.strip() == as_text(name) and not name.startswith('"')
    return name if is_plain else quoted(name)


def _doubts(classes: Sequence[str]) -> Iterator[str]:
    seen: dict[str, str] = {}
    known = set(classes)
    for name in classes:
        if (twin := seen.setdefault(name.casefold(), name)) != name:
            yield f"the classes {twin!r} and {name!r}. If they are one, spell them alike."
        for separator in "|;, ":
            if separator in name and {piece.strip() for piece in name.split(separator)} <= known:
                fix = setting("label_separator", separator)
                yield f"the class {name!r}. If that is a list of labels, `evaluate` reads it so with {fix}."


def _label_in(cell: str, where: str) -> str:
    if isinstance(cell, Verbatim):
        return cell
    if (choices := choices_in(cell, where)) is not None:
        names = list(map(_tidy, choices))
        return names[0] if len(names) == 1 else LIST_SEPARATOR.join(names)
    if "\n" in cell:
        raise InputError(f"{where} has a line break in its label. Check for a quote that is never closed.")
    return _tidy(cell)


def _as_typed(name: str) -> str:
    """What is left of a name that a person types into a spreadsheet."""
    return re.sub(r"^0+(?=\d+$)", "", whole(_tidy(name.strip())))


def _tidy(label: str) -> str:
    if re.fullmatch(rf"\[({_QUOTED}(, ?{_QUOTED})*)?\]", label):  # a list of names, as pandas writes it
        label = "".join(name[1:-1] + LIST_SEPARATOR for name in re.findall(_QUOTED, label)) or LIST_SEPARATOR
    label = re.sub(r"^'(?=[-=+@])", "", label)  # the mark that keeps a spreadsheet from running it as a formula
    return unicodedata.normalize("NFC", label if LIST_SEPARATOR in label else " ".join(label.split()))
