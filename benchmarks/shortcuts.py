"""What `start_scale` and `drop_patches` buy: the accuracy of SimCLR on CIFAR-10 against the processor's time."""

import argparse
import time
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Trainer

import ssl_framework as sf
from benchmarks.speed.settings import VIT, VIT_ARGS
from ssl_framework.data import Loader, Splits, open_source
from ssl_framework.evaluation import encode, ridge_accuracy
from ssl_framework.runs.job import quiet_console

NETWORKS: dict[str, dict[str, Any]] = {
    "cnn": {"backbone": "small_cnn"},
    "vit": {"backbone": f"timm/{VIT}", "backbone_args": VIT_ARGS},
}
WAYS: dict[str, dict[str, float]] = {"plain": {}, "scale": {"start_scale": 0.5}, "drop": {"drop_patches": 0.75}}
VIEWS = {"crop_scale": (0.35, 1.0), "jitter_strength": (0.4, 0.4, 0.4, 0.1), "blur": 0.0}
SETTINGS: dict[str, Any] = {
    "image_size": 32,
    "views": VIEWS,
    "temperature": 0.2,
    "optimizer": "muon",
    "warmup_steps": 20,
}


def row(splits: Splits, network: str, way: str, steps: int) -> str:
    torch.manual_seed(0)
    method, data = sf.SimCLR(**SETTINGS | NETWORKS[network] | WAYS[way]), sf.ImageDataModule("given", 64)
    data.splits, began = splits, time.process_time()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with quiet_console():
        Trainer(accelerator="cpu", max_steps=steps, limit_val_batches=0, **quiet).fit(method, data)
    seconds, parts = time.process_time() - began, (splits.train.sample(5000), splits.val)
    accuracy = ridge_accuracy(*(encode(method.encoder, Loader(part, 128, 32)) for part in parts))
    return f"| {network} | {way} | {steps} | {seconds:.0f} | {accuracy:.1%} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="NETWORK,WAY,STEPS", help=f"of {[*NETWORKS]} and {[*WAYS]}")
    parser.add_argument("--data", default="cifar10", help="a dataset's name, or a folder with train/ and test/")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    splits = open_source(args.data)
    print("| Network | Way | Steps | CPU seconds | Ridge, from 5,000 labels |\n|---|---|---|---|---|")
    for network, way, steps in (run.split(",") for run in args.runs):
        print(row(splits, network, way, int(steps)), flush=True)


if __name__ == "__main__":
    main()
