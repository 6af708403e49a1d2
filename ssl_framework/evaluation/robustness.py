"""Errors on corrupted images, and their normalised means, as in the ReLIC appendix's section E.5."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from ssl_framework.data import corruptions
from ssl_framework.data.corruptions import SEVERITIES, Cell


class Errors(NamedTuple):
    """A classifier's top-1 error on clean images, and for each corruption and severity that was measured."""

    clean: float
    corrupted: Mapping[Cell, float]

    def mean(self, corruption: str) -> float | None:
        """Over the five severities, if none is missing."""
        cells = [self.corrupted.get((corruption, severity)) for severity in SEVERITIES]
        return None if None in cells else fmean(cell for cell in cells if cell is not None)


ALEXNET = Errors(
    corruptions.ALEXNET_CLEAN,
    {(name, severity): error for name, error in corruptions.ALL.items() for severity in SEVERITIES},  # only means count
)


def summarize(errors: Errors, baseline: Errors | None = None, is_cut: bool = False) -> dict[str, Any]:
    """CE and relative CE for each corruption, and their means over the 15 test corruptions.

    Where some are missing, or `is_cut` says that images are, the means go under `partial` and are None outside it.
    """
    rows = {
        name: _row(name, errors, baseline) for name in corruptions.ALL if any(c == name for c, _ in errors.corrupted)
    }
    whole = [name for name in corruptions.TEST if errors.mean(name) is not None]
    means = {}
    for key, column in (("mean_error", "error"), ("mce", "ce"), ("mrce", "relative_ce")):
        values = [rows[name][column] for name in whole]
        means[key] = fmean(values) if values and None not in values else None
    missing = [f"{name}/{s}" for name in corruptions.TEST for s in SEVERITIES if (name, s) not in errors.corrupted]
    if missing or is_cut:
        return dict.fromkeys(means) | {"partial": means | {"over": whole, "missing": missing}, "corruptions": rows}
    return means | {"partial": None, "corruptions": rows}


def _row(name: str, errors: Errors, baseline: Errors | None) -> dict[str, Any]:
    own, theirs = errors.mean(name), baseline.mean(name) if baseline else None
    ce = relative_ce = None
    if own is not None and theirs is not None and baseline is not None:
        ce = own / theirs if theirs > 0 else None
        loss = theirs - baseline.clean
        relative_ce = (own - errors.clean) / loss if loss > 1e-9 else None  # a tie may differ by rounding
    return {
        "errors": [errors.corrupted.get((name, severity)) for severity in SEVERITIES],
        "error": own,
        "ce": ce,
        "relative_ce": relative_ce,
        "validation": name in corruptions.VALIDATION,
    }
