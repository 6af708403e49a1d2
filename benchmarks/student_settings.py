"""Scores one setting of `distill/folder` without the labels of any test image.

    python -m benchmarks.student_settings --data FOLDER --set NAME --unlabelled N --steps S [FLAGS OF FIT]

A third of the training groups score the student. The other groups and the test images are what it may learn from.
"""

import argparse
import random
import tempfile
from pathlib import Path

import ssl_framework as sf
from benchmarks.distillation import DRAWN_FROM, score_of
from benchmarks.learn import SETS, manifest
from ssl_framework.cli import main as command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--set", choices=SETS, default="clothing")
    parser.add_argument("--unlabelled", type=int, default=900)
    parser.add_argument("--steps", default="2000")
    args, flags = parser.parse_known_args()

    train, test = SETS[args.set](args.data.absolute())
    groups = list(dict.fromkeys(group for _, _, group in train))
    held = set(random.Random(0).sample(groups, len(groups) // 3))
    scoring, rest = ([row for row in train if (row[2] in held) == side] for side in (True, False))
    random.Random(0).shuffle(rest)
    with tempfile.TemporaryDirectory() as out:
        pool = manifest(Path(out, "pool.csv"), [], taught := [*rest, *test][: args.unlabelled])
        places = ["--data.source", str(pool), "--trainer.default_root_dir", out]
        length = ["--trainer.max_steps", args.steps, "--trainer.limit_val_batches", "0"]
        command(["fit", "-c", "distill/folder", "--model.teacher_size", "224", *places, *length, *flags])
        score = score_of(sf.load_encoder(Path(out, "distill/version_0")), rest[-DRAWN_FROM:], scoring)
    print(f"| {args.set} | {len(taught):,} | {args.steps} | {' '.join(flags)} | {score:.1%} of {len(scoring):,} |")


if __name__ == "__main__":
    main()
