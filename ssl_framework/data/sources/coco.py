"""COCO's annotation files, and the photos that they list."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ssl_framework.data.catalog import PARTS
from ssl_framework.data.sources.finding import Finder
from ssl_framework.data.sources.text import decode
from ssl_framework.data.sources.walking import ANNOTATIONS, children, with_wrapped
from ssl_framework.errors import InputError, first_line
from ssl_framework.storage.locations import Table

_FEW = 20  # a folder with more JSON files has one for each image


def is_coco(file: Path) -> bool:
    content = file.read_bytes() if file.suffix.lower() == ".json" else b""
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*\{", content)) and b'"categories"' in content and b'"images"' in content


def json_files_in(root: Path) -> list[Path]:
    """The files that may be COCO's: in `root`, or in a folder such as train/ or annotations/."""
    folders = with_wrapped(root)
    folders += [each for each in map(Path, children(folders[-1])[0]) if part_of(each) or ANNOTATIONS.match(each.name)]
    found = (sorted(folder.glob("[!.]*.json")) for folder in folders)
    return [file for files in found if len(files) <= _FEW for file in files if "keypoints" not in file.name]


def part_of(path: Path) -> str:
    """The split in a name such as instances_val2017.json, or ""."""
    return next((PARTS[word] for word in re.findall("[a-z]+", path.stem.lower()) if word in PARTS), "")


@contextmanager
def reading(file: Path | str) -> Iterator[None]:
    """Blame `file` for whatever is missing or malformed in its annotations."""
    try:
        yield
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Can't read the annotations in {file}: {cause}. Export them again.") from error


def load(file: Path, table: Table) -> tuple[dict[str, Any], dict[Any, str]]:
    """The file's content, and the path of each image's id."""
    own = file.parent.parent if ANNOTATIONS.fullmatch(file.parent.name) else file.parent
    finder = Finder(Path(table.get("image_folder") or own).expanduser().absolute(), file)

    def path(name: str) -> str:
        found = None if finder.exists(name) else finder.search(name, "") or finder.search(Path(name).name, "")
        return found or finder.as_given(name)

    with reading(file):
        content = json.loads(decode(file))
        return content, {image["id"]: path(image["file_name"]) for image in content["images"]}


def photos_in(file: Path, table: Table) -> dict[str, str]:
    """Each photo and its split. One file is one split, so it has no name."""
    return dict.fromkeys(load(file, table)[1].values(), "")
