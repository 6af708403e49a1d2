"""The seconds of every command, on a small input and on one ten times as large. Needs an idle machine.

    python -m benchmarks.commands --data FOLDER [CASE ...]

The folder has clothing/, camvid/, tiles/ and solar-cells/, and cifar10/ for `features`, which runs only if it is named.
Each command runs once, in a process of its own. "Command" is the life of that process. "Function" is its call less all
imports, even those made on the way, so it includes loading the encoder and writing the results.
"""

import argparse
import importlib
import random
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tasks import Rows, camvid, of_split, solar_cells, tiles, write_table

FEATURES, _TIMED = "features", "--timed"
_ON_FEATURES = ("evaluate", "rrm", "diagnose")
_IMAGES = "--encoder {encoder} --image_size 64 --data {data} --device {device}"
_PATCHES = "--encoder {encoder} --image_size 128 --tiles 1 --data {data} --device {device}"


def in_folders(root: Path) -> Rows:
    files = sorted(file for split in ("train", "test") for file in root.glob(f"{split}/*/*"))
    return [{"path": file, "label": file.parent.name, "split": file.parent.parent.name} for file in files]


def clothing(data: Path) -> Rows:
    return in_folders(data / "clothing")


class Case(NamedTuple):
    """A command line, and how many of the `rows` it gets in the small input.

    Attributes:
        needs: The case whose output is `{earlier}`.
        grows: Whether the command reads the images.
    """

    line: str
    rows: Callable[[Path], Rows] = clothing
    train: int = 120
    test: int = 30
    needs: str | None = None
    grows: bool = True


CASES = {
    "fit": Case(
        "fit -c simclr/cifar10-cpu --data.source {data} --data.batch_size 32 --trainer.max_epochs 1 "
        "--trainer.accelerator {accelerator} --trainer.devices 1 --trainer.default_root_dir {out}"
    ),
    "validate": Case("validate --ckpt_path {earlier}/simclr/version_0", needs="fit"),
    "embed": Case(f"embed {_IMAGES} --out {{out}}.npz"),
    "evaluate": Case(f"evaluate {_IMAGES} --out {{out}}"),
    "compare": Case(f"compare {_IMAGES} --features {{earlier}}.npz --out {{out}}", needs="embed"),
    "rrm": Case(f"rrm {_IMAGES} --out {{out}}"),
    "diagnose": Case(f"diagnose {_IMAGES} --out {{out}}"),
    "robustness": Case(f"robustness {_IMAGES} --out {{out}}", train=50, test=3),
    "export": Case("export --classifier {earlier} --onnx --out {out}", needs="evaluate", grows=False),
    "predict": Case("predict --classifier {earlier} --data {data} --device {device} --out {out}.csv", needs="evaluate"),
    "search": Case(f"search {_IMAGES} --split train --queries {{data}} --query_split test --out {{out}}"),
    "learn-classify": Case(f"learn {_IMAGES} --out {{out}}", train=80, test=20),
    "learn-regress": Case(
        f"learn {_IMAGES} --task regress --out {{out}}", partial(solar_cells, as_anomalies=False, count=2000), 50, 20
    ),
    "learn-segment": Case(f"learn {_PATCHES} --out {{out}}", partial(camvid, every=True), 8, 4),
    "learn-anomaly": Case(f"learn {_PATCHES} --task anomaly --out {{out}}", partial(tiles, good=100), 10, 10),
}


class Timing(NamedTuple):
    """Seconds."""

    command: float
    function: float

    def __str__(self) -> str:
        return f"{self.command:.1f} | {self.function:.1f}"


def timed(words: Sequence[str], folder: Path) -> Timing:
    """Run a command line in a new process."""
    with tempfile.TemporaryDirectory(dir=folder) as own:
        record, began = Path(own, "seconds"), time.monotonic()
        command = [sys.executable, "-m", "benchmarks.commands", _TIMED, str(record), *words]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if done.returncode:
            raise SystemExit(f"{done.stdout}\nFailed: ssl-framework {shlex.join(words)}")
        return Timing(time.monotonic() - began, float(record.read_text()))


def without_imports(work: Callable[[], object]) -> float:
    """The seconds of `work`, less those in which it imports."""
    machinery: Any = importlib._bootstrap  # type: ignore[attr-defined]
    load, spent, is_loading = machinery._find_and_load, 0.0, False

    def timed_load(*args: object) -> object:
        nonlocal spent, is_loading
        if is_loading or threading.current_thread() is not threading.main_thread():
            return load(*args)
        is_loading, began = True, time.monotonic()
        try:
            return load(*args)
        finally:
            is_loading, spent = False, spent + time.monotonic() - began

    machinery._find_and_load, began = timed_load, time.monotonic()
    try:
        work()
    finally:
        machinery._find_and_load = load
    return time.monotonic() - began - spent


