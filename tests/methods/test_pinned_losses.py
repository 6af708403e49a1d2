"""A few steps of every method give the losses in pinned_losses.json, so a refactor can't change training unnoticed.

`python -m tests.methods.test_pinned_losses` adds the variants that have no pin yet, and never changes an existing one.
"""

import json
from pathlib import Path

import pytest
from pytorch_lightning import Callback

from tests.helpers import VARIANTS, data, fit, tiny

PINNED = Path(__file__).with_name("pinned_losses.json")


class Losses(Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, method, outputs, *_):
        self.values.append(outputs["loss"].item())

    def on_validation_end(self, trainer, method):
        self.values.append(trainer.callback_metrics["val/loss"].item())


def losses(variant):
    """Two epochs of three steps and a validation. In float64, so that other CPUs give the same digits."""
    fit(tiny(variant), seen := Losses(), datamodule=data(24), max_epochs=2, precision="64-true")
    return seen.values


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_losses_are_the_pinned_ones(variant):
    assert losses(variant) == pytest.approx(json.loads(PINNED.read_text())[variant], rel=1e-4)


if __name__ == "__main__":
    pins = json.loads(PINNED.read_text())
    pins |= {variant: [round(loss, 7) for loss in losses(variant)] for variant in VARIANTS if variant not in pins}
    PINNED.write_text("{\n" + ",\n".join(f'"{variant}": {values}' for variant, values in pins.items()) + "\n}\n")
