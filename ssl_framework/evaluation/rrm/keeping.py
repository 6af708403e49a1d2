"""Keeps the finished trainings of an end-to-end audit on disk, so that an interrupted audit goes on from them."""

import hashlib
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.errors import InputError
from ssl_framework.evaluation.rrm.trials import Procedure, predictions_of
from ssl_framework.storage.atomic import write_atomically


def keeping(procedure: Procedure, folder: Path, classes: int, tests: int) -> Procedure:
    """`procedure`, with its predictions for each set of labels kept in `folder`, which must be its alone."""

    def train_or_read(labels: Tensor) -> tuple[Tensor, Tensor]:
        file = folder / f"{hashlib.sha256(labels.numpy().tobytes()).hexdigest()[:16]}.safetensors"
        if not file.is_file():
            on_train, on_test = predictions_of(procedure, labels, classes, tests)
            write_atomically(file, save({"train": on_train, "test": on_test}), shared=True)
            return on_train, on_test
        announce("It had finished in an earlier audit, whose predictions are used.")
        try:
            kept = load_file(file)
        except SafetensorError as error:
            raise InputError(f"{file} is damaged. Delete it, and that training is repeated.") from error
        return kept["train"], kept["test"]

    return train_or_read
