"""CSV files that spreadsheets and programs both read as meant."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], names: Iterable[str]) -> None:
    """`names` is all the users' text that the rows hold."""
    # A spreadsheet needs the byte-order mark to read anything but ASCII, and other programs trip over it.
    encoding = "utf-8" if all(map(str.isascii, names)) else "utf-8-sig"
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)


def as_text(name: str) -> str:
    """A name that a spreadsheet won't take for a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) or name.startswith(("\t", "\r")) else name
