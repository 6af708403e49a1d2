"""`CudaGraphs` gives the plain run. On a CPU, a tape of operations stands in for a graph, and all else is real."""

import random
import weakref
from itertools import count

import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision

from ssl_framework import Output, SimCLR
from ssl_framework.callbacks import CudaGraphs, LastCheckpoint, OnlineProbe
from ssl_framework.nn.graphs import Graphed
from ssl_framework.nn.state import State
from ssl_framework.optim.optimization import OPTIMIZERS
from tests.helpers import TINY, VARIANTS, Hook, assert_identical, data, fit, stop_at, tiny
from tests.training.tape import TapeRecorder, Tapes, as_on_a_gpu

STEPS = 9
LATE = {"swav": {"queue_start": 0.85}, "dino": {"teacher_temperature": [0.02, 0.07]}}  # after the graph is recorded
PARTS = {"The step", "The optimiser", "The online probe"}
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def run(method, *callbacks, steps=STEPS, device="cpu", **options):
    """The weights, and the probe's, with the last metrics."""
    options |= {"limit_train_batches": steps, "limit_val_batches": 0, "accelerator": device, "devices": 1}
    with as_on_a_gpu(), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        trainer = fit(method, probe := OnlineProbe(), *callbacks, datamodule=data(4 * steps, batch_size=4), **options)
    return (
        method.state_dict()
        | probe.head.state_dict(prefix="probe/")
        | {name: value for name, value in trainer.callback_metrics.items() if name.startswith("train/")}
    )


def same_run(build, *callbacks, device="cpu", own=dict, **options):
    """The parts of a run with graphs, which has ended as the plain one did."""
    graphs = Tapes() if device == "cpu" else CudaGraphs()
    plain, graphed = (run(build(), *callbacks, *more, device=device, **options, **own()) for more in ([], [graphs]))
    torch.testing.assert_close(
        graphed, plain, **{"cpu": {"rtol": 0, "atol": 0}}.get(device, {"rtol": 0.05, "atol": 0.02})
    )
    return graphs.parts


def assert_replayed(parts):
    assert parts.keys() >= PARTS
    assert {name: part.refusal for name, part in parts.items()} == dict.fromkeys(parts)
    assert all(part.replays for part in parts.values())


@on_both
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_method_is_replayed(variant, device):
    steps = {"dinov2": 14, "ijepa": 14}.get(variant, STEPS)  # they have more phases
    parts = same_run(lambda: tiny(variant, lr=0.01, **LATE.get(variant, {})), device=device, steps=steps)
    assert_replayed(parts)


@on_both
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_so_is_each_optimiser_while_its_rate_and_decay_move(optimizer, device):
    decaying = {"weight_decay": 0.1, "final_weight_decay": 0.5}
    assert_replayed(parts := same_run(lambda: tiny("byol", optimizer=optimizer, lr=0.02, **decaying), device=device))
    assert "The EMA update" in parts


def test_so_is_an_adaptation_after_its_heads_have_learnt_alone():
    adaptation = {"train_blocks": 1, "adapter_rank": 2, "heads_first": 0.2, "anchor_weight": 1.0, "checks": 0}
    assert_replayed(same_run(lambda: tiny("simclr", adaptation=adaptation), steps=10))


@on_both
def test_so_is_a_run_that_recomputes_its_activations(device):
    assert_replayed(same_run(lambda: tiny("moco-v3-vit", checkpoint_activations=True), device=device))


def test_so_is_a_run_with_shortcuts():
    assert_replayed(same_run(lambda: tiny("moco-v3-vit", start_scale=0.5, drop_patches=0.5), steps=16))


@on_both
def test_accumulation_and_clipping_keep_working(device):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "steps": 16}
    assert_replayed(same_run(lambda: tiny("byol", lr=0.01), device=device, **options))


@on_both
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_keeps_working_while_the_scale_moves(precision, device):
    def plugin():
        scaler = torch.amp.GradScaler(device, 4.0, growth_interval=2) if precision == "16-mixed" else None
        return {"plugins": [MixedPrecision(precision, device, scaler)]}

    assert_replayed(same_run(lambda: tiny("moco-v2", lr=0.01), device=device, own=plugin, steps=12))


