"""A CSV or TSV file that lists images with optional labels and splits, as spreadsheets and people save it."""

import csv
import io
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from charset_normalizer import from_bytes

from ssl_framework.console import announce, progress
from ssl_framework.data.catalog import PARTS, Catalog, by_part, class_names, number_labels, sort_classes
from ssl_framework.data.files import EXTENSIONS
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Files
from ssl_framework.errors import InputError

# The accepted titles of each column, in order of preference, in lower case and without separators.
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "imagename", "image", "img"),
    "label": ("label", "class", "classname", "category", "target"),
    "split": ("split", "set", "subset", "partition"),
}
_IMAGE_ENDINGS = tuple(EXTENSIONS)
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
MAX_BYTES = 1024**3
_DELIMITERS = "\t;,|"
_LINES_BEFORE_THE_START = 30
Row = tuple[int, list[str]]
"""A line's number and its stripped cells."""


def open_manifest(manifest: Path, decoding: Decoding) -> Catalog:
    entries: dict[str, tuple[int, str, str]] = {}
    repeats = 0
    for line, path, label, part in progress(_entries(manifest), f"Reading {manifest.name}"):
        earlier, *same = entries.setdefault(path, (line, label, part))
        if same != [label, part]:
            problem = f"{manifest}, line {line} lists the image of line {earlier} with another label or split"
            raise InputError(f"{problem}. Keep one.")
        repeats += earlier != line
    if not entries:
        raise InputError(f"{manifest} lists no images. Add a row for each.")
    if repeats:
        announce(f"{manifest} repeats {repeats:,} rows. Each image counts once.")
    _, labels, parts = zip(*entries.values(), strict=True)
    names = class_names(labels)
    classes = sort_classes(names)
    _point_out_twins(classes, manifest)
    return by_part(Split(Files.of(list(entries), decoding), number_labels(names, classes)), parts, classes)


def _entries(manifest: Path) -> Iterator[tuple[int, str, str, str]]:
    """(line, absolute path, label, part) for each row."""
    rows = _read_table(manifest)
    if (first := next(rows, None)) is None:
        raise InputError(f"{manifest} has no column of images. Add a header with path, and optionally label and split.")
    header = first[1]
    if not _count_titles(header):
        if any(header[1:]):
            announce(f"{manifest} has no header that names a path, so its columns are taken as path, label and split.")
        header, rows = list(_COLUMNS), chain([first], rows)
    columns, folder = _find_columns(header), str(manifest.parent)
    width = max(place for place, title in enumerate(header, start=1) if title)
    others = [title for place, title in enumerate(header) if title and place not in columns.values()]
    if others and "label" not in columns:
        announce(f"{manifest} has no column called label, so it is unlabelled. If {others[0]!r} is one, rename it.")
    for line, cells in rows:
        if cells == header or (cells[0].startswith("#") and not any(map(_is_image_name, cells))):
            continue
        where = f"{manifest}, line {line}"
        if any(cells[width:]):
            raise InputError(f"{where} has more cells than the header. Put names with separators in quotes.")
        name, label, part = (cells[columns[c]] if columns.get(c, len(cells)) < len(cells) else "" for c in _COLUMNS)
        path = _locate(name, folder)
        if not _is_image_name(name) and not os.path.isfile(path):  # noqa: PTH113
            raise InputError(f"{where}: {name[:80]!r} isn't the path of an image. Mend or remove the row.")
        if "\n" in label:
            raise InputError(f"{where} has a line break in its label. Check for a quote that is never closed.")
        if part and part.lower() not in PARTS:
            raise InputError(f"{where} has the split {part[:80]!r}. Use train, val or test, or leave it empty.")
        label = re.sub(r"^'(?=[-=+@])", "", label)  # the mark that keeps a spreadsheet from running it as a formula
        yield line, path, unicodedata.normalize("NFC", " ".join(label.split())), PARTS.get(part.lower(), "")


def _find_columns(header: Sequence[str]) -> dict[str, int]:
    titles = [re.sub(r"[\W_]", "", title.lower()).removesuffix("s") for title in header]
    columns: dict[str, int] = {}
    for column, names in _COLUMNS.items():
        if found := [title for name in names if (title := name.removesuffix("s")) in titles]:
            columns[column] = titles.index(found[0])
    return columns


def _count_titles(cells: Sequence[str]) -> int:
    columns = _find_columns(cells)
    return len(columns) if "path" in columns and not any(map(_is_image_name, cells)) else 0


def _is_image_name(cell: str) -> bool:
    return cell.lower().endswith(_IMAGE_ENDINGS)


def _locate(name: str, folder: str) -> str:
    """Resolve a path against the manifest's folder. This runs for millions of rows, and pathlib would be too slow."""
    path = os.path.join(folder, os.path.expanduser(name))  # noqa: PTH111, PTH118
    if ("\\" in name or not name.isascii()) and not os.path.exists(path):  # noqa: PTH110
        path = path.replace("\\", "/")
        spellings = (unicodedata.normalize(form, path) for form in ("NFC", "NFD"))  # macOS and Windows differ
        path = next(filter(os.path.exists, spellings), path)
    return os.path.normpath(path) if ".." not in name else path


def _point_out_twins(classes: Sequence[str], manifest: Path) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        if (twin := seen.setdefault(name.casefold(), name)) != name:
            announce(f"{manifest} has the classes {twin!r} and {name!r}. If they are one, spell them alike.")
            return


def _read_table(path: Path) -> Iterator[Row]:
    """The rows that aren't blank, starting at the header: the row above the data with the most known titles.

    If there is no header, start at the first data row. If there is no data row either, there are no rows.
    """
    text = _decode(path)
    top = "".join(islice(io.StringIO(text, newline=""), _LINES_BEFORE_THE_START))
    starts = []
    for preference, delimiter in enumerate(_DELIMITERS):
        with suppress(InputError):
            for line, cells in _rows(top, delimiter, path):
                titles, is_data = _count_titles(cells), _is_image_name(cells[0])
                if titles or is_data:
                    starts.append((-titles, line, -len(cells), preference))
                if is_data:
                    break
    if starts:
        _, first, _, best = min(starts)
        yield from (row for row in _rows(text, _DELIMITERS[best], path) if row[0] >= first)


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader, line = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check for a quote that is never closed.") from error


def _decode(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over 1 GiB, the limit for a manifest. Use folders or shards for so many images.")
    # Its own ranking misreads short files, so it only lists the encodings that fit, and Unicode goes first.
    fitting = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    found = min(fitting, key=lambda match: match.encoding == "cp1252", default=None)
    if found is None or "\0" in (text := str(found).rstrip("\0")):
        raise InputError(f"{path} isn't plain text in a known encoding. Save it as CSV (UTF-8).")
    if found.encoding == "cp1252":
        announce(f"{path} isn't UTF-8, so it is read as Windows-1252. If names come out wrong, save it as UTF-8.")
    return re.sub("[\x1a\ufeff\u200b]", "", text)  # invisible leftovers of old tools, and of joining files
