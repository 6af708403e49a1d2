"""Classifiers of 12-bit images, as releases wrote them. Never write them again.

deep-2.ckpt and its export deep-1 chose no range, so they took 65,535 for white. deep-3.ckpt and its export deep-2 chose
4,095. The figures are those of the release that wrote each.
"""

import numpy as np
import pytest
import torch

import ssl_framework as sf
from ssl_framework.augment.spatial import to_float
from tests.helpers import fashion, fit
from tests.released.resuming import HERE

BY_TYPE, CHOSEN = [0.6394, 0.63599, 0.56964], [0.59445, 0.58927, 0.58909]


def deep(count):
    return fashion().train.images[:count, 0].numpy().astype(np.uint16) * 16, np.arange(count) % 2


@pytest.mark.parametrize(
    ("name", "expected"), [("deep-2.ckpt", BY_TYPE), ("deep-1", BY_TYPE), ("deep-3.ckpt", CHOSEN), ("deep-2", CHOSEN)]
)
def test_it_predicts_what_it_did_and_so_does_its_new_export(name, expected):
    for classifier in (HERE / name, sf.export(classifier=HERE / name, out="again")):
        assert sf.predict(classifier, deep(3)[0]).confidences == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "white"), [("deep-2.ckpt", 65535), ("deep-3.ckpt", 4095)])
def test_it_resumes_on_its_own_scale(name, white):
    images, labels = deep(40)
    data = sf.ImageDataModule((images // 4, labels), 8)  # a new run would choose 1,023
    method = sf.Supervised(**torch.load(HERE / name)["hyper_parameters"])
    fit(method, datamodule=data, ckpt_path=HERE / name, max_epochs=21).save_checkpoint("later.ckpt")
    assert to_float(data.splits.train.images[torch.arange(30)]).max() * white == pytest.approx(1020)
    assert sf.load_encoder("later.ckpt").chosen_range == sf.load_encoder(HERE / name).chosen_range
