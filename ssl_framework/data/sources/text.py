"""A text file's content, in the encodings that people save."""

import math
import re
from pathlib import Path

from charset_normalizer import from_bytes

from ssl_framework.console import announce
from ssl_framework.errors import InputError

MAX_BYTES = 1024**3
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def decode(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over 1 GiB, the limit for a manifest. Use folders or shards for so many images.")
    # charset_normalizer ranks short files wrongly, so it only lists the encodings that fit, and we prefer Unicode.
    fitting = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    found = min(fitting, key=lambda match: match.encoding == "cp1252", default=None)
    if found is None or "\0" in (text := str(found).rstrip("\0")):
        raise InputError(f"{path} isn't plain text in a known encoding. Save it as CSV (UTF-8).")
    if found.encoding == "cp1252":
        announce(f"{path} isn't UTF-8, so it is read as Windows-1252. If names come out wrong, save it as UTF-8.")
    return re.sub("[\x1a\ufeff\u200b]", "", text)  # invisible leftovers of old tools, and of joining files
