"""The files that name the classes of masks, and may give their colours."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ssl_framework.data.labels import whole
from ssl_framework.data.masks.base import IGNORED
from ssl_framework.data.sources import yolo
from ssl_framework.data.sources.layouts import ROBOFLOW
from ssl_framework.data.sources.metadata import names_pixel_values
from ssl_framework.data.sources.tables import readings
from ssl_framework.data.sources.text import decode
from ssl_framework.errors import InputError

_FILES = ["labelmap.txt", "label_colors.txt", "class_dict.csv", "label_class_dict.csv", ROBOFLOW, "classes.csv"]
_FILES += ["classes.txt", "class_names.txt", "obj.names", *yolo.NAMES]
_BANDS = r"[,;\s]+".join([r"(\d+)(?:\.0+)?"] * 3)
_COLOUR = rf"(?P<colour>{_BANDS})"
_LINES = (
    rf"(?P<name>.+?)\s*[:,;\s]\s*{_COLOUR}\s*(:.*)?",  # CVAT's labelmap.txt
    rf"{_COLOUR}[,;\s]+(?P<name>.+)",  # CamVid's label_colors.txt
    r"(?P<number>\d+)\s*[:,;=\s]\s*(?P<name>.+)",
    r"(?P<name>[^:]+?)(:[,;\s]*::)?",
    r"(?P<name>.+)",
)
_HAS_COLOUR = "|".join([*(re.sub(r"\?P<\w+>", "", form) for form in _LINES[:2]), r".*\d::"])
_QUOTED_CELL = r'(?:^|(?<=[,;\t]))"([^"]*)"(?=[,;\t]|$)'
_TITLES = {"number": r"(class|label)?(id|index|number|value)|pixelvalue", "name": r"(class|label)?(names?)?|category"}
_TITLES |= {"r": "r(ed)?", "g": "g(reen)?", "b": "b(lue)?", "colour": "(rgb)?(colou?r)?|hex"}

_Entry = dict[str, str]
"""A class's name, and perhaps its number and its colour."""


@dataclass(frozen=True)
class ClassList:
    """The name of each class number, and the class number of each colour, which is written as 0xRRGGBB."""

    file: Path
    names: dict[int, str]
    colours: dict[int, int]

    @property
    def classes(self) -> list[str]:
        """A number that the list skips is its own name."""
        last = max(1, *(number for number in (0, *self.names) if number != IGNORED or len(self.names) > IGNORED))
        return [self.names.get(number, str(number) if number else "background") for number in range(last + 1)]


def class_list_in(folders: Iterable[Path]) -> ClassList | None:
    files = (folder / name for folder in folders for name in _FILES)
    found = (file for file in files if file.is_file() and (file.name != ROBOFLOW or names_pixel_values(file)))
    return next(filter(None, map(read_class_list, found)), None)


def read_class_list(file: Path) -> ClassList | None:
    """None if the file names no class."""
    suffix = file.suffix.lower()
    read = _in_yaml if suffix in yolo.SUFFIXES else _in_table if suffix == ".csv" else _in_lines
    names, colours = dict[int, str](), dict[int, int]()
    for place, entry in enumerate(each for each in read(file) if each["name"] != "__ignore__"):  # as LabelMe has it
        name, number = " ".join(entry["name"].split()), whole(entry.get("number", str(place)))
        colour = _colour(entry.get("colour", ""))
        if not (name and number.isdecimal()) or (colour is None and "colour" in entry):
            fix = "Give each class a name, and a number from 0 or three colour values up to 255."
            raise InputError(f"{file} has the class {' '.join(entry.values())[:80]!r}. {fix}")
        is_colour_taken = colour is not None and colours.setdefault(colour, int(number)) != int(number)
        if names.setdefault(int(number), name) != name or is_colour_taken:
            raise InputError(f"{file} gives {name!r} the number or the colour of another class. Change one of them.")
    return ClassList(file, names, colours) if names else None


def _in_lines(file: Path) -> list[_Entry]:
    """A spreadsheet may have put cells in quotes, changed the separators, and padded the lines with empty cells."""
    lines = [re.sub(_QUOTED_CELL, r"\1", line.strip()).rstrip(",; \t") for line in decode(file).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#") and line != "sep="]
    form = next(form for form in _LINES if all(re.fullmatch(form, line) for line in lines))
    if form not in _LINES[:2] and any(re.fullmatch(_HAS_COLOUR, line) for line in lines):
        usual = max(_LINES[:2], key=lambda form: sum(bool(re.fullmatch(form, line)) for line in lines))
        odd = next(line for line in lines if not re.fullmatch(usual, line))
        fix = f"Write it as {'name:R,G,B' if usual == _LINES[0] else 'R G B name'}."
        raise InputError(f"{file} has no colour in the line {odd[:80]!r}. {fix}")
    return [found.groupdict() for line in lines if (found := re.fullmatch(form, line))]


def _in_table(file: Path) -> list[_Entry]:
    for reading in readings(file):
        rows = [cells for _, cells in reading() if not cells[0].startswith("# ")]
        for start, header in enumerate(rows):
            titles = [re.sub(r"[\W_]", "", cell.lower()) or "?" for cell in header]
            places = {
                kind: n for n, title in enumerate(titles) for kind in _TITLES if re.fullmatch(_TITLES[kind], title)
            }
            if "name" in places and len(places) > 1:
                entries = [_entry(cells, places) for cells in rows[start + 1 :] if cells != header]
                return entries[:-1] if entries and _is_total(*reversed(entries)) else entries
    raise InputError(f"{file} has no header that is known. Call its columns name, r, g and b, or name and id.")


def _entry(cells: list[str], places: dict[str, int]) -> _Entry:
    entry = {kind: "".join(cells[place : place + 1]) for kind, place in places.items()}
    bands = [whole(entry.pop(band)) for band in "rgb" if band in entry]
    return entry | ({"colour": " ".join(bands)} if bands else {})


def _is_total(last: _Entry, *others: _Entry) -> bool:
    """Whether it is a spreadsheet's last row. A class may be called total too, as on receipts."""
    if not any(re.fullmatch(r"(?i)(grand )?totals?:?|sum:?", cell) for cell in last.values()):
        return False
    if "colour" not in last:
        return not whole(last.get("number", "")).isdecimal()
    colours = [_colour(each["colour"]) or 0 for each in others]
    return _colour(last["colour"]) in (None, sum(colours))


def _in_yaml(file: Path) -> list[_Entry]:
    names = yolo.load(file).get("names")
    numbered = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else [])
    return [{"number": str(number), "name": str(name).strip()} for number, name in numbered]


def _colour(text: str) -> int | None:
    if re.fullmatch("#?[0-9a-fA-F]{6}", text):
        return int(text.removeprefix("#"), 16)
    found = re.fullmatch(rf"(?i)(?:rgb)?[(\[\s]*{_BANDS}[)\]\s]*", text)
    bands = list(map(int, found.groups())) if found else []
    return int.from_bytes(bytes(bands)) if bands and max(bands) <= 255 else None
