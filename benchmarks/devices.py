"""Time each method's `cifar10` recipe in each precision, and the views alone, on one device. Needs an idle machine.

The images are the bundled sample, enlarged. The time of a step doesn't depend on what they show.
"""

import argparse
import logging
import statistics
import time
import warnings

import torch
import yaml
from pytorch_lightning import Callback, Trainer

import ssl_framework
from ssl_framework import ImageDataModule
from ssl_framework.augment import SIMCLR_VIEWS, Pipeline, center_view
from ssl_framework.callbacks import OnlineProbe
from ssl_framework.runs.recipes import recipes

ROUNDS = 4  # the first warms up


def clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def summary(images: int, seconds: list[float]) -> str:
    rates = [images / duration for duration in seconds[1:]]
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


class EpochTimer(Callback):
    def __init__(self, device: str) -> None:
        self.device, self.seconds = device, []

    def on_train_epoch_start(self, *_: object) -> None:
        self.start = clock(self.device)

    def on_train_epoch_end(self, *_: object) -> None:
        self.seconds.append(clock(self.device) - self.start)


def time_training(recipe: str, precision: str, args: argparse.Namespace) -> str:
    config = yaml.safe_load(recipes()[recipe].read_text())
    method = getattr(ssl_framework, config["model"]["class_path"].rpartition(".")[2])(**config["model"]["init_args"])
    data, timer = (
        ImageDataModule("fashion-mnist-sample", args.batch_size or config["data"]["batch_size"]),
        EpochTimer(args.device),
    )
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    length = {"max_epochs": ROUNDS, "limit_train_batches": args.steps, "limit_val_batches": 0}
    trainer = Trainer(
        accelerator=args.device, devices=1, precision=precision, callbacks=[OnlineProbe(), timer], **quiet, **length
    )
    if args.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    trainer.fit(method, data)
    memory = f", {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB" if args.device == "cuda" else ""
    return summary(trainer.num_training_batches * data.batch_size, timer.seconds) + memory


def time_views(size: int, args: argparse.Namespace) -> str:
    sample = ImageDataModule("fashion-mnist-sample").splits.train.images[: args.batch_size or 256]
    images = (center_view(sample, size) * 255).byte().to(args.device)
    views, seconds = Pipeline(SIMCLR_VIEWS, size), []
    for _ in range(ROUNDS):
        start = clock(args.device)
        for _ in range(args.steps):
            views(images)
        seconds.append(clock(args.device) - start)
    return summary(args.steps * len(views) * len(images), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=15, help="in each of the rounds")
    parser.add_argument("--batch_size", type=int, help="by default each recipe's")
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")

    precisions = ["32-true", "bf16-mixed", "16-mixed"] if args.device == "cuda" else ["32-true"]
    print(f"{torch.cuda.get_device_name() if args.device == 'cuda' else 'CPU'}, torch {torch.__version__}")
    print(f"Images a second: the median of {ROUNDS - 1} rounds, and their range\n")
    print(f"| Recipe | {' | '.join(precisions)} |\n|---|{'---|' * len(precisions)}")
    for recipe in (name for name in recipes() if name.endswith("/cifar10") and not name.startswith(("linear", "fine"))):
        print(f"| `{recipe}` | {' | '.join(time_training(recipe, p, args) for p in precisions)} |", flush=True)
    for size in (32, 224):
        print(f"\nSimCLR views a second at {size} px: {time_views(size, args)}")


if __name__ == "__main__":
    main()
