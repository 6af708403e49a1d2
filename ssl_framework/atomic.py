"""Writing a file so that it is always whole: the old content, or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ssl_framework.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once the block has ended well."""
    path = Path(path)
    partial = path.with_name(f".partial.{path.name}")  # beside it, for only a rename within one disk is atomic
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        kept = "The earlier file is whole. " if path.is_file() else ""
        raise InputError(
            f"Can't write {path}: {error.strerror or error}. {kept}Check the free space and the permissions there."
        ) from error


def write_atomically(path: str | os.PathLike[str], content: bytes | memoryview | str) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
