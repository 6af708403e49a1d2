"""The --import flag."""

import importlib
import sys
from pathlib import Path

from ssl_framework.errors import InputError, first_line


def import_users_module(name: str) -> None:
    """Import a module by its name, also from the working directory, or by the path of its file."""
    path = Path(name).expanduser()
    folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
    if str(folder.absolute()) not in sys.path:
        sys.path.insert(0, str(folder.absolute()))
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Can't import {name}: {first_line(error)}. Give a .py file or a module's name, and install what it needs."
        ) from error
