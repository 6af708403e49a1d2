"""Label Studio's exports. Its CSV and JSON-MIN are tables, and its full JSON is turned into the same table."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from ssl_framework.errors import InputError, setting

_ALWAYS = ("annotation_id", "annotator")
_BOOKKEEPING = (*_ALWAYS, "id", "created_at", "updated_at", "lead_time", "agreement")
_UPLOAD = re.compile(r"(?:^|[/=])upload/(?:\d+/)?((?:[0-9a-f]{8}-)?([^/]+))$")


def bookkeeping(header: Sequence[str]) -> list[int]:
    """The columns that Label Studio added, if it wrote this table. Their running numbers aren't images or labels."""
    titles = [title.lower().replace(" ", "_") for title in header]
    return [n for n, title in enumerate(titles) if title in _BOOKKEEPING] if set(_ALWAYS) <= set(titles) else []


def records_of(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A record for each annotation that counts, or one without a label. A model's `predictions` aren't labels."""
    annotations = task.get("annotations", task.get("completions"))  # as versions before 1.0 call them
    if annotations is None or not isinstance(task.get("data"), dict):  # it is a record already
        yield task
        return
    made = [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]
    for annotation in [each for each in made if each.get("ground_truth")] or made or [{}]:
        answers: dict[str, list[Any]] = {}
        for result in annotation.get("result") or ():
            if name := result.get("from_name"):  # a relation between two regions has none
                answers.setdefault(str(name), []).append(result["value"])
        yield task["data"] | answers | dict.fromkeys(_ALWAYS)


def choices_in(cell: str, where: str) -> list[str] | None:
    """The classes in a cell such as {"choices": ["cat", "blurry"]}. None if the cell holds no such object."""
    if not (answers := _objects_in(cell)):
        return None
    if not all(answer.keys() in ({"choices"}, {"taxonomy"}) for answer in answers):
        fix = f"Name another column with {setting('data.label_column')}, or set {setting('data.labels', 'False')}."
        raise InputError(f"{where} has the label {cell[:60]!r}, which isn't a class of the whole image. {fix}")
    # A taxonomy gives the way to each class. A class on the way to another chosen one adds nothing.
    ways = [_as_list(each) for answer in answers for values in answer.values() for each in _as_list(values)]
    passed = [way[:end] for way in ways for end in range(1, len(way))]
    return sorted({"/".join(map(str, way)) for way in ways if way not in passed})


def upload_names(address: str) -> tuple[str, str] | None:
    """An uploaded file's name on the server, and that name without the random prefix that the server added."""
    return (found[1], found[2]) if (found := _UPLOAD.search(address)) else None


def as_uploaded(name: str) -> str:
    """A file's name as the server spells it, before it adds the prefix."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _objects_in(cell: str) -> list[dict[Any, Any]]:
    for parse in (json.loads, ast.literal_eval) if cell.startswith(("{", "[{")) else ():  # some versions write Python
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return [each for each in _as_list(parse(cell)) if isinstance(each, dict)]
    return []


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
