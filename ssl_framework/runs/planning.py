"""The sizes, the batch and the rates that a recipe with `plan: true` leaves to the device and the data.

The plan goes by counts of operations and not by a clock, so that all ranks of a run make the same one.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from ssl_framework.backbones import Backbone
from ssl_framework.backbones.libraries import antialiased
from ssl_framework.data import ImageDataModule
from ssl_framework.encoders import load_encoder
from ssl_framework.encoders.hub import is_pretrained_backbone
from ssl_framework.evaluation.rivals import scaled
from ssl_framework.runs.hardware import is_alone, is_on_cuda, uses_cpu_bfloat16

_TEACHER_SHARE, _USUAL_MINUTES, _MANY_IMAGES = 0.2, 20, 2000
_TEACHER_SIDES = (224, 196, 168)  # a smaller teacher has too little to teach, however many images it sees
_FLOAT32_CORE, _BFLOAT16_CORE = 6e10, 1.5e11  # operations a second


class Machine(NamedTuple):
    """What suits a kind of device.

    Attributes:
        side: Of the images that an encoder is trained on.
        shrunk_side: The same for a pretrained transformer that is a student. It is then about as fast as a ResNet-18.
    """

    operations_per_second: float
    side: int
    shrunk_side: int
    batch_size: int

    @classmethod
    def of(cls, trainer: Any, cpu_bfloat16: bool) -> "Machine":
        """The one that the `trainer` section of a config asks for."""
        if is_on_cuda(trainer):
            return cls(2e13, 224, 112, 256)
        if not is_alone(trainer):  # its nodes may differ
            return cls(2 * _FLOAT32_CORE, 112, 70, 32)
        core = _BFLOAT16_CORE if uses_cpu_bfloat16(trainer, cpu_bfloat16) else _FLOAT32_CORE
        return cls(core * min(16, torch.get_num_threads()), 112, 70, 32)


def plan(model: Mapping[str, Any], data: ImageDataModule, machine: Machine, minutes: float | None) -> dict[str, Any]:
    """Values for the settings that it chooses, by their dotted names. `model` has the method's arguments."""
    start, is_student = _pretrained_start(model), "teacher" in model
    channels = model["channels"] or (model["backbone_args"] or {}).get("channels") or (start.channels if start else 3)
    data.decoding = replace(data.decoding, channels=channels)
    images = min(len(data.splits.train), data.max_images or len(data.splits.train))
    is_shrunk = is_student and start is not None and start.patch_size > 1
    side = machine.shrunk_side if is_shrunk else machine.side
    # An epoch needs several steps, and a small set learns more from small batches.
    batch = min(
        machine.batch_size // (1 + is_shrunk), max(16, 2 ** (images // 16).bit_length() // 2), max(2, images // 2)
    )
    chosen: dict[str, Any] = {"model.image_size": _side_near(start, side) if start else side, "data.batch_size": batch}
    if start and model["init_from"] is None and antialiased(start):
        chosen["model.backbone_args"] = antialiased(start)
    if is_student and model["optimizer"] is None and model["lr"] is None:
        chosen |= _teaching(start, batch, images, model["layer_decay"]) if start and is_shrunk else {"model.lr": 3e-3}
    if is_student and model["teacher_size"] is None and "image_size" not in (model["teacher_args"] or {}):
        teacher = load_encoder(model["teacher"], **model["teacher_args"] or {})
        seconds = _TEACHER_SHARE * 60 * (minutes or _USUAL_MINUTES)
        chosen["model.teacher_size"] = _teacher_side(teacher, seconds * machine.operations_per_second / images)
        chosen |= {"model.teacher_args": antialiased(teacher)} if antialiased(teacher) else {}
    return chosen


def _teaching(transformer: Backbone, batch: int, images: int, layer_decay: float | None) -> dict[str, float]:
    """At a higher rate, a pretrained transformer forgets what it knew. Only many images make up for that."""
    rate, blocks = 3e-5 * math.sqrt(max(1, batch / 16)), len(transformer.blocks())
    if images < _MANY_IMAGES or layer_decay is not None:
        return {"model.lr": float(f"{rate:.1g}")}
    decay = round(0.7 ** (12 / max(12, blocks)), 2)
    rate /= decay ** ((blocks + 1) / 2)  # the middle block keeps the low rate
    return {"model.lr": float(f"{rate:.1g}"), "model.layer_decay": decay, "model.mix_share": 0.5}


def _pretrained_start(model: Mapping[str, Any]) -> Backbone | None:
    if model["init_from"] is not None:
        return load_encoder(model["init_from"], **model["init_from_args"] or {})
    return (
        load_encoder(model["backbone"], **model["backbone_args"] or {})
        if is_pretrained_backbone(model["backbone"])
        else None
    )


def _side_near(encoder: Backbone, side: int) -> int:
    """In whole patches, and no larger than the encoder's own."""
    return min(encoder.image_size, *scaled(encoder, side / encoder.image_size))


def _teacher_side(teacher: Backbone, operations: float) -> int:
    """The largest side at which it takes no more than so many operations for an image."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        teacher(teacher.mean.new_zeros(1, teacher.channels, *teacher.shape))
    per_pixel = counter.get_total_flops() / math.prod(teacher.shape)
    side = next((side for side in _TEACHER_SIDES if per_pixel * side**2 <= operations), _TEACHER_SIDES[-1])
    return _side_near(teacher, side)
