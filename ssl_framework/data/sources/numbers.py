"""Numbers as people write them in tables."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

# How numbers are written, each with its separator of thousands and its decimal mark. The one that fits most is used.
_SPELLINGS = (
    (r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?", "", "."),
    (r"[-+]?([1-9]\d{0,2}(,\d{3})+|\d+)(\.\d+)?", ",", "."),
    (r"[-+]?([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d+)?", ".", ","),
)


def numbers_in(names: Sequence[str]) -> Tensor:
    """NaN for a name that is no number. Spaces and the signs of money and per cent are ignored."""
    bare = [re.sub(r"[\s$€£¥₹%]", "", name).replace("\N{MINUS SIGN}", "-") for name in names]
    readings = (
        torch.tensor(
            [float(n.replace(gap, "").replace(mark, ".") if re.fullmatch(form, n) else "nan") for n in bare],
            dtype=torch.float64,
        )
        for form, gap, mark in _SPELLINGS
    )
    return max(readings, key=lambda numbers: int(numbers.isfinite().sum()))
