"""Reading a config file as editors really save it."""

import codecs
from pathlib import Path

import yaml

from ssl_framework.errors import InputError

MAX_BYTES = 1024**2


def read_config(path: Path) -> str:
    """The file's text, once it is known to be a YAML mapping in which no setting hides another."""
    text = _decode(path)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "it isn't text"
        fix = "Indent with spaces, not tabs." if "\\t" in problem else "Check the indentation, colons and quotes."
        raise InputError(
            f"{path}{f', line {mark.line + 1}' if mark else ''} isn't valid YAML: {problem}. {fix}"
        ) from error
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no settings. `ssl-framework recipes quickstart` prints an example.")
    _refuse_repeats(root, path, set())
    return text + "\n"


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check its permissions.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, so it is no config file. A checkpoint goes after --ckpt_path.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} isn't UTF-8 text. Save the file as UTF-8.") from error
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


def _refuse_repeats(node: yaml.Node, path: Path, visited: set[int]) -> None:
    if id(node) in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(id(node))
    seen = set()
    for child in node.value:
        if isinstance(node, yaml.MappingNode):
            key, child = child
            if str(key.value) in seen:
                raise InputError(f"{path}, line {key.start_mark.line + 1} sets {key.value!r} again. Merge the two.")
            seen.add(str(key.value))
        _refuse_repeats(child, path, visited)
