import re
import shlex

import pytest

from ssl_framework.cli import main
from tests.helpers import TINY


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
    """The one line with which a command fails."""

    def run(command):
        with pytest.raises(SystemExit) as exit_:
            cli(command)
        message = capsys.readouterr().err
        assert exit_.value.code == 2
        assert re.fullmatch(r"error: .{20,400}\n", message)
        return message

    return run


@pytest.fixture
def tiny_fit(small_folder):
    """A `fit` that takes a moment: three steps an epoch."""
    sizes = f"--model.backbone_args '{TINY['backbone_args']}' --model.image_size 16 --data.batch_size 16"
    return f"fit -c relic/cifar10-cpu --data.source {small_folder} {sizes} --trainer.max_epochs 2"
