"""Backbones by name: ours, the user's, `timm/NAME` and `torchvision/NAME`, and those behind a wrapper's prefix."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, overload

import torch
from torch import nn

from ssl_framework.backbones.backbone import IMAGENET_MEAN, IMAGENET_STD, Backbone
from ssl_framework.backbones.libraries import is_timm_model, timm_network, torchvision_network, without_download
from ssl_framework.backbones.patch_maps import PatchMaps
from ssl_framework.backbones.readout import Readout
from ssl_framework.backbones.transformers_models import TransformersNetwork
from ssl_framework.backbones.wrappers import PatchGrid, TwoEncoders
from ssl_framework.errors import InputError, Spelling, did_you_mean, first_line, require_known, require_positive
from ssl_framework.types import Size, in_pixels, shape_of

Builder = TypeVar("Builder", bound=Callable[..., nn.Module])


class _Entry(NamedTuple):
    build: Callable[..., nn.Module]
    image_size: int
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD
    built_in: bool = True
    takes_shape: bool = False  # or else its builder gets the shorter side


_REGISTRY: dict[str, _Entry] = {}


@overload
def register_backbone(name: Builder) -> Builder: ...
@overload
def register_backbone(
    name: str | None = None, *, image_size: int = ..., mean: Sequence[float] = ..., std: Sequence[float] = ...
) -> Callable[[Builder], Builder]: ...
def register_backbone(
    name: Any = None, *, image_size: int = 224, mean: Sequence[float] = (0, 0, 0), std: Sequence[float] = (1, 1, 1)
) -> Any:
    """Register a function or class that makes a network: `@register_backbone` or `@register_backbone("name")`.

    The network maps (B, 3, H, W) images to (B, dim) features, or to a (B, C, H, W) map, which is then averaged.
    The builder receives the method's `backbone_args`, and `image_size` and `channels` if it has such arguments.
    If it has no `channels` argument, the network's first convolution is widened or narrowed as needed.
    Registering a name again replaces it, so a notebook cell can be run twice.

    Args:
        name: Defaults to the builder's name.
        image_size: The side of the images when a method doesn't set one.
        mean: Subtracted from the [0, 1] images before the network sees them.
        std: Divides the images after `mean` is subtracted.
    """

    def register(build: Builder) -> Builder:
        key = name if isinstance(name, str) else build.__name__
        if "/" in key or (key in _REGISTRY and _REGISTRY[key].built_in):
            raise InputError(f"The backbone name {key!r} is reserved. Choose another, without a slash.")
        _REGISTRY[key] = _Entry(build, image_size, mean, std, built_in=False)
        return build

    return register(name) if callable(name) else register


def register_built_in(name: str, build: Callable[..., nn.Module], image_size: int) -> None:
    _REGISTRY[name] = _Entry(build, image_size)


def backbone_names() -> list[str]:
    """Every registered name. timm's and torchvision's aren't listed."""
    return sorted(_REGISTRY)


def build_backbone(
    name: str,
    image_size: Size | None = None,
    *,
    channels: int = 3,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    **args: Any,
) -> Backbone:
    """Build the backbone `name`. An argument left as None takes the backbone's default, and `args` go to its builder.

    If `channels` isn't 3, images are not normalised unless `mean` and `std` are given.
    """
    require_positive(channels=channels)
    given = {key: list(values) for key, values in (("mean", mean), ("std", std)) if isinstance(values, list | tuple)}
    for key, values in (("mean", mean), ("std", std)):
        if values is not None and len(given.get(key, ())) not in (1, channels):
            raise InputError(
                f"A backbone's {key} is a list with a number for each of {channels} channels, but is {values!r}."
            )
    for value in std or ():
        require_positive(std=value)
    entry = _find(name)
    height, width = shape_of(entry.image_size if image_size is None else image_size)
    image_size = height if height == width else [height, width]
    built_for = image_size if entry.takes_shape else min(height, width)
    spec_args = args | given | ({} if channels == 3 else {"channels": channels})
    if channels != 3:
        entry = entry._replace(mean=[0.0], std=[1.0])
    parameters = inspect.signature(entry.build).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in args:
            require_known(f"argument of {name}", key, [*parameters, "mean", "std"])
    args |= {key: value for key, value in (("image_size", built_for), ("channels", channels)) if key in parameters}
    try:
        net = entry.build(**args)
        if channels != 3 and "channels" not in parameters:
            _refit_first_convolution(net, channels)
        if entry.built_in:  # a user's network may call `view`, which needs the default memory layout
            _prefer_channels_last(net)
        backbone = Backbone(net, image_size, mean or entry.mean, std or entry.std, channels)
    except InputError:
        raise
    except TypeError as error:
        raise InputError(f"Can't build {name!r} with {args}: {first_line(error)}. Check backbone_args.") from error
    except (AssertionError, RuntimeError, ValueError) as error:
        raise InputError(
            f"The backbone {name!r} doesn't work on {in_pixels(image_size)} images: {first_line(error)}. "
            "Check image_size and backbone_args."
        ) from error
    backbone.spec = {"name": name, "image_size": image_size, "args": spec_args}
    return backbone


