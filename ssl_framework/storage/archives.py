"""Checkpoints and .npz files are zip archives, whose readers skip the checksums when they map or load them."""

import zipfile
import zlib
from pathlib import Path

from ssl_framework.errors import InputError

_BYTES_AT_ONCE = 2**22


def require_intact(file: Path, fix: str) -> None:
    """Refuse a zip archive whose content no longer matches its checksums. Any other file passes."""
    if not zipfile.is_zipfile(file):
        return
    try:
        with zipfile.ZipFile(file) as archive:
            for member in (member for member in archive.infolist() if member.CRC):  # torch can write without them
                with archive.open(member) as content:
                    while content.read(_BYTES_AT_ONCE):
                        pass
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(f"{file} is damaged: it has changed since it was written. {fix}") from error
