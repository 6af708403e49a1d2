"""Writing a file so that it is always whole: the old content, or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from ssl_framework.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str], shared: bool = False) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once the block has ended well.

    Its name is fixed, so that what a killed job left is reused, unless others may write a `shared` file at once.
    """
    path, mark = Path(path), f"-{uuid4().hex[:8]}" if shared else ""
    partial = path.with_name(f".partial{mark}.{path.name}")  # only a rename within one disk is atomic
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


def write_atomically(path: str | os.PathLike[str], content: bytes | memoryview | str, shared: bool = False) -> None:
    with replacing(path, shared) as partial:
        partial.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)