def wrapped(wrapper: str, name: str) -> str:
    """A backbone's name with the prefix `cmc/` or `cpc/`, if it doesn't have it yet."""
    return f"{wrapper}/{name.removeprefix(wrapper + '/')}" if isinstance(name, str) else name


def _prefer_channels_last(net: nn.Module) -> None:
    """Use channels-last, unless a strided 1x1 convolution has few inputs (as in RepVGG): that corrupts a CPU's heap."""
    convolutions = (layer for layer in net.modules() if isinstance(layer, nn.Conv2d))
    if not any(c.kernel_size == (1, 1) and c.stride != (1, 1) and c.in_channels < 8 for c in convolutions):
        nn.utils.convert_conv2d_weight_memory_format(net, torch.channels_last)


def _refit_first_convolution(net: nn.Module, channels: int) -> None:
    """Change the input channels but keep the output's variance. timm's `adapt_input_conv` keeps 1/4 at 12 channels."""
    first = next((layer for layer in net.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels == 3), None)
    if first is None:
        raise InputError(f"The backbone has no convolution to give {channels} channels. Give its builder `channels`.")
    filters = first.weight.detach()[:, torch.arange(channels) % 3]  # repeating the RGB filters suits pretrained weights
    if channels > 3:
        filters = filters + 0.1 * filters.std() * torch.randn_like(filters)
    first.in_channels, first.weight = channels, nn.Parameter(filters * (3 / channels) ** 0.5)


def change_channels(backbone: Backbone, channels: int) -> Backbone:
    """A trained backbone for other channels. Where all channels are equal, its first layer responds as it did.

    The new channels take the old filters in turn and share them out. They are normalised by the mean of the old means.
    """
    spec, weights = backbone.spec, backbone.net.state_dict()
    args: dict[str, Any] = without_download(spec["name"], spec["args"]) | {"channels": channels}
    args |= {"mean": [backbone.mean.mean().item()], "std": [backbone.std.mean().item()]}
    changed = build_backbone(spec["name"], backbone.size, **args)
    resized = [key for key, value in changed.net.state_dict().items() if value.shape != weights[key].shape]
    if len(resized) != 1 or weights[resized[0]].shape[1:2] != (backbone.channels,):
        raise InputError(f"{spec['name']} has no single first layer to give {channels} channels. Leave out channels.")
    old, new = torch.arange(backbone.channels)[:, None], torch.arange(channels)
    inherits = ((old % channels == new) | (new % backbone.channels == old)).float()
    weights[resized[0]] = torch.einsum("oi...,ij->oj...", weights[resized[0]], inherits / inherits.sum(1, keepdim=True))
    changed.net.load_state_dict(weights)
    changed.value_range, changed.framing = backbone.value_range, backbone.framing
    changed.chosen_range = backbone.chosen_range
    return changed


def _bare(name: str, image_size: Size, **args: Any) -> nn.Module:
    return build_backbone(name, image_size, **args).net


def _find(name: str) -> _Entry:
    if not isinstance(name, str):
        raise InputError(f"backbone is a name, not a {type(name).__name__}. Give yours one with @register_backbone.")
    library, _, model = name.partition("/")
    if library == "cmc":  # the colour conversion needs unnormalised images
        return _find(model)._replace(build=partial(TwoEncoders, partial(_bare, model)), mean=[0.0], std=[1.0])
    if library == "cpc":
        return _find(model)._replace(build=partial(PatchGrid, partial(_bare, model)), takes_shape=False)
    if library == "readout":
        return _find(model)._replace(build=partial(Readout.built, partial(_bare, model)), takes_shape=True)
    if library == "patches":
        return _find(model)._replace(build=partial(PatchMaps.built, partial(_bare, model)), takes_shape=True)
    if library == "timm":
        return _Entry(*timm_network(model), takes_shape=True)
    if library == "torchvision":
        return _Entry(partial(torchvision_network, model), image_size=299 if model == "inception_v3" else 224)
    if library == "transformers":
        return _Entry(partial(TransformersNetwork, model), image_size=224, built_in=False)
    if library == "hf":
        raise InputError(f"{name} is a trained encoder, which build_backbone can't build. Use load_encoder.")
    if name not in _REGISTRY:
        near = did_you_mean(name, _REGISTRY)
        if is_timm_model(name):
            near = f" Did you mean 'timm/{name}'?"
        elif name.count("/") == 1:
            near += f" A Hugging Face model is spelt 'hf/{name}'."
        raise InputError(
            f"Unknown backbone {name!r}.{near} timm/NAME and torchvision/NAME reach those libraries; "
            f"for one of your own, {Spelling.current.importing}."
        )
    return _REGISTRY[name]
