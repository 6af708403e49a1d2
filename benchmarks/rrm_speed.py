"""Time the RRM audit against the paper's protocol, and measure its memory. Needs Linux and an idle machine.

The features are synthetic: the closed form's cost doesn't depend on their values.
"""

import argparse
import multiprocessing
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ssl_framework.evaluation import rrm_audit
from ssl_framework.evaluation.arrays import ARRAYS

DIM, TRIALS, TEST_SAMPLES = 2048, 20, 10_000


def make_task(samples: int, classes: int) -> list[Tensor]:
    torch.manual_seed(0)
    centres, arrays = 0.05 * torch.randn(classes, DIM), []
    for count in (samples, TEST_SAMPLES):
        features, labels = torch.randn(count, DIM), torch.randint(classes, (count,))
        for rows, their_labels in zip(features.split(1000), labels.split(1000), strict=True):
            rows.add_(centres[their_labels]).relu_()
        arrays += [features, labels]
    return arrays


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def one_paper_fit(features: Tensor, labels: Tensor) -> None:
    """A bare loop over features in memory, with no loader to slow it."""
    layer = nn.Linear(DIM, 10)
    optimizer = torch.optim.Adam(layer.parameters(), 2e-4, (0.8, 0.999), weight_decay=1e-6)
    for _ in range(100):
        for rows in torch.randperm(len(labels)).split(512):
            optimizer.zero_grad()
            nn.functional.cross_entropy(layer(features[rows]), labels[rows]).backward()
            optimizer.step()


def speed(repeats: int) -> None:
    task = make_task(50_000, 10)
    paper = (1 + TRIALS) * statistics.median(seconds(lambda: one_paper_fit(*task[:2])) for _ in range(repeats))
    print(f"| The paper's protocol ({1 + TRIALS} x one timed fit) | {paper:.0f} s | |", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/f.npz", **{name: array.numpy() for name, array in zip(ARRAYS, task, strict=True)})
        command = [sys.executable, "-m", "ssl_framework", "rrm", "--features", f"{folder}/f.npz", "--out", folder]
        contenders = {
            "`rrm_audit`, without checks of the data": lambda: rrm_audit(*task, device="cpu", checks=False),
            "`rrm_audit`": lambda: rrm_audit(*task, device="cpu"),
            "The whole `rrm` command": lambda: subprocess.run(
                [*command, "--device=cpu"], check=True, capture_output=True
            ),
        }
        for name, work in contenders.items():
            low, *_, high = times = sorted(seconds(work) for _ in range(max(repeats, 2)))
            median = statistics.median(times)
            print(f"| {name} | {median:.1f} s ({low:.1f} to {high:.1f}) | {paper / median:.0f}x |", flush=True)


def scale(samples: int, classes: int) -> str:
    def gigabytes(field: str) -> float:
        return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9

    task = make_task(samples, classes)
    before = gigabytes("VmRSS")
    taken = seconds(lambda: rrm_audit(*task, device="cpu"))
    return f"| {samples:,} x {DIM:,}, {classes:,} classes | {taken:.1f} s | {gigabytes('VmHWM') - before:.2f} GB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "scale"])
    args = parser.parse_args()
    if args.only != "scale":
        print("| 50,000 x 2,048, 10 classes | Median time | Speed-up |\n|---|---|---|")
        speed(args.repeats)
    if args.only != "speed":
        print("\n| Features | Time | Peak memory beyond them |\n|---|---|---|")
        # Each in a fresh process, whose peak is its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            for size in ((50_000, 10), (500_000, 10), (50_000, 1000), (200_000, 1000)):
                print(pool.submit(scale, *size).result(), flush=True)


if __name__ == "__main__":
    main()
