"""Cut the bundled sample from Debian's `dataset-fashion-mnist`: the first 800 and 200 images of each class."""

import argparse
import gzip
from pathlib import Path

import numpy as np

SAMPLE = Path(__file__).parents[1] / "ssl_framework" / "data" / "fashion_mnist" / "sample.npz"


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=SAMPLE)
    args = parser.parse_args()

    arrays = {}
    for split, prefix, per_class in (("train", "train", 800), ("test", "t10k", 200)):
        images = read_idx(args.source / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(args.source / f"{prefix}-labels-idx1-ubyte.gz", 8)
        keep = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
        arrays |= {f"{split}_images": images[keep], f"{split}_labels": labels[keep]}
    np.savez_compressed(args.out, **arrays)


if __name__ == "__main__":
    main()
