"""`learn` on masks, anomalies and amounts, as docs/results.md reports it. Needs an idle machine.

    python -m benchmarks.tasks --data FOLDER camvid-20 tiles-100 ...

The folder has camvid/, tiles/ and solar-cells/. Each case runs the command in a process of its own.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

Rows = list[dict[str, object]]
_FIGURES = ("false_alarms", "detected", "pixel_auroc", "aupro", "coverage", "mean_absolute_error")


def listed(table: Path) -> Rows:
    with table.open() as file:
        rows = list(csv.DictReader(file))
    return [row | {key: table.parent / row[key] for key in row.keys() & {"path", "mask"}} for row in rows]


def write_table(table: Path, rows: Rows) -> None:
    with table.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def of_split(rows: Rows, split: str) -> Rows:
    return [row for row in rows if row["split"] == split]


def camvid(data: Path, every: bool) -> Rows:
    rows, frames = listed(data / "camvid/twenty.csv"), sorted((data / "camvid/images/train").glob("*.jpg"))
    train = [{"path": each, "mask": data / f"camvid/masks/train/{each.stem}.png", "split": "train"} for each in frames]
    return [*train, *of_split(rows, "test")] if every else rows


def tiles(data: Path, good: int, tested: bool = True) -> Rows:
    rows = listed(data / "tiles/anomalies.csv")
    return of_split(rows, "train")[:good] + of_split(rows, "test") * tested


def other_tiles(data: Path, seed: int) -> Rows:
    """As many photos as anomalies.csv has, from another division of the tiles."""
    rows, draws = listed(data / "tiles/tiles.csv"), random.Random(seed)
    groups = sorted({str(row["group"]) for row in rows})
    trained, normal = (
        set(draws.sample(groups, len(groups) // 2)),
        max(set(labels := [r["label"] for r in rows]), key=labels.count),
    )

    def drawn(count: int, split: str, is_good: bool) -> Rows:
        own = [row for row in rows if (row["group"] in trained, row["label"] == normal) == (split == "train", is_good)]
        return [row | {"split": split} for row in draws.sample(own, count)]

    return drawn(100, "train", True) + drawn(80, "test", True) + drawn(80, "test", False)


def solar_cells(data: Path, as_anomalies: bool, count: int) -> Rows:
    """A run of 60 cells stands in for a module. Anomalies are the cells whose probability of a defect is 1."""
    cells = enumerate(map(str.split, (data / "solar-cells/labels.csv").read_text().splitlines()))
    rows: Rows = [
        {
            "path": data / "solar-cells" / path,
            "label": chance,
            "group": n // 60,
            "split": "train" if n // 60 % 10 >= 3 else "test",
        }
        for n, (path, chance, _) in cells
    ]
    random.Random(0).shuffle(rows)
    if not as_anomalies:
        return of_split(rows, "train")[:count] + of_split(rows, "test")[:200]
    good, bad = ([row for row in rows if row["label"] == chance] for chance in ("0.0", "1.0"))
    return of_split(good, "train")[:count] + of_split(good, "test")[:60] + of_split(bad, "test")[:60]


CASES: dict[str, Callable[[Path], Rows]] = {
    "camvid-20": partial(camvid, every=False),
    "camvid-367": partial(camvid, every=True),
    "tiles-100": partial(tiles, good=100),
    "tiles-16": partial(tiles, good=16),
    "tiles-100-fit": partial(tiles, good=100, tested=False),
    "tiles-10-fit": partial(tiles, good=10, tested=False),
    **{f"tiles-split-{seed}": partial(other_tiles, seed=seed) for seed in (1, 2, 3)},
    "solar-anomalies": partial(solar_cells, as_anomalies=True, count=100),
    **{f"solar-amounts-{count}": partial(solar_cells, as_anomalies=False, count=count) for count in (50, 500)},
}


def run(name: str, rows: Rows, out: Path, flags: Sequence[str]) -> str:
    (folder := out / name).mkdir(parents=True, exist_ok=True)
    write_table(table := out / f"{name}.csv", rows)
    command, began = (
        [sys.executable, "-m", "ssl_framework", "learn", "--data", table, "--out", folder],
        time.monotonic(),
    )
    _, status, usage = os.wait4(subprocess.Popen([*map(str, command), *flags], stdout=sys.stderr).pid, 0)
    if status:
        return f"| {name} | failed |"
    seconds, found = time.monotonic() - began, json.loads((folder / "learning.json").read_text())
    scores = [
        f"{100 * value:.1f}" if value is not None else ""
        for value in (found["score"], *found["interval"], found["plain"])
    ]
    more = ", ".join(f"{key} {value:.3f}" for key in _FIGURES if (value := found["figures"].get(key)) is not None)
    return f"| {name} | {' | '.join(scores)} | {seconds:.0f} | {usage.ru_maxrss / 1e6:.1f} | {more} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    args, flags = parser.parse_known_args()
    print("| Case | Score | Low | High | Plain | Seconds | GB | More |")
    for name in args.cases:
        print(run(name, CASES[name](args.data.absolute()), args.out, flags), flush=True)


if __name__ == "__main__":
    main()
