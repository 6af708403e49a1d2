"""The rows of a text file with columns, as spreadsheets, programs and people save it."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ssl_framework.data.sources import cvat, label_studio
from ssl_framework.data.sources.text import decode
from ssl_framework.errors import InputError
from ssl_framework.storage.plain_files import unquoted

LIST_SEPARATOR = "\x1f"
"""Joins the items of a JSON list within a cell."""

_DELIMITERS = "\t;,|"
_TOP_LINES = 60
_WITHOUT_LINES = (".json", ".xml", cvat.SYNSETS)

_Record = tuple[int, dict[str, Any]]

Row = tuple[int, list[str]]
"""A line's number and its stripped cells. One that is still in quotes after that is `Verbatim`."""

Reading = Callable[[], Iterator[Row]]
"""One way to cut a file into cells. It gives the rows that aren't blank."""


def readings(path: Path) -> Sequence[Reading]:
    """Each way to split the file into cells. Splitting at spaces comes last."""
    if records := cvat.records_in(path) if (suffix := path.suffix.lower()) == ".xml" else cvat.lists_in(path):
        return [partial(_record_rows, list(enumerate(records, start=1)).copy)]
    text = decode(path)
    if suffix == ".json":
        return [partial(_record_rows, _json_list(text, path).copy)]
    if suffix == ".jsonl":
        return [partial(_record_rows, partial(_json_lines, text, path))]
    return [partial(_rows, text, delimiter, path) for delimiter in _DELIMITERS] + [partial(_spaced_rows, text)]


def row_name(path: Path, number: int) -> str:
    return f"{'entry' if path.name.lower().endswith(_WITHOUT_LINES) else 'line'} {number}"


def top_rows(reading: Reading) -> list[Row]:
    rows: list[Row] = []
    with suppress(InputError):  # if this is the right reading, the error comes again with the whole file
        rows.extend(islice(reading(), _TOP_LINES))
    return rows


def _rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    reader, line = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for cells in reader:
            if any(cells := [unquoted(cell.strip()) for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}. Check for a quote that is never closed.") from error


def _spaced_rows(text: str) -> Iterator[Row]:
    for line, content in enumerate(_lines(text), start=1):
        if cells := re.findall(r'"([^"]*)"|(\S+)', content):
            yield line, [quoted or bare for quoted, bare in cells]


def _record_rows(records: Callable[[], Iterable[_Record]]) -> Iterator[Row]:
    """The header has the keys of all objects."""
    if keys := list({key: None for _, record in records() for key in record}):
        yield 0, keys
        rows = ((line, [_cell(record.get(key)) for key in keys]) for line, record in records())
        yield from (row for row in rows if any(row[1]))


def _json_list(text: str, path: Path) -> list[_Record]:
    """A list of objects, each of which is a row or one of Label Studio's tasks."""
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} isn't valid JSON: {error}. If it has an object a line, call it .jsonl.") from error
    if not (entries and isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InputError(f"{path} isn't a list of objects, one for each image. Give a CSV file, or the images' folder.")
    records: list[_Record] = []
    for number, entry in enumerate(entries, start=1):
        try:
            records += ((number, each) for each in label_studio.records_of(entry))
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{path}, entry {number} has a damaged annotation. Export it again.") from error
    return records


def _json_lines(text: str, path: Path) -> Iterator[_Record]:
    for line, content in enumerate(_lines(text), start=1):
        if content.strip():
            try:
                yield line, {**json.loads(content)}
            except (ValueError, TypeError, RecursionError) as error:
                raise InputError(f"{path}, line {line} isn't a JSON object. Correct or remove it.") from error


def _cell(value: object) -> str:
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, list):
        return "".join(f"{item}{LIST_SEPARATOR}" for item in value) or LIST_SEPARATOR
    return "" if value is None else str(value).strip()


def _lines(text: str) -> Iterator[str]:
    """Lazily, since a `StringIO` would copy the whole text for each reading."""
    return (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))