def test_a_run_that_stops_among_its_replays_resumes_exactly():
    whole = run(tiny("moco-v2"), LastCheckpoint(), steps=14)
    run(tiny("moco-v2"), Tapes(), LastCheckpoint(), stop_at(7), steps=14)
    resumed = run(tiny("moco-v2"), graphs := Tapes(), LastCheckpoint(), steps=14, ckpt_path="last.ckpt")
    assert_replayed(graphs.parts)
    assert_identical(resumed, whole)


class Own(SimCLR):
    outside = 1.0

    def __init__(self, fault):
        torch.manual_seed(0)
        random.seed(0)
        super().__init__(**TINY)
        self.fault, self.calls, self.mean, self.kept = fault, 0, torch.zeros(()), []
        self.register_buffer("total", torch.zeros(()))

    def objective(self, batch):
        output = super().objective(batch)
        loss = output.loss
        match self.fault:
            case "rebinds":
                self.total = self.total + loss.detach()
            case "reads":
                loss = loss / loss.item()
            case "branches late" if self.progress.share > 0.8:
                loss = loss.square()
            case "counts":
                self.calls += 1
                loss = loss * (1 + (self.calls > 7))
            case "appends":
                self.kept.append(loss.detach())
            case "logs":
                self.log("own", loss)
            case "draws":
                loss = loss * (1 + (random.random() > 0.9))
            case "hides its state":
                Own.outside += 0.5
                loss = loss * Own.outside
            case "averages in place":
                loss = loss * self.mean.lerp_(loss.detach(), 0.5).clone()
        return Output(loss, output.features)

    def on_fit_start(self):
        Own.outside = 1.0


@on_both
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("rebinds", "total keeps being replaced"),
        ("reads", "it waits for the device"),
        ("branches late", "it uses the trainer's"),
        ("counts", "calls keeps being replaced"),
        ("appends", "kept keeps being replaced"),
        ("logs", "it uses the trainer's"),
        ("draws", "it draws random numbers on the host"),
    ],
)
def test_a_method_that_a_graph_would_change_goes_on_without_and_is_told_why(fault, reason, device, capsys):
    parts = same_run(lambda: Own(fault), device=device)
    assert (parts["The step"].replays, parts["The optimiser"].refusal) == (0, None)
    assert f"The step goes on without a CUDA graph, because {reason}" in capsys.readouterr().err


def test_the_first_replay_finds_what_no_watch_can():
    run(Own("hides its state"), graphs := Tapes())
    assert (graphs.parts["The step"].replays, graphs.parts["The step"].refusal[:27]) == (
        0,
        "a replay gave another train",
    )


def test_trials_leave_no_trace_in_a_tensor_that_is_no_buffer():
    assert same_run(lambda: Own("averages in place"))["The step"].replays == 3


@on_both
def test_a_value_that_a_callback_changes_gets_a_new_graph(device):
    warmer = Hook(
        on_train_batch_end=lambda trainer, method: setattr(method, "temperature", 1 + trainer.global_step // 7)
    )
    assert same_run(lambda: tiny("simclr"), warmer, steps=13, device=device)["The step"].replays == 2


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
def test_a_recording_that_fails_half_way_loses_nothing(error, monkeypatch):
    def record(self, work):
        work()
        raise error("no")

    monkeypatch.setattr(TapeRecorder, "record", record)
    assert not any(part.is_on or part.replays for part in same_run(lambda: tiny("moco-v2")).values())


def test_a_plain_step_that_finds_no_memory_is_retried_without_what_the_graph_held():
    held, graphs, calls = [], Graphed("It", TapeRecorder(), State(list)), count(1)

    def double(x):
        if (call := next(calls)) == 3:  # the recording
            held.append(weakref.ref(x))
        elif call == 4:
            raise torch.OutOfMemoryError
        return {"y": 2 * x, "is held": torch.tensor(any(each() is not None for each in held))}

    *_, last = (graphs(double, (torch.ones(2),)) for _ in range(3))
    assert (last["y"].tolist(), bool(last["is held"]), graphs.is_on) == ([2, 2], False, False)


def test_without_a_gpu_a_note_says_so(capsys):
    fit(tiny("simclr"), graphs := CudaGraphs())
    assert (graphs.parts, "Going on without CUDA graphs" in capsys.readouterr().err) == ({}, True)
