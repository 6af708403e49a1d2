"""A view, described as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import cycle
from typing import Any

from ssl_framework.augment.spatial import FILLS, KERNELS
from ssl_framework.errors import InputError, require_between, require_known, require_positive

GROUPS = ("global", "local")
_PROBABILITIES = ("flip", "rotate", "shift", "jitter", "grayscale", "blur", "solarize", "randaugment", "intensity")

_MILD: dict[str, Any] = {"crop_scale": (0.5, 1.0), "flip": 0.5, "jitter": 0.8, "jitter_strength": (0.2, 0.2, 0.0, 0.0)}
_MILD |= {"grayscale": 0.0, "blur": 0.0, "solarize": 0.0, "randaugment": 0.0}
PRESETS: dict[str, dict[str, Any]] = {
    "photo": _MILD | {"crop_scale": (0.35, 1.0), "jitter_strength": (0.4, 0.4, 0.4, 0.1), "grayscale": 0.2},
    "medical": _MILD | {"flip": 0.0},  # left and right differ in a body
    "industrial": _MILD | {"rotate": 1.0, "rotation_step": 180},
    "overhead": _MILD | {"crop_scale": (0.35, 1.0), "rotate": 1.0},
    "microscope": _MILD | {"crop_ratio": (1.0, 1.0), "rotate": 1.0},
}
"""Settings for kinds of images. Only "photo" changes hues, and none blurs or solarises."""


@dataclass(frozen=True, kw_only=True)
class View:
    """One random view of an image. The steps run in this order, and the defaults are SimCLR's.

    Attributes:
        size: The view's side in pixels. None means the method's `image_size`.
        crop_scale: The range of the crop's share of the image's area. None takes the centre, as evaluation does.
        crop_ratio: The range of the crop's width over its height.
        interpolation: "bicubic" or "bilinear".
        flip: The probability of a horizontal flip.
        shared_flip: Whether an image's views are all flipped or all not.
        rotate: The probability of a rotation by a random angle. The corners are filled by reflection.
        rotation_step: The angle is a multiple of this many degrees, or any if it is 0. Quarter turns lose no pixels.
        shift: The probability of a translation by up to `shift_pixels`.
        shift_fill: What fills the gap: "reflect", or copies of the "edge".
        jitter: The probability of colour jitter.
        jitter_strength: The jitter's brightness, contrast, saturation and hue.
        grayscale: The probability of turning grey.
        blur: The probability of a Gaussian blur with a sigma from `blur_sigma`.
        solarize: The probability of inverting the values of 0.5 and above.
        randaugment: The probability of each of `randaugment_steps` steps of RandAugment.
        randaugment_magnitude: The strength of RandAugment's steps, from 0 to 1.
        intensity: The probability of multiplying by 1 + `intensity_scale` x a normal draw clipped to [-2, 2].
        extra: Operations of `kornia.augmentation` to run last, each as {"name": "RandomErasing", "p": 0.5}.
        group: "global", or "local" for the small views of multi-crop, which come last.
    """

    size: int | None = None
    crop_scale: Sequence[float] | None = (0.08, 1.0)
    crop_ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: str = "bicubic"
    flip: float = 0.5
    shared_flip: bool = False
    rotate: float = 0.0
    rotation_step: float = 0.0
    shift: float = 0.0
    shift_pixels: int = 4
    shift_fill: str = "reflect"
    jitter: float = 0.8
    jitter_strength: Sequence[float] = (0.8, 0.8, 0.8, 0.2)
    grayscale: float = 0.2
    blur: float = 0.5
    blur_sigma: Sequence[float] = (0.1, 2.0)
    solarize: float = 0.0
    randaugment: float = 0.0
    randaugment_steps: int = 2
    randaugment_magnitude: float = 1.0
    intensity: float = 0.0
    intensity_scale: float = 0.1
    extra: Sequence[Mapping[str, Any] | str] = ()
    group: str = "global"

    def __post_init__(self) -> None:
        for name in _PROBABILITIES:
            require_between(0, 1, **{f"The probability {name}": getattr(self, name) or 0})
        require_positive(size=self.size, shift_pixels=self.shift_pixels)
        require_between(0, 1, randaugment_magnitude=self.randaugment_magnitude)
        if not all(isinstance(n, int) for n in (self.size or 0, self.shift_pixels, self.randaugment_steps)):
            raise InputError("A view's size, shift_pixels and randaugment_steps are whole numbers.")
        require_between(0, 0.5, intensity_scale=self.intensity_scale)
        require_between(0, 180, rotation_step=self.rotation_step)
        require_known("group", self.group, GROUPS)
        require_known("interpolation", self.interpolation, KERNELS)
        require_known("shift_fill", self.shift_fill, FILLS)
        if self.crop_scale is not None:
            require_range("crop_scale", self.crop_scale, limit=1)
        require_range("crop_ratio", self.crop_ratio)
        require_range("blur_sigma", self.blur_sigma)
        strength = self.jitter_strength
        if not (_are_numbers(strength, 4) and min(strength) >= 0 and strength[3] <= 0.5):
            raise InputError(
                "jitter_strength is [brightness, contrast, saturation, hue], none negative and hue at most 0.5, "
                f"but is {strength!r}."
            )
        if not isinstance(self.extra, list | tuple):
            raise InputError(f"extra is a list, such as [{{name: RandomErasing, p: 0.5}}], but is {self.extra!r}.")

    @property
    def is_random(self) -> bool:
        return any((self.crop_scale, self.extra, *(getattr(self, name) for name in _PROBABILITIES)))

    def edit(self, changes: Mapping[str, Any]) -> "View":
        if not isinstance(changes, Mapping):
            raise InputError(f"views is a dict such as {{'blur': 0.0}}, or a list of them, but holds {changes!r}.")
        changes = _expanded(changes)
        for name in changes:
            require_known("view setting", name, ["preset", *(field.name for field in fields(self))])
        return replace(self, **changes)


def _expanded(changes: Mapping[str, Any]) -> dict[str, Any]:
    """`changes` with the settings of its "preset", which its other keys override."""
    others = {name: value for name, value in changes.items() if name != "preset"}
    if changes.get("preset") is None:
        return others
    require_known("view preset", changes["preset"], PRESETS)
    return PRESETS[changes["preset"]] | others


def edit_views(
    views: Sequence[View], edits: str | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None
) -> list[View]:
    """A list gives one view for each of its dicts, starting from `views` in turn. One dict edits every view.

    Its `size` and `crop_scale` leave the local views alone. Its keys "global" and "local" edit one group.
    A string is the name of one of the `PRESETS`, as is the key "preset" of a dict.
    """
    edits = {"preset": edits} if isinstance(edits, str) else edits
    if isinstance(edits, list | tuple):
        return [view.edit(changes) for view, changes in zip(cycle(views), edits)]
    if not isinstance(edits, Mapping):
        return [view.edit(edits or {}) for view in views]  # type: ignore[arg-type]
    if "local" in edits and all(view.group != "local" for view in views):
        raise InputError("views has settings for local views, and this method has none. Leave them out.")
    shared = {name: value for name, value in _expanded(edits).items() if name not in GROUPS}
    by_group = {"global": shared, "local": {k: v for k, v in shared.items() if k not in ("size", "crop_scale")}}
    return [view.edit(by_group[view.group]).edit(edits.get(view.group, {})) for view in views]


def multi_crop(large: Sequence[View], count: int, scale: Sequence[float], image_size: int, patch: int) -> list[View]:
    """`large`, and `count` local views like the first. Their side is 3/7 of `image_size` in whole patches."""
    require_between(0, local_crops=count)
    side = patch * max(1, round(max(image_size * 3 / 7, min(8, image_size)) / patch))
    return [*large, *[replace(large[0], size=side, crop_scale=scale, group="local")] * count]


def dino_views(count: int, boundary: float, image_size: int, patch: int) -> list[View]:
    """BYOL's two views with more than `boundary` of the image's area, and `count` local views with less."""
    large = [replace(view, crop_scale=(boundary, 1.0)) for view in BYOL_VIEWS]
    return [*large, *multi_crop([replace(large[0], blur=0.5)], count, (0.05, boundary), image_size, patch)[1:]]


def _are_numbers(values: object, count: int) -> bool:
    return isinstance(values, list | tuple) and len(values) == count and all(isinstance(v, int | float) for v in values)


def require_range(name: str, ends: Sequence[float], limit: float = 1000) -> None:
    if not (_are_numbers(ends, 2) and 0 < ends[0] <= ends[1] <= limit):
        raise InputError(f"{name} is [low, high] with 0 < low <= high <= {limit}, but is {ends!r}.")


CROP_AND_FLIP = View(jitter=0.0, grayscale=0.0, blur=0.0)
UNAUGMENTED = replace(CROP_AND_FLIP, crop_scale=None, flip=0.0)
SHIFT_AND_FLIP = replace(CROP_AND_FLIP, crop_scale=None, shift=1.0)
DRQ_VIEW = replace(UNAUGMENTED, shift=1.0, shift_fill="edge", intensity=1.0)
MOCO_V1_VIEW = View(crop_scale=(0.2, 1.0), interpolation="bilinear", jitter=1.0, jitter_strength=(0.4,) * 4, blur=0.0)
SIMCLR_VIEWS = (View(), View())
BYOL_VIEWS = (
    View(jitter_strength=(0.4, 0.4, 0.2, 0.1), blur=1.0),
    View(jitter_strength=(0.4, 0.4, 0.2, 0.1), blur=0.1, solarize=0.2),
)
