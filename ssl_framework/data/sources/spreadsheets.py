"""Reading a CSV or TSV file as spreadsheets and people save it."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from ssl_framework.console import announce
from ssl_framework.errors import InputError

MAX_BYTES = 1024**3
_DELIMITERS = "\t;,|"
_LINES_BEFORE_THE_START = 30

Row = tuple[int, list[str]]
"""A line's number and its stripped cells."""


def read_table(
    path: Path, titles_in: Callable[[Sequence[str]], int], is_data: Callable[[Sequence[str]], bool]
) -> Iterator[Row]:
    """The rows that aren't blank, starting at the header: the row above the data with the most known titles.

    If there is no header, start at the first data row. If there is no data row either, there are no rows.
    """
    text = _decode(path)
    top = "".join(islice(io.StringIO(text, newline=""), _LINES_BEFORE_THE_START))
    starts = []
    for preference, delimiter in enumerate(_DELIMITERS):
        with suppress(InputError):
            for line, cells in _rows(top, delimiter, path):
                if titles_in(cells) or is_data(cells):
                    starts.append((-titles_in(cells), line, -len(cells), preference))
                if is_data(cells):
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
    # Given more encodings to choose from, it misreads short files. `threshold` lets odd file names through.
    found = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=math.inf).best()
    if found is None or "\0" in (text := str(found).rstrip("\0")):
        raise InputError(f"{path} isn't plain text in a known encoding. Save it as CSV (UTF-8).")
    if found.encoding == "cp1252":
        announce(f"{path} isn't UTF-8, so it is read as Windows-1252. If names come out wrong, save it as UTF-8.")
    return re.sub("[\x1a\ufeff\u200b]", "", text)  # invisible leftovers of old tools, and of joining files
