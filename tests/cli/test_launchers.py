"""The command under each way of starting several processes."""

import json
import shlex
import signal
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from ssl_framework import __main__, embed, evaluate, load_encoder
from ssl_framework.cli.launched import _place
from tests.commands import (
    RUN,
    checkpoint,
    command,
    finished,
    free_port,
    history,
    signalled,
    started,
    started_python,
    trained_state,
)
from tests.helpers import TEACHER, assert_identical

pytestmark = pytest.mark.slow


def two_nodes(line, forked=False):
    """The results of two torchrun launchers on loopback. Ranks that are `forked` needn't import torch again."""
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    program = ["--start-method=fork", "--run-path", __main__.__file__] if forked else ["-m", "ssl_framework"]
    words = [*program, *shlex.split(line)]
    with ExitStack() as stack:
        nodes = [stack.enter_context(started_python(*launcher, f"--node-rank={n}", *words)) for n in (0, 1)]
        return [finished(node) for node in nodes]


def two_slurm_tasks(line, **environment):
    job = {"NTASKS": "2", "NTASKS_PER_NODE": "1", "NNODES": "2", "JOB_ID": "7", "LOCALID": "0", "NODELIST": "127.0.0.1"}
    environment |= {f"SLURM_{name}": value for name, value in job.items()} | {"MASTER_PORT": str(free_port())}
    with ExitStack() as stack:
        tasks = [stack.enter_context(started(line, SLURM_PROCID=n, SLURM_NODEID=n, **environment)) for n in "01"]
        return [finished(task) for task in tasks]


def test_a_run_moves_between_launchers_and_equals_the_unbroken_one(tiny_fit):
    line = signalled(f"{tiny_fit} -c ddp --model.target_network true --data.batch_size 8 --trainer.log_every_n_steps 1")
    first, second = two_nodes(line)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert "2 processes make a global batch of 16. Batch norm spans them all." in first.stderr
    assert ("Files are in" in first.stdout, second.stdout) == (True, "")
    assert (list(RUN.parent.iterdir()), checkpoint(RUN)["global_step"]) == ([RUN], 6)

    job, line = Path("runs/job/version_0"), f"{line} --name job --ckpt_path last"
    stopped = command(f"{line} --trainer.devices 2", SIGNAL_AT="SIGTERM 2 1 self")  # to the second rank alone
    assert (stopped.returncode, stopped.stderr.count("To resume")) == (128 + signal.SIGTERM, 1), stopped.stderr
    assert checkpoint(job)["global_step"] == 2
    results = two_slurm_tasks(line)
    assert [result.returncode for result in results] == [0, 0], results
    assert_identical(trained_state(job), trained_state(RUN))
    assert history(job) == history(RUN)


def test_torchrun_shares_a_commands_encoding_and_one_rank_writes(small_folder):
    line = f"evaluate --encoder {TEACHER} --data {small_folder} --checks false"
    first, second = two_nodes(line, forked=True)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr + second.stderr
    (folder,) = Path("runs/evaluate").iterdir()
    found = json.loads((folder / "evaluation.json").read_text())
    assert found["confusion"] == evaluate(TEACHER, small_folder, checks=False).confusion


def test_a_sharded_run_exports_and_goes_on_without_sharding(cli, tiny_fit):
    result = command(f"{tiny_fit} -c fsdp --trainer.devices 2 --data.batch_size 8 --trainer.max_epochs 1")
    assert result.returncode == 0, result.stderr
    assert "weights are split across 2 processes" in result.stderr
    assert "Warning" not in result.stderr
    cli(f"export --encoder {RUN} --out encoder")
    assert_identical(load_encoder("encoder").state_dict(), load_encoder(RUN).state_dict())
    alone = "--trainer.strategy auto --trainer.devices 1 --data.batch_size 16"
    cli(f"fit --ckpt_path {RUN} {alone} --trainer.max_epochs 2")
    assert checkpoint(RUN.with_name("version_1"))["global_step"] == 6


def test_srun_shares_embed(small_folder):
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1"}
    first, second = two_slurm_tasks(f"embed --encoder {TEACHER} --data {small_folder} --out f.npz", **step)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), first.stderr + second.stderr
    assert "all 2 processes" in first.stderr
    np.testing.assert_allclose(np.load("f.npz")["features"], embed(TEACHER, small_folder).features, atol=1e-5)


@pytest.mark.parametrize("more", [{}, {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}], ids=["sbatch", "shell"])
def test_a_command_in_a_slurm_script_or_shell_works_alone(monkeypatch, more):
    for name, value in ({"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"} | more).items():
        monkeypatch.setenv(name, value)
    assert _place() == (0, 0, 1)
