"""--name, --ckpt_path last, and runs that are stopped or killed."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Callback

from tests.commands import RUN, checkpoint, command, history, signalled, trained_state
from tests.helpers import TINY, assert_identical

pytestmark = pytest.mark.slow

JOB = Path("runs/job/version_0")
LAST = "--name job --ckpt_path last"


class Impatient(Callback):
    """Stops a run as `max_time` does, in its first batch."""

    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop |= not vars(self).get("has_asked")
        self.has_asked = True


@pytest.fixture
def stopped(cli, capsys, monkeypatch):
    """Runs a command until SIGTERM comes after a step, and returns what it printed."""

    def run(line, step):
        with monkeypatch.context() as patch:
            patch.setenv("SIGNAL_AT", f"SIGTERM {step} 0 self")
            with pytest.raises(SystemExit, match="143"):
                cli(signalled(line))
        return capsys.readouterr().err

    return run


def test_one_command_line_serves_a_job_that_is_stopped_again_and_again(cli, tiny_fit, stopped):
    line = f"{tiny_fit} --model.target_network true --trainer.max_epochs 3 --trainer.log_every_n_steps 1"
    cli(line)
    assert "starts afresh" in stopped(f"{line} {LAST}", 1)
    for step in (2, 3, 7):
        assert f"after step {step}, which is saved" in stopped(f"{line} {LAST}", step)
    cli(f"{line} {LAST}")
    assert list(JOB.parent.iterdir()) == [JOB]
    assert_identical(trained_state(JOB), trained_state(RUN))
    assert history(JOB) == history(RUN)


def test_max_time_is_for_each_job_and_waits_for_the_optimiser_step(cli, tiny_fit):
    line = f"{tiny_fit} --data.batch_size 12 --trainer.accumulate_grad_batches 2 --trainer.log_every_n_steps 1"
    cli(line)
    for step in (1, 2, 3):
        cli(f"{line} {LAST} --trainer.callbacks+ Impatient")
        assert checkpoint(JOB)["global_step"] == step
    cli(f"{line} {LAST} --trainer.max_time 00:01:00:00")
    assert "Timer" not in checkpoint(JOB)["callbacks"]
    assert_identical(trained_state(JOB), trained_state(RUN))
    losses = ([(row["step"], row["train/loss"]) for row in history(run) if "train/loss" in row] for run in (JOB, RUN))
    assert next(losses) == next(losses)


def test_jobs_that_started_together_each_find_their_own_version(cli, tiny_fit, stopped):
    for alpha in (1, 2):
        stopped(f"{tiny_fit} --name job --model.alpha {alpha}", 1)
    cli(f"{tiny_fit} {LAST} --model.alpha 1")
    assert [checkpoint(JOB.with_name(f"version_{n}"))["global_step"] for n in (0, 1)] == [6, 1]


def test_the_printed_command_resumes(cli, tiny_fit, stopped):
    line = f"{tiny_fit} --trainer.default_root_dir 'my runs; $HOME'"
    for step in (2, 4):
        line = re.search(r"To resume:\n  ssl-framework (.*)", stopped(line, step))[1]
        assert line.count("--ckpt_path") == 1
    cli(line)
    assert checkpoint(Path("my runs; $HOME/relic/version_0"))["global_step"] == 6


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        ("", "--model.lr 0.5", "model.lr is 0.5, where the checkpoint had 0.006"),
        ("--model.alpha 1", "", "model.alpha is 0.5, where the checkpoint had 1.0"),
        ("", "--model.views.blur 0.5", "model.views.blur is 0.5, where the checkpoint had 0.0"),
        ("--seed_everything 3", "", "seed_everything is 0"),
        ("", "--trainer.max_epochs 5", "trainer.max_epochs is 5"),
        ("", "--data.batch_size 15", "data.batch_size x devices is 15"),
        ("", "--data.source fashion-mnist-sample", "data.source is"),
        ("", "-c ema --trainer.callbacks.decay 0.5", "EMAUpdate.decay is 0.5"),
    ],
)
def test_jobs_of_a_sweep_cannot_resume_each_other(tiny_fit, stopped, refusal, first, second, difference):
    stopped(f"{tiny_fit} {LAST} {first}", 1)
    before = {path: path.read_bytes() for path in JOB.iterdir()}
    message = refusal(f"{tiny_fit} {LAST} {second}", notes=1)
    assert difference in message
    assert "Choose another --name" in message
    assert {path: path.read_bytes() for path in JOB.parent.glob("*/*")} == before


def test_incidental_settings_may_change_and_the_recipe_may_be_left_out(cli, tiny_fit, stopped):
    stopped(f"{tiny_fit} {LAST}", 1)
    stopped(f"{tiny_fit} {LAST} -c checkpoint -c rrm --data.num_workers 0 --trainer.check_val_every_n_epoch 2", 2)
    cli(f"fit {LAST}")
    assert (list(JOB.parent.iterdir()), checkpoint(JOB)["global_step"]) == ([JOB], 6)
    assert "kNN" in cli(f"validate {LAST}")


def test_the_name_and_the_root_may_come_from_a_config(cli, tiny_fit, stopped):
    Path("job.yaml").write_text("name: sweep/1e-3\ntrainer: {default_root_dir: elsewhere}")
    stopped(f"{tiny_fit} -c job.yaml --ckpt_path last", 4)
    assert "Epoch 1/2" not in cli(f"{tiny_fit} -c job.yaml --ckpt_path last")
    assert checkpoint(Path("elsewhere/sweep/1e-3/version_0"))["global_step"] == 6


def test_a_second_run_of_a_name_gets_its_own_folder_and_becomes_the_last(cli, tiny_fit, stopped):
    cli(f"{tiny_fit} --name job")
    first = (JOB / "last.ckpt").read_bytes()
    JOB.with_name("version_9").mkdir()  # killed before its first checkpoint
    stopped(f"{tiny_fit} --name job", 1)
    cli(f"{tiny_fit} {LAST}")
    assert ((JOB / "last.ckpt").read_bytes(), checkpoint(JOB.with_name("version_10"))["global_step"]) == (first, 6)


def test_going_on_with_other_settings_branches_off_with_the_curves_so_far(cli, tiny_fit):
    cli(tiny_fit)
    first = (RUN / "last.ckpt").read_bytes()
    cli(f"fit --ckpt_path {RUN} --trainer.max_epochs 3")
    assert (RUN / "last.ckpt").read_bytes() == first
    *curves, verdict = history(RUN)
    assert ("verdict/gain" in verdict, history(RUN.with_name("version_1"))[:-3]) == (True, curves)


def test_a_run_that_is_still_training_is_not_resumed(tiny_fit, stopped, refusal):
    stopped(f"{tiny_fit} {LAST}", 1)
    hold = f"import os; os.lockf(os.open('{JOB}/.lock', os.O_RDWR), os.F_LOCK, 0); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "Another job is training" in refusal(f"{tiny_fit} {LAST}", notes=1)
        other.kill()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: torch.save({"state_dict": {}}, path), "wasn't written by ssl-framework"),
        (lambda path: torch.save({"ssl_framework": {"format": 99}}, path), "format 99"),
    ],
)
def test_a_bad_last_checkpoint_is_no_reason_to_start_afresh(tiny_fit, stopped, refusal, damage, message):
    stopped(f"{tiny_fit} {LAST}", 1)
    damage(JOB / "last.ckpt")
    assert message in refusal(f"{tiny_fit} {LAST}", notes=1)


def test_real_kills_of_a_job_with_workers(cli, photo_folder):
    sizes = f"--model.backbone_args '{TINY['backbone_args']}' --model.image_size 16 --model.queue_size 20"
    data = f"--data.source {photo_folder} --data.batch_size 8 --trainer.log_every_n_steps 1"
    line = signalled(f"fit -c moco/cifar10-cpu {sizes} {data} --trainer.max_epochs 3")
    cli(f"{line} --data.num_workers 0")
    job = f"{line} --data.num_workers 1 {LAST}"
    for name, step, saved in (("SIGKILL", 8, 6), ("SIGTERM", 7, 7), ("SIGINT", 13, 13)):
        result = command(job, SIGNAL_AT=f"{name} {step} 0 group")
        assert result.returncode == (-9 if name == "SIGKILL" else 128 + signal.Signals[name]), result.stderr
        assert ("To resume" in result.stderr, "Traceback" in result.stderr) == (name != "SIGKILL", False)
        assert checkpoint(JOB)["global_step"] == saved
    cli(job)
    whole = Path("runs/moco/version_0")
    assert_identical(trained_state(JOB), trained_state(whole))
    assert history(JOB) == history(whole)


@pytest.mark.parametrize(("flags", "call"), [(LAST, "requeue 70_3\n"), ("--name job", "")])
def test_slurms_warning_saves_and_requeues_a_job_that_would_resume(cli, tiny_fit, monkeypatch, flags, call):
    Path("called").touch()
    Path("scontrol").write_text(f'#!/bin/sh\ntest -f {JOB}/last.ckpt && echo "$@" > called\n')
    Path("scontrol").chmod(0o755)
    slurm = {"NTASKS": 1, "JOB_ID": 77, "ARRAY_JOB_ID": 70, "ARRAY_TASK_ID": 3, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("SIGNAL_AT", "SIGUSR1 2 0 self")
    with pytest.raises(SystemExit):
        cli(signalled(f"{tiny_fit} {flags}"))
    assert (Path("called").read_text(), checkpoint(JOB)["global_step"]) == (call, 2)
    assert not list(Path().rglob("hpc_ckpt*"))  # which Lightning would load into every other job
