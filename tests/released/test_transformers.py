"""A Swin's checkpoint and export, as a release wrote them under transformers 4.48 and 5. Never write them again.

The two versions name and order Swin's tensors differently. Each checkpoint is a run of ReLIC with adapters, after the
first of its two epochs. The figures are that release's, under the version that wrote the file.
"""

import pytest

import ssl_framework as sf
from tests.helpers import fit, photos
from tests.released.resuming import HERE

pytestmark = pytest.mark.needs("transformers")

HALFWAY = {4: [-0.772, -1.20088, 1.66591, 0.4705], 5: [0.06365, -1.47847, 0.42618, 1.50846]}
# The difference between two images. The last bias has no true gradient, so Adam moves it by rounding errors.
FINISHED = {4: [-1.62239, -1.9396, 3.5993, 0.11683], 5: [-1.70055, -2.23847, 1.93659, 2.67375]}


def features(encoder):
    return encoder.eval()(photos(2, 16, 16) / 255)


@pytest.mark.parametrize("version", HALFWAY)
def test_they_give_the_features_that_they_gave(version):
    file, export = HERE / f"transformers{version}-2.ckpt", HERE / f"transformers{version}-export-1"
    for encoder in (sf.load_encoder(file), sf.load_encoder(export), sf.ReLIC.load_from_checkpoint(file)):
        assert features(encoder)[0].tolist() == pytest.approx(HALFWAY[version], abs=1e-4)


@pytest.mark.parametrize("version", FINISHED)
def test_the_run_ends_as_it_would_have_under_its_own_version(version):
    method = sf.ReLIC.load_from_checkpoint(file := HERE / f"transformers{version}-2.ckpt")
    fit(method, ckpt_path=file, max_epochs=2)
    first, second = features(method)
    assert (first - second).tolist() == pytest.approx(FINISHED[version], abs=1e-4)
