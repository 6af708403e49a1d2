"""Does ReLIC's invariance penalty help? Trains its CPU recipe with and without, and prints docs/results.md's table."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

PENALTIES = {"none": ["--model.alpha", "0"], "kl": [], "euclidean": ["--model.invariance", "euclidean"]}
CORRUPTED_IMAGES = 2000


def command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "ssl_framework", *map(str, arguments)], check=True, stdout=sys.stderr)


def measure(penalty: str, seed: int, data: str, out: Path) -> list[str]:
    """Whatever an earlier call left in `out` is used again."""
    name = f"{penalty}-{seed}"
    run, scores, errors = out / name / "version_0", out / name / "evaluation.json", out / name / "robustness.json"
    if not scores.is_file():
        where = ["--name", name, "--ckpt_path", "last", "--trainer.default_root_dir", out, "--data.source", data]
        command("fit", "-c", "relic/cifar10-cpu", "--seed_everything", seed, *PENALTIES[penalty], *where)
        command("evaluate", "--encoder", run, "--data", data, "--out", out / name)
    if not errors.is_file():
        images = ["--data", data, "--generate", "--max_samples", CORRUPTED_IMAGES]
        command("robustness", "--classifier", out / name, *images, "--out", out / name)
    score, error = (json.loads(file.read_text()) for file in (scores, errors))
    return [
        f"{score['linear_top1']:.1%}",
        f"{score['knn_top1']:.1%}",
        f"{score['fisher_ratio']['median']:.3f}",
        f"{score['within_class_variance']:.3f}",
        f"{error['mean_error']:.1%}",
        f"{error['mean_error'] - error['clean_error']:.1%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", help="a dataset's name, or a folder with train/ and test/")
    parser.add_argument("--penalties", nargs="+", choices=PENALTIES, default=list(PENALTIES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--out", type=Path, default=Path("runs/relic-claim"))
    args = parser.parse_args()

    print("| Penalty | Seed | Linear | kNN | Fisher ratio | Within-class variance | Corruption error | Over clean |")
    print("|---" * 8 + "|")
    for penalty in args.penalties:
        for seed in args.seeds:
            print(f"| {' | '.join([penalty, str(seed), *measure(penalty, seed, args.data, args.out)])} |", flush=True)


if __name__ == "__main__":
    main()
