import os

import pytest
import torch
from hypothesis import settings

from tests.helpers import write_folder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The tests run side by side, so each of them, and each process that they start, keeps to one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test starts in an empty folder, with a seed, and without what Lightning leaves in the environment."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    environment = dict(os.environ)
    yield
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]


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
