"""What every result can do, and the checks of where it will be saved."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ssl_framework.encoders.export import HEAD, export_folder
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation import formats
from ssl_framework.evaluation.saved_classifier import FOLDER, Fitted, save_classifier

Place = str | os.PathLike[str]


class Result:
    """It prints as text, shows as tables and pictures in a notebook, and can be saved."""

    def save(self, out: Place) -> None:
        """Write what the command would have written to `out`."""
        raise NotImplementedError

    def _content(self) -> dict[str, Any]:
        """The public attributes, as a JSON file holds them."""
        return {"format": getattr(self, "format", 1)} | {k: v for k, v in vars(self).items() if not k.startswith("_")}

    def _text(self) -> str:
        raise NotImplementedError

    def _html(self) -> Iterable[str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._text()

    def _repr_html_(self) -> str:
        return formats.fragment(self._html())


def save_evaluation(scores: Result, fitted: Fitted | None, out: Place) -> None:
    folder = writable_folder(out)
    if export_folder(folder / FOLDER):  # first, or an earlier classifier could pass for that of the new scores
        (folder / FOLDER / HEAD).unlink(missing_ok=True)
    formats.write_json(folder / "evaluation.json", scores._content())
    formats.write_page(folder / "evaluation.html", "Evaluation", scores._html())
    if fitted:
        save_classifier(folder / FOLDER, fitted)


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
