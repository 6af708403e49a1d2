"""The time and the recall of `search`, at two sizes, from Python and from the command line.

    python -m benchmarks.search --data FOLDER [--features F.npz --rows 100000 1000000 --width 384]

The folder has clothing/, as docs/results.md lists it. A million real features aren't at hand, so `made` makes them.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import ssl_framework as sf

K, QUERIES, CHUNK = 10, 50, 50_000
KINDS = ("real-like", "isotropic", "near copies")
ENCODER, SIZE = "timm/resnet18.a1_in1k", 48


def made(kind: str, real: sf.Embeddings, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Features and labels. A real-like row is a real one plus half the difference between two others."""
    random = np.random.default_rng(0)
    values = np.empty((count, width if kind == "isotropic" else real.features.shape[1]), np.float32)
    picks = random.integers(len(real.features), size=(3, count))
    picks[0] %= 100 if kind == "near copies" else len(real.features)
    for start in range(0, count, CHUNK):
        rows = slice(start, start + CHUNK)
        if kind == "isotropic":
            random.standard_normal(dtype=np.float32, out=values[rows])
        else:
            a, b, c = real.features[picks[:, rows]]
            values[rows] = a + (0.5 if kind == "real-like" else 0.02) * (b - c)
    return values, real.labels[picks[0]]


def recall_of(found: Sequence[sf.Neighbours], values: np.ndarray, queries: np.ndarray) -> float:
    """The share of the rows found that are as near as the true Kth. Equal rows tie, and either is right."""
    chunks = (values[start : start + CHUNK].astype(np.float64) for start in range(0, len(values), CHUNK))
    similarities = np.hstack([queries @ chunk.T / np.linalg.norm(chunk, axis=1) for chunk in chunks])
    rows = np.array([[int(Path(path).stem) for path in near.paths[0]] for near in found])
    least = np.partition(similarities, -K)[:, -K, None]
    return (np.take_along_axis(similarities, rows, 1) >= least - 1e-12).mean()


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def command(folder: Path, **flags: object) -> str:
    words = [sys.executable, "-m", "ssl_framework", "search", f"--out={folder / 'out'}"]
    words += [f"--{name}={value}" for name, value in flags.items()]
    return f"{seconds(partial(subprocess.run, words, check=True, capture_output=True)):.1f} s"


def stored(kind: str, real: sf.Embeddings, count: int, width: int, folder: Path) -> list[str]:
    values, labels = made(kind, real, count + QUERIES, width)

    def embeddings(start: int, end: int, labels: np.ndarray = labels) -> sf.Embeddings:
        paths = [f"/photos/{row:07}.jpg" for row in range(start, end)]
        return sf.Embeddings(values[start:end], labels[start:end], paths, ["all"] * len(paths), real.classes, 0)

    def each(data: object, labels: np.ndarray) -> str:
        queries = (embeddings(row, row + 1, labels) for row in range(count, count + QUERIES))
        times = [1e3 * seconds(lambda one=one: found.append(sf.search(None, data, one, K))) for one in queries]
        return f"{np.median(times):.0f} ms ({np.percentile(times, 95):.0f})"

    data, one, found, none = embeddings(0, count), embeddings(count, count + 1), [], np.full_like(labels, -1)
    data.save(file := folder / "data.npz")
    one.save(folder / "one.npz")
    os.sync()
    first = seconds(partial(sf.search, None, file, one, K))
    cells = [f"{first:.1f} s", each(file, none), each(file, labels)]
    recall = recall_of(found[:QUERIES], values[:count], values[count:])
    if kind != KINDS[0]:
        return [*cells, f"{recall:.3f}", "", "", ""]
    sf.search(None, data, one, K)
    together = seconds(partial(sf.search, None, file, embeddings(count, count + QUERIES), K))
    line = command(folder, data=file, queries=folder / "one.npz")
    return [*cells, f"{recall:.3f}", each(data, none), f"{together:.1f} s", line]


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--features", help="What `embed` wrote. By default DINOv2's features of clothing/, at 56 px.")
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--width", type=int, default=384, help="That of the isotropic features.")
    parser.add_argument("--splits", nargs="*", default=["val", "train"], help="The parts to search as images.")
    args = parser.parse_args(argv)
    clothing = args.data / "clothing"
    if args.features:
        arrays = np.load(args.features)
        real = sf.Embeddings(arrays["features"], arrays["labels"], [], [], arrays["classes"].tolist(), 0)
    else:
        real = sf.embed("hf/facebook/dinov2-small", clothing, image_size=56)
    with tempfile.TemporaryDirectory() as name:
        folder, query = Path(name), min((clothing / "test").glob("*/*"))
        show("Images", "Python", "Command")
        for split in args.splits:
            flags = {"encoder": ENCODER, "image_size": SIZE, "data": clothing, "split": split, "queries": query}
            line = command(folder, **flags)  # first, as it downloads the encoder
            show(split, f"{seconds(partial(sf.search, **flags, out=folder / 'out')):.1f} s", line)
        show("Features", "Rows", "First call", "Query", "With a label", "Recall", "In memory", "50 at once", "Command")
        with patch.dict(os.environ, HOME=name):  # for the indexes
            for kind in args.kinds:
                for count in args.rows:
                    show(kind, f"{count:,}", *stored(kind, real, count, args.width, folder))
    print(f"Load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
