"""Which columns of a table hold the images, the labels, the splits, the groups and the masks."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ssl_framework.console import announce
from ssl_framework.data.catalog import PARTS
from ssl_framework.data.labels import PRESENT, class_names
from ssl_framework.data.sources.numbers import numbers_in
from ssl_framework.errors import InputError, require_known, setting
from ssl_framework.options import given
from ssl_framework.storage.locations import Column, Table
from ssl_framework.storage.plain_files import Verbatim

# The usual titles of each column, in order of preference, in lower case and without separators.
_TITLES = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "imagename", "image", "img"),
    "label": ("label", "class", "classname", "category", "target"),
    "split": ("split", "set", "subset", "partition", "isvalid", "isval", "istest"),
    "mask": ("mask", "maskpath", "maskfile", "maskfilename", "maskname", "maskimage", "segmentation"),
}
# The widest unit comes first, since a patient's lesions aren't independent either.
_GROUPS = ["group", "patient", "subject", "participant", "person", "individual", "donor", "case", "video", "sequence"]
_GROUPS += ["seq", "clip", "burst", "session", "study", "exam", "specimen", "slide", "lesion", "series", "track"]
_FEW_GROUPS = 5
_NAMING = "(id|uid|instanceuid|no|nr|num|number|name)?s?"
# The last word of a title whose numbers say which image it is or how it is stored, and nothing of what it shows.
_NOT_LABELS = (
    r"\w*(index|idx)|(image|img|photo|file|row)?(u?id|no|nr|num|number)|\d*|unnamed|row|order|frame|page|k?fold"
)
_NOT_LABELS += r"|date|time|timestamp|[km]?bytes|[km]b|filesize|width|height|px|pixels|channels|dpi|seed|version|hash"


def places_in(table: Table, kind: str, header: Sequence[str]) -> list[int]:
    """Where the path, label or split is: in the columns that were named, or else under a usual title."""
    if (named := given(table, Table).get(f"{kind}_column")) in (None, [], ()):
        return usual_places(kind, header)[:1]
    columns = named if isinstance(named, list | tuple) else [named]
    return [_place(each, header) for each in columns if kind not in ("split", "group") or str(each) != "0"]


def group_places(
    table: Table, header: Sequence[str], taken: Sequence[int], title: str, cells: Callable[[int], Iterable[object]]
) -> list[int]:
    """Where the groups are: in the column that was named, or else under a usual title that isn't `taken`."""
    if table.get("group_column") is not None:
        return places_in(table, "group", header)
    free = [place for place in range(len(header)) if place not in taken]
    usual = [place for name in _GROUPS for place in free if re.fullmatch(name + _NAMING, _simple(header[place]))]
    if len(usual) > 1:  # a column called group may name the arms of a study, beside that of its patients
        usual.sort(key=lambda place: len(set(map(str, cells(place)))) < _FEW_GROUPS)
    if usual:
        fix = f"{setting('data.group_column')} chooses another, or 0 for none."
        announce(f"{title}: taking {header[usual[0]]!r} as the groups, which stay on one side of every split. {fix}")
    return usual[:1]


def mask_titles(table: Table, cells: Sequence[str]) -> list[int]:
    """Where the masks would be if this row were the header."""
    with suppress(InputError):
        return places_in(table, "mask", cells)
    return []


def like_labels(titles: Iterable[str]) -> list[str]:
    """The titles, such as fine_label, that suggest labels."""
    return [title for title in titles if re.search("label|class|categor|target|^choice", title.lower())]


def are_numeric_labels(title: str, cells: Iterable[str]) -> bool:
    """Whether a column holds numbers that could be learnt, such as prices. A few of its cells may be mistyped."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).lower())
    if not words or re.fullmatch(_NOT_LABELS, words[-1]):
        return False
    numbers = numbers_in([name for name in class_names(cells) if name])
    known = numbers[numbers.isfinite()]
    are_row_numbers = len(known) > 2 and known[0] in (0, 1) and bool((known.diff() == 1).all())
    return len(known) >= 0.9 * len(numbers) and len(known.unique()) > 1 and not are_row_numbers


def tell_of_other_labels(title: str, used: Sequence[str], others: Sequence[str], table: Table) -> None:
    """Point out the columns that may be labels too, unless the user has chosen."""
    if used and others and table.get("label_column") is None:
        fix = f"{setting('data.label_column')} chooses another."
        announce(f"{title}: the labels are in {used[0]!r}, and not in {listed(others)}. {fix}")


def usual_places(kind: str, header: Sequence[str]) -> list[int]:
    titles = [_simple(title).removesuffix("s") for title in header]
    return [titles.index(title) for name in _TITLES[kind] if (title := name.removesuffix("s")) in titles]


def count_usual_titles(cells: Sequence[str]) -> int:
    return sum(bool(usual_places(kind, cells)) for kind in _TITLES)


def part_of(cell: str, title: str) -> str | None:
    """The part that a cell of a column of splits names: "" if it is empty, or None if it names none."""
    value = cell.lower()
    if flagged := re.fullmatch("is(valid|val|test)", _simple(title)):  # as in fastai's tables
        return PARTS[flagged[1]] if value in PRESENT else "train" if value in ("0", "false", "no", "") else None
    return (PARTS | {"": "", "publictest": "val", "privatetest": "test"}).get(value)


def part_in(cell: str, title: str, where: str) -> str:
    if isinstance(cell, Verbatim):  # a part of another name, which is left out of training
        return str(cell)
    if (part := part_of(cell, title)) is None:
        fix = f"Use train, val or test, or ignore the column with {setting('data.split_column', '0')}."
        raise InputError(f"{where} has the split {cell[:80]!r}. {fix}")
    return part


def column_options(table: Table) -> list[str]:
    """The options that were given and that only a table has a use for."""
    return [name for name in given(table, Table) if name not in ("minus_one_is_class", "mask_folder")]


def listed(titles: Sequence[str], most: int = 6) -> str:
    return ", ".join(repr(title[:30]) for title in titles[:most]) + ", ..." * (len(titles) > most)


def _place(column: Column, header: Sequence[str]) -> int:
    title, simple = str(column), list(map(_simple, header))
    if isinstance(column, str) and title in header:
        return header.index(title)
    if title.isdecimal() and 1 <= int(title) <= len(header):
        return int(title) - 1
    if _simple(title) and _simple(title) in simple:
        return simple.index(_simple(title))
    require_known("column", title, header, f"The columns are {listed(header, 8)}.")
    return header.index(title)


def _simple(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())
