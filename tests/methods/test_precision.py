"""Mixed precision, with a real loss scaler. On a CPU, only Lightning's plugin gives float16, and not its flag."""

import pytest
import torch
from pytorch_lightning.plugins import MixedPrecision

from ssl_framework.callbacks import HealthMonitor, KNNMonitor, OnlineProbe
from tests.helpers import VARIANTS, Hook, assert_identical, data, fit, state, tiny

WITH_TARGET = [name for name in VARIANTS if getattr(tiny(name), "target", None)]


def mixed(precision):
    scaler = torch.amp.GradScaler("cpu", init_scale=16) if precision == "16-mixed" else None
    return {"plugins": [MixedPrecision(precision, "cpu", scaler)]}


def loss_recorder(logged):
    return Hook(on_train_batch_end=lambda trainer, *_: logged.append(trainer.callback_metrics["train/loss"].item()))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("precision", "dtype"), [("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)])
def test_the_network_is_narrow_and_everything_else_float32(variant, precision, dtype):
    method, probe, dtypes, losses = tiny(variant, lr=0.01), OnlineProbe(), {}, []

    def record(name, module):
        module.register_forward_hook(lambda _, __, output: dtypes.setdefault(name, set()).add(output.dtype))

    record("network", next(m for m in method.backbone.modules() if isinstance(m, torch.nn.Conv2d)))
    watch = Hook(on_train_start=lambda *_: record("probe", probe.head))
    watch.on_before_backward = lambda _, __, loss: losses.append(loss)
    before, narrow, full = state(method), [], []
    callbacks = probe, watch, loss_recorder(narrow), KNNMonitor(), HealthMonitor()
    fit(method, *callbacks, datamodule=data(16), **mixed(precision))
    assert dtypes == {"network": {dtype}, "probe": {torch.float32}}
    assert {loss.dtype for loss in losses} == {torch.float32}
    assert {value.dtype for value in method.state_dict().values()} <= {torch.float32, torch.int64}
    assert not any(
        torch.equal(p, before[name]) for name, p in method.named_parameters() if p.requires_grad and p.ndim > 1
    )
    fit(tiny(variant, lr=0.01), loss_recorder(full), datamodule=data(16))
    assert len(narrow) == len(full) == 2
    assert sum(narrow) == pytest.approx(sum(full), rel=0.1)
    if (variant, precision) != ("simsiam", "bf16-mixed"):  # its last loss is -0.07, which rounding moves by 0.008
        assert narrow[-1] == pytest.approx(full[-1], rel=0.1)


def overflow_in_step(method, step):
    """Makes the first convolution of the online and the target network overflow."""

    def overflow(_, __, output):
        return output * 1e30 if method.training and method.global_step == step else output

    for network in (method.backbone, getattr(method, "target", None) or torch.nn.Identity()):
        for conv in [m for m in network.modules() if isinstance(m, torch.nn.Conv2d)][:1]:
            conv.register_forward_hook(overflow)
    return method


@pytest.mark.parametrize("variant", WITH_TARGET)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_skipped_step_does_not_move_the_target(variant, accumulate):
    method, targets = overflow_in_step(tiny(variant, ema_decay=0.5), 1), {}

    def record(trainer, _):
        targets[trainer.global_step] = torch.cat([p.flatten() for p in method.target.parameters()])

    watch = Hook(on_train_batch_start=record, on_train_end=record)
    fit(method, watch, datamodule=data(24 * accumulate), accumulate_grad_batches=accumulate, **mixed("16-mixed"))
    assert_identical(targets[2], targets[1])
    assert not torch.equal(targets[1], targets[0])
    assert not torch.equal(targets[3], targets[2])


@pytest.mark.parametrize("variant", VARIANTS)
def test_one_overflow_poisons_no_statistic_queue_or_probe(variant):
    method, probe = overflow_in_step(tiny(variant), 1), OnlineProbe()
    fitted = fit(method, probe, datamodule=data(24), **mixed("16-mixed"))
    assert fitted.precision_plugin.scaler.get_scale() == 8
    assert all(value.isfinite().all() for module in (method, probe.head) for value in module.state_dict().values())
    assert fitted.callback_metrics["val/loss"].isfinite()
