"""Time us and our peers in turn, each in a process of its own, and print the tables of docs/results.md.

It needs the `bench` extra and an idle machine.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any, NamedTuple

import torch

from benchmarks.speed.settings import NETWORKS, VIT_BATCH, VIT_STEPS, Data
from ssl_framework.console import progress


class Contender(NamedTuple):
    title: str
    function: str
    arguments: dict[str, Any]
    needs: str = "torch"


def _ours(title: str, name: str = "simclr", **arguments: Any) -> Contender:
    return Contender(title, "ours.training", {"name": name, **arguments})


def _lightly(name: str, title: str = "lightly", **arguments: Any) -> Contender:
    return Contender(title, "peers.lightly_training", {"name": name, **arguments}, "lightly")


def _views(title: str, maker: str, size: int, steps: int, **arguments: Any) -> Contender:
    needs = "torch" if maker == "ours" else maker
    return Contender(title, "views.rate", {"maker": maker, "size": size, "steps": steps, **arguments}, needs)


_RESNET = {"backbone": "resnet18_cifar", "batch": 96, "steps": 1}

# The first of each table is what the ratios are of.
TABLES = {
    "simclr": (
        "SimCLR training, images a second",
        [
            _lightly("simclr"),
            _lightly("simclr", "lightly, with our allocator settings", helped=True),
            Contender("stable-pretraining", "peers.stable_pretraining", {}, "stable-pretraining"),
            _ours("Ours, with the probe"),
            _ours("Ours, with the probe, compiled", compile=True),
            _ours("Our step alone, on ready-made views", ready_made=True),
        ],
    ),
    "byol": ("BYOL training, images a second", [_lightly("byol"), _ours("Ours, with the probe", "byol")]),
    "moco": (
        "MoCo training, images a second",
        [
            _lightly("moco"),
            _ours("Ours, with the probe", "moco"),
            _ours("Ours, with 8 batch-norm groups", "moco", bn_splits=8),
        ],
    ),
    **{
        name: (
            f"{title} training of a small ViT, images a second",
            [
                Contender("lightly", "peers.lightly_on_a_vit", {"name": name}, "lightly"),
                Contender(
                    "lightly, with our allocator settings",
                    "peers.lightly_on_a_vit",
                    {"name": name, "helped": True},
                    "lightly",
                ),
                _ours("Ours, with the probe", name, batch=VIT_BATCH, steps=VIT_STEPS[name]),
            ],
        )
        for name, title in (("dino", "Multi-crop DINO"), ("mae", "MAE"))
    },
    "views32": (
        "Views a second at 32 px, on one thread",
        [
            _views("lightly", "lightly", 32, 3),
            _views("Stock kornia", "kornia", 32, 10),
            _views("Ours", "ours", 32, 40),
            _views("Ours, compiled", "ours", 32, 40, compiled=True),
        ],
    ),
    "views224": (
        "Views a second at 224 px with blur, on one thread",
        [
            _views("lightly", "lightly", 224, 3),
            _views("Stock kornia", "kornia", 224, 2),
            _views("Ours", "ours", 224, 6),
        ],
    ),
    "photos": (
        "Photos a second, from disk to two 224 px views",
        [
            Contender("lightly", "peers.lightly_photo_loader", {}, "lightly"),
            Contender("Ours, inside a fit", "ours.photo_fit", {}),
        ],
    ),
    "crops": (
        "Photos a second that one worker decodes and crops twice",
        [Contender("Pillow", "ours.photo_crops", {"by_pillow": True}), Contender("Ours", "ours.photo_crops", {})],
    ),
    "scale": ("SimCLR training by the size of the data", [_ours(f"{n:,} images", count=n) for n in (5000, 50_000)]),
    "memory": (
        "SimCLR training of `resnet18_cifar` at batch 96",
        [_ours("Plain", **_RESNET), _ours("With `checkpoint_activations`", checkpoint_activations=True, **_RESNET)],
    ),
}
_NEED_PHOTOS = ("views224", "photos", "crops", "resnet", "vit", "dino-photos")


def network_table(name: str, device: str, compiled: bool = False) -> tuple[str, list[Contender]]:
    work, method = NETWORKS[name][device], name if name == "dino-photos" else "simclr"
    title = "{} training of `{backbone}` at {image_size} px and batch {batch}, images a second"
    peer = Contender("lightly", "peers.lightly_dino_on_photos", work, "lightly")
    ways: dict[str, dict[str, Any]] = {"Ours, with the probe": {}}
    if device == "cuda":
        ways = ways if name == "cifar" else {}  # each process takes seconds to start
        ways["Ours, with the probe and `-c gpu`"] = {"fast": True}
        ways |= {"Ours, `-c gpu` without the probe": {"fast": True, "probe": False}} if name == "cifar" else {}
        ways |= {"Ours, decoding on the GPU": {"fast": True, "decode_on_device": True}} if name == "vit" else {}
    ours = [_ours(title, method, fitting=way, compile=compiled, **work) for title, way in ways.items()]
    if method == "simclr":
        return title.format("SimCLR", **work), [_lightly(method, **work), *ours]
    return title.format("DINO", **work), [peer, *ours]


def installed(package: str) -> str | None:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return None


def measure(contender: Contender, data: Data, folder: Path) -> dict[str, Any]:
    job, result = folder / "job.json", folder / "result.json"
    job.write_text(json.dumps([contender.function, vars(data), contender.arguments]))
    paths = [Path(__file__).parents[2], *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))}
    command = [sys.executable, "-m", "benchmarks.speed", "--job", job]
    done = subprocess.run(command, cwd=folder, env=environment, stdout=PIPE, stderr=STDOUT, text=True, check=False)
    if done.returncode:
        sys.exit(f"{contender.title} failed:\n{done.stdout[-3000:]}")
    return json.loads(result.read_text())


def carry_out(job: Path) -> None:
    function, data, arguments = json.loads(job.read_text())
    module, name = function.split(".")
    result = getattr(import_module(f"benchmarks.speed.{module}"), name)(Data(**data), **arguments)
    job.with_name("result.json").write_text(json.dumps(result))


def print_rates(title: str, contenders: list[Contender], data: Data, folder: Path, turns: int) -> None:
    print(f"\n| {title} | Median | Range | Ratio | Peak memory | |\n|---|---|---|---|---|---|")
    results: dict[str, list[dict[str, Any]]] = {contender.title: [] for contender in contenders}
    for contender in progress(contenders * turns, "Timing"):
        if installed(contender.needs):
            results[contender.title].append(measure(contender, data, folder))
    base = None
    for name, runs in results.items():
        if not runs:
            print(f"| {name} | not installed | | | | |")
            continue
        rates = [rate for run in runs for rate in run["rates"]]
        median = statistics.median(rates)
        base = base or median
        cells = [f"{median:,.0f}", f"{min(rates):,.0f} to {max(rates):,.0f}", f"{median / base:.2f}"]
        cells += [f"{max(run['memory'] for run in runs) / 1e9:.2f} GB"]
        cells += ["; ".join(sorted({run.get("note", "") for run in runs}))]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def print_calls(data: Data, folder: Path) -> None:
    print(
        "\n| A 32 px view on the GPU path | Batch | Top-level torch calls | Host synchronisations |\n|---|---|---|---|"
    )
    cases = [("Stock kornia", "kornia", 256, 0.0), *(("Ours", "ours", batch, 0.0) for batch in (256, 4096))]
    for title, maker, batch, blur in [*cases, ("Ours, with blur", "ours", 256, 0.5)]:
        result = measure(Contender(title, "views.calls", {"maker": maker, "batch": batch, "blur": blur}), data, folder)
        print(f"| {title} | {batch:,} | {result['calls']:,} | {result['waits']:,} |", flush=True)


def read_data(source: str, photos: str | None, device: str, folder: Path) -> Data:
    from ssl_framework.data import open_source

    train = open_source(source).train
    if not isinstance(train.images, torch.Tensor) or train.images.shape[1:] != (3, 32, 32) or train.labels.min() < 0:
        sys.exit(f"--data takes labelled images of 32 px, such as CIFAR-10's, and {source} has others.")
    torch.save((train.images, train.labels), folder / "small.pt")
    store = open_source(photos, labels=False).train.sample(20_000).store if photos else None
    paths = [str(Path(store.name(index)).absolute()) for index in range(len(store))] if store else []
    return Data(str(folder / "small.pt"), paths, device)


def print_tables(tables: Sequence[str], data: Data, folder: Path, turns: int = 1, compiled: bool = False) -> None:
    machine = f"{os.cpu_count()} cores of {platform.machine()}"
    machine += f" and one {torch.cuda.get_device_name()}" if data.device == "cuda" else ""
    packages = filter(None, map(installed, ("torch", "kornia", "lightly", "stable-pretraining")))
    print(f"{machine}; {', '.join(packages)}")
    for table in tables:
        if table == "calls":
            print_calls(data, folder)
            continue
        title, contenders = network_table(table, data.device, compiled) if table in NETWORKS else TABLES[table]
        if data.photos or table not in _NEED_PHOTOS:
            print_rates(title, contenders, data, folder, turns)
        else:
            print(f"\n{title}: left out, as it needs --photos FOLDER.")


def data_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--data", default="cifar10", help="labelled 32 px images: a dataset's name or a folder")
    parser.add_argument("--photos", help="a folder of full-size photos. Without it, their tables are left out")
    return parser


def main() -> None:
    parser, tables = data_parser("speed", __doc__), [*TABLES, *NETWORKS, "calls"]
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--turns", type=int, default=1, help="runs of each contender, against a machine that drifts")
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        carry_out(args.job)
        return
    with tempfile.TemporaryDirectory() as name:
        print_tables(args.tables, read_data(args.data, args.photos, "cpu", Path(name)), Path(name), args.turns)


if __name__ == "__main__":
    main()
