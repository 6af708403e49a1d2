"""What every result can do, and the checks of where it will be saved."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from ssl_framework.errors import InputError, setting
from ssl_framework.reports import formats
from ssl_framework.storage.locations import Place
from ssl_framework.storage.plain_files import write_json


class Result:
    """It prints as text, shows as tables and pictures in a notebook, and can be saved."""

    def save(self, out: Place) -> None:
        """Write what the command would have written to `out`."""
        raise NotImplementedError

    def _saved_to(self, out: Place | None) -> Self:
        if out is not None:
            self.save(out)
        return self

    def _text(self) -> str:
        raise NotImplementedError

    def _html(self) -> Iterable[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._text()

    def _repr_html_(self) -> str:
        return formats.fragment(self._html())


class Document(Result):
    """A result whose public attributes are the keys of a JSON file, which is saved beside a page."""

    format = 1

    def _content(self) -> dict[str, Any]:
        return {"format": self.format} | {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _write(self, folder: Path, stem: str, title: str) -> None:
        write_json(folder / f"{stem}.json", self._content())
        formats.write_page(folder / f"{stem}.html", title, self._html())


def writable_folder(given: Place) -> Path:
    """Check a folder before the work starts. It is made only when there is something to put in it."""
    out = Path(given).expanduser()
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()  # permissions alone don't tell, on a network drive or for root
    except OSError as error:
        fix = f"Choose another {setting('out')}."
        raise InputError(f"Can't write to {out}: {nearest} isn't a folder that you may write in. {fix}") from error
    return out


def writable_file(given: Place, suffixes: Sequence[str], data: object = None) -> Path:
    out = Path(given).expanduser()
    if out.suffix.lower() not in suffixes or out.is_dir():
        raise InputError(f"{setting('out')} is a file that ends in {' or '.join(suffixes)}, not {given}.")
    if isinstance(data, str | os.PathLike) and out.resolve() == Path(data).expanduser().resolve():
        raise InputError(f"{setting('out')} would overwrite {data}, which is the data. Choose another file.")
    writable_folder(out.parent)
    return out