def drawn(rows: Rows, train: int, test: int) -> Rows:
    shuffled = random.Random(0).sample(rows, len(rows))
    return of_split(shuffled, "train")[:train] + of_split(shuffled, "test")[:test]


@dataclass
class Bench:
    """Runs each case at most once for each size, in `folder`."""

    data: Path
    folder: Path
    encoder: str
    device: str
    scale: float
    _done: dict[tuple[str, int], tuple[int, Timing]] = field(default_factory=dict)

    def run(self, name: str, times: int) -> tuple[int, Timing]:
        """The number of images, and the seconds that they took."""
        if (name, times) not in self._done:
            case, out = CASES[name], self.folder / f"{name}-{times}"
            if case.needs:
                self.run(case.needs, times)
            rows = drawn(
                case.rows(self.data), *(times * max(2, round(self.scale * n)) for n in (case.train, case.test))
            )
            write_table(table := self.folder / f"{name}-{times}-data.csv", rows)
            names = {"data": table, "out": out, "earlier": self.folder / f"{case.needs}-{times}"}
            options = {"encoder": self.encoder, "device": self.device, "accelerator": self.device.partition(":")[0]}
            words = [word.format(**names, **options) for word in case.line.split()]
            self._done[name, times] = len(rows), timed(words, self.folder)
        return self._done[name, times]

    def table(self, names: Sequence[str]) -> Iterator[str]:
        yield "| Case | Images | Command, s | Function, s | Images | Command, s | Function, s | Function's growth |"
        yield "|---" * 8 + "|"
        for name in names:
            few, small = self.run(name, 1)
            if CASES[name].grows:
                many, large = self.run(name, 10)
                yield f"| {name} | {few:,} | {small} | {many:,} | {large} | {large.function / small.function:.1f}x |"
            else:
                yield f"| {name} | | {small} | | | | |"

    def on_features(self) -> Iterator[str]:
        rows = drawn(in_folders(self.data / "cifar10"), round(50_000 * self.scale), round(5000 * self.scale))
        write_features(file := self.folder / "features.npz", sorted(rows, key=lambda row: row["split"] == "test"))

        def run(turn: str, command: str) -> Timing:
            out = self.folder / f"{command}-{turn}"
            return timed([command, "--features", str(file), "--device", self.device, "--out", str(out)], self.folder)

        alone = [run("alone", command) for command in _ON_FEATURES]
        with ThreadPoolExecutor(len(_ON_FEATURES)) as pool:
            together = list(pool.map(partial(run, "together"), _ON_FEATURES))
        yield f"| {len(rows):,} x 384 features | Command, s | Function, s | Three at once: command, s | Function, s |"
        yield "|---" * 5 + "|"
        yield from ("| {} | {} | {} |".format(*row) for row in zip(_ON_FEATURES, alone, together, strict=True))


def write_features(file: Path, rows: Rows) -> None:
    """As `embed` would. They are simulated, with a falling spectrum, but name real images, which the checks read."""
    import numpy as np  # not at the top, where a timed process would import it before its command does

    draws, (paths, names, splits) = np.random.default_rng(0), ([str(row[key]) for row in rows] for key in rows[0])
    classes, labels = np.unique(names, return_inverse=True)
    values = 0.22 * draws.normal(size=(len(classes), 384))[labels] + draws.normal(size=(len(rows), 384))
    values = values * np.arange(1, 385) ** -0.45 @ np.linalg.qr(draws.normal(size=(384, 384))).Q
    np.savez(file, features=values.astype(np.float32), labels=labels, paths=paths, splits=splits, classes=classes)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"By default all of {', '.join(CASES)}, but not {FEATURES}.")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--encoder", default="timm/resnet18.a1_in1k", help="Download it first, or that is timed too.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scale", type=float, default=1.0, help="Multiplies the size of every input.")
    args = parser.parse_args(argv)
    if unknown := set(args.cases) - {*CASES, FEATURES}:
        parser.error(f"there is no case {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.data.absolute(), Path(folder), args.encoder, args.device, args.scale)
        names = [name for name in args.cases or CASES if name != FEATURES]
        for table in [bench.table(names)] * bool(names) + [bench.on_features()] * (FEATURES in args.cases):
            for line in table:
                print(line, flush=True)
            print()


if __name__ == "__main__":
    if sys.argv[1:2] == [_TIMED]:
        seconds = without_imports(lambda: importlib.import_module("ssl_framework.cli").main(sys.argv[3:]))
        Path(sys.argv[2]).write_text(str(seconds))
    else:
        main()
