"""Lightning makes the GPU the default device while it sets up a model, which may then ask for its training images."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from ssl_framework.data import open_source
from ssl_framework.seeding import seeded_permutation, share_of_each_class
from tests.helpers import VARIANTS, assert_identical, data, tiny, trainer, write_shards

CHOICES = {
    "permutation": lambda splits: seeded_permutation(9, 1, 2),
    "share": lambda splits: share_of_each_class(splits.labelled.labels, 0.5),
    "sample": lambda splits: splits.train.sample(5).store.rows,
    "labelled sample": lambda splits: splits.labelled.sample(5, labelled=True).labels,
    "held out": lambda splits: splits.labelled.held_by_position(4),
    "joined": lambda splits: splits.train.followed_by(splits.val).store.rows,
    "copies": lambda splits: splits.copies_of_labelled,
}


@pytest.mark.parametrize("kind", ["small", "photos", "shards"])
def test_images_are_chosen_on_the_cpu_whichever_device_is_the_default(kind, small_folder, photo_folder, tmp_path):
    source = {"small": small_folder, "photos": photo_folder, "shards": tmp_path / "shards"}[kind]
    if kind == "shards":
        write_shards(source, [6, 6])
    usual, other = (open_source(source, labelled=small_folder) for _ in range(2))
    with torch.device("meta"):
        chosen = {name: choose(other) for name, choose in CHOICES.items()}
    assert_identical(chosen, {name: choose(usual) for name, choose in CHOICES.items()})


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_method_is_set_up_whichever_device_is_the_default(variant):
    def shapes(default):
        method, method.trainer = tiny(variant), trainer()
        method.trainer.datamodule, method.trainer.state.fn = data(), "fit"
        with torch.device(default), patch("torch.randn", partial(torch.randn, device="cpu")):  # meta has no values
            method.configure_model()
        return {name: value.shape for name, value in method.state_dict().items()}

    assert shapes("meta") == shapes("cpu")
