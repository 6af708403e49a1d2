"""Keeps a benchmark that goes on from saved results from mixing in those of another setup."""

import json
from pathlib import Path

from ssl_framework.data import Splits
from ssl_framework.data.record import changes, record_of
from ssl_framework.data.sources import base_of


def require_same_setup(record: Path, has_results: bool, source: str, splits: Splits, **flags: int) -> None:
    """Write the data and `flags` to `record`. Once there are results, refuse any others."""
    data = record_of(splits, [base_of(source)])
    if not has_results:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({"data": data} | flags, indent=2) + "\n")
    elif not record.is_file():
        raise SystemExit(f"{record.parent} has results, but no {record.name} to say of what. Give a new --out.")
    before = json.loads(record.read_text())
    others = [f"--{name} was {before[name]}" for name, value in flags.items() if before[name] != value]
    if differences := [*changes(before["data"], data), *others]:
        raise SystemExit(f"{record.parent} has results of another setup: {'; '.join(differences)}. Give a new --out.")
