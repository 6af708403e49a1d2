"""Time opening a folder of a million files, and measure what a loader's worker copies of the list. For Linux."""

import argparse
import io
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

from PIL import Image

from ssl_framework.data import open_source


def write_files(root: Path, count: int) -> None:
    """1,000 class folders of hard links to a photo each."""
    photo = io.BytesIO()
    Image.new("RGB", (200, 200)).save(photo, "JPEG")
    for number in range(count):
        folder = root / f"class_{number % 1000:03}"
        if number < 1000:
            folder.mkdir()
            (folder / "first.jpg").write_bytes(photo.getvalue())
        else:
            os.link(folder / "first.jpg", folder / f"IMG_{number:07}.jpg")


def private_megabytes() -> float:
    return int(re.search(r"Private_Dirty:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        write_files(Path(root), args.files)
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            store = open_source(root).train.images
            seconds.append(time.perf_counter() - start)
        print(f"{args.files:,} files: {statistics.median(seconds):.1f} s, the median of 3", flush=True)
        if os.fork() == 0:
            before = private_megabytes()
            characters = sum(len(store.name(position)) for position in range(len(store)))
            print(
                f"Reading {characters / 2**20:.0f} MB of paths cost a worker {private_megabytes() - before:.1f} MB",
                flush=True,
            )
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    main()
