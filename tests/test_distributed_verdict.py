"""The verdict on masks, anomalies and amounts, in one process and in two, for which torchrun starts this file."""

from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from ssl_framework import ImageDataModule
from ssl_framework.callbacks import VerdictCheck
from tests.commands import free_port, python
from tests.helpers import fashion, fit, tiny
from tests.scenes import write_parts, write_prices, write_scenes

SOURCES = {"segment": "scenes/scenes.csv", "anomaly": "parts", "regress": "prices/prices.csv"}


@patch("ssl_framework.evaluation.heads.segmenter.steps_for", lambda images: 20)
@patch("ssl_framework.evaluation.patches.KEPT_BYTES", 1)  # so that the ranks encode together while the heads are fitted
def verdicts(devices=1, **options):
    found = {}
    for task, source in SOURCES.items():
        data = ImageDataModule(fashion().train.images[200:216], 8 // devices, labelled=source, num_workers=0)
        fit(tiny("simclr"), check := VerdictCheck(), datamodule=data, limit_val_batches=0, devices=devices, **options)
        found[task] = asdict(check.verdict)
    return found


@pytest.mark.slow
def test_two_ranks_give_one_verdict_and_score_the_start_as_one_would():
    # Odd numbers of images make the ranks pad their batches.
    write_scenes("scenes", 7, 7)
    write_parts("parts", 9, 5, 5)
    write_prices("prices", 41, 17)
    Path("scenes/images/3.png").write_bytes(b"broken")
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--start-method=fork"]
    result = python(
        "-m", "torch.distributed.run", *launch, "--run-path", __file__, PYTHONPATH=str(Path(__file__).parents[1])
    )
    assert result.returncode == 0, result.stderr
    first, second = (torch.load(f"{rank}.pt", weights_only=True) for rank in (0, 1))
    assert first == second
    for task, alone in verdicts().items():
        assert (first[task]["task"], first[task]["scored"]) == (task, alone["scored"])
        assert first[task]["start"] == pytest.approx(alone["start"], abs=2e-3)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.save(verdicts(devices=2, strategy="ddp"), f"{dist.get_rank()}.pt")
