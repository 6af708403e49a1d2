import gc
import os
import re
import shlex
import signal
import tempfile
from functools import cache
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings
from lightning_fabric.utilities import registry
from tqdm import tqdm

from ssl_framework.cli import main
from tests.helpers import TINY, write_folder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The tests run side by side, so each of them, and each process that they start, keeps to one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))  # downloads outlive each test's own home
os.environ["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # and so does the list of fonts

# Each new `Trainer` would search all installed packages for plug-ins, which takes a fifth of a tiny run.
registry.entry_points = cache(registry.entry_points)

# `nohup` and a shell's `&` ignore these signals, and the tests and their processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    # The long tests of the whole product go first, or one worker ends on them while the other waits.
    items.sort(key=lambda item: item.path.parent != Path(__file__).parent)
    for item in items:  # Of a test that runs for every method, the quick subset has a few unlike ones.
        variant = item.callspec.params.get("variant") if hasattr(item, "callspec") else None
        if isinstance(variant, str) and variant not in ("relic", "simclr", "dino", "finetune"):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full garbage collection spends half a second on the libraries' objects
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="module")
def frozen_imports():
    """The same for the libraries that earlier tests have imported."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for module in marker.args:
            pytest.importorskip(module)
    if marker := item.get_closest_marker("gpu"):
        needed, present = marker.kwargs.get("count", 1), torch.cuda.device_count()
        if present < needed:
            pytest.skip(f"needs {needed} CUDA device(s), and this machine has {present}")


@pytest.fixture(scope="session")
def homes(tmp_path_factory):
    """Each `mktemp` lists all the earlier tests' folders, so the tests' homes are kept apart from those."""
    return tmp_path_factory.mktemp("homes")


@pytest.fixture(autouse=True)
def isolated(tmp_path, homes, monkeypatch):
    """Each test starts in an empty folder, with a seed, and without what Lightning leaves in the environment."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    environment = dict(os.environ)
    monkeypatch.setenv("HOME", tempfile.mkdtemp(dir=homes))  # for the teacher's cache
    yield
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]


@pytest.fixture(autouse=True)
def closed_bars():
    """Lightning's own bar stays open after an error. `ProgressBar.on_exception` says how that can harm a later test."""
    yield
    for bar in list(tqdm._instances):
        bar.close()


@pytest.fixture(autouse=True)
def without_a_gpu(request, monkeypatch):
    """A test that isn't marked `gpu` runs as on a machine without one, and so do its processes."""
    if not request.node.get_closest_marker("gpu") and torch.cuda.device_count():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process, and returns what it printed."""

    def run(command):
        capsys.readouterr()
        main(shlex.split(command))
        printed = capsys.readouterr()
        return printed.out + printed.err

    return run


@pytest.fixture
def refusal(cli, capsys):
    """The one line with which a command fails, after at most `notes` others and the summary of its data."""

    def run(command, notes=0):
        with pytest.raises(SystemExit) as exit_:
            cli(command)
        *earlier, message = capsys.readouterr().err.splitlines(keepends=True)
        earlier = [line for line in earlier if not line.startswith("Data: ")]
        assert (exit_.value.code, earlier[notes:]) == (2, [])
        assert re.fullmatch(r"error: .{20,400}\n", message)
        return message

    return run


@pytest.fixture(scope="session")
def tiny_fit(small_folder):
    """A `fit` that takes a moment: three steps an epoch."""
    sizes = f"--model.backbone_args '{TINY['backbone_args']}' --model.image_size 16 --data.batch_size 16"
    return f"fit -c relic/cifar10-cpu --data.source {small_folder} {sizes} --trainer.max_epochs 2"


@pytest.fixture(autouse=True)
def few_plots(request, monkeypatch):
    """Plotting takes longer than a tiny run, so only the tests that ask for `plots` pay for it."""
    if "plots" not in request.fixturenames:
        monkeypatch.setattr("ssl_framework.loggers.folder.curves", lambda rows: None)
        for caller in ("pictures", "rrm"):
            monkeypatch.setattr(f"ssl_framework.callbacks.{caller}.publish", lambda *_: None)


@pytest.fixture
def plots():
    pass


@pytest.fixture(scope="session")
def small_folder(tmp_path_factory):
    """train/ and test/ with 48 and 18 images of 28 px in six classes."""
    root = tmp_path_factory.mktemp("small")
    write_folder(root / "train", per_class=8)
    write_folder(root / "test", per_class=3, split="val")
    return root


@pytest.fixture(scope="session")
def photo_folder(tmp_path_factory):
    """The same, enlarged to many sizes, so that they are read as photos."""
    root = tmp_path_factory.mktemp("photos")
    write_folder(root / "train", per_class=8, enlarge=True)
    write_folder(root / "val", per_class=3, split="val", enlarge=True)
    return root
