"""The wrapper that gives every network the same interface."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.backbones import vit
from ssl_framework.errors import InputError, first_line, require_between
from ssl_framework.nn.blocks import blocks_of
from ssl_framework.nn.compiling import compilable
from ssl_framework.nn.modes import evaluating
from ssl_framework.nn.shortcuts import Shortcuts, shortcuts_taken
from ssl_framework.types import USUAL_FRAMING, ChosenRange, Framing, Size, Tokens, shape_of

T = TypeVar("T")

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Backbone(nn.Module):
    """Maps float images in [0, 1], (B, channels, H, W), to (B, dim) features. It normalises them itself.

    Attributes:
        net: The bare network, with the keys that its own library gives it.
        dim: The width of the features, measured on a real forward pass.
        shape: The height and width of the images that it was built for.
        image_size: The shorter of those sides.
        spec: The `name`, `image_size` and `args` that `build_backbone` was given.
        value_range: The pixel values read as black and white in training images of more than 8 bits, if set.
        chosen_range: The range that was chosen from those images instead.
        trained_on: A digest of each image that our runs have trained it on.
        frozen_names: The parameters that an `Adaptation` has frozen.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, net: nn.Module, image_size: Size, mean: Sequence[float], std: Sequence[float], channels: int = 3
    ) -> None:
        super().__init__()
        self.net = net
        self.shape, self.channels = shape_of(image_size), channels
        self.image_size = min(self.shape)
        self.spec: dict[str, Any] = {}
        self.value_range: list[float] | None = None
        self.chosen_range: ChosenRange = None
        self.trained_on = torch.empty(0, dtype=torch.long, device="cpu")
        self.frozen_names: list[str] = []
        self.framing = getattr(net, "framing", USUAL_FRAMING)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).expand(channels).reshape(-1, 1, 1).clone())
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).expand(channels).reshape(-1, 1, 1).clone())
        self.dim: int = self._dry_run(self.forward).shape[1]

    @property
    def size(self) -> int | list[int]:
        """The `image_size` argument that builds it: one side, or its height and width."""
        return self.image_size if self.shape[0] == self.shape[1] else list(self.shape)

    @property
    def framing(self) -> Framing:
        """How its images are cut and resized. Pretrained weights bring their own."""
        return self._framing._replace(oblong=None if self.shape[0] == self.shape[1] else self.shape)

    @framing.setter
    def framing(self, framing: Framing) -> None:
        self._framing = framing

    def forward(self, images: Tensor) -> Tensor:
        return self._training_features(images) if self.training else _features(self.net, self.normalize(images))

    def _training_features(self, images: Tensor) -> Tensor:
        shortcuts, keep = shortcuts_taken(), None
        if (shape := tuple(shortcuts.shrunk(side, self.patch_size) for side in images.shape[2:])) != images.shape[2:]:
            images = F.interpolate(images.float(), shape, mode="bilinear", antialias=True).to(images.dtype)
        if shortcuts.dropped and torch.is_grad_enabled():  # a momentum teacher sees all patches
            count = math.prod(shape) // self.patch_size**2
            order = torch.rand(len(images), count, device=images.device).argsort(1)
            keep = order[:, : math.ceil(count * (1 - shortcuts.dropped))]
        if keep is not None or vit.needs_only_its_class_token(self.net):
            return vit.features(self.net, self.normalize(images), keep)
        return _features(self.net, self.normalize(images))

    def forward_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The features and, from the same pass, the (B, C, H, W) feature maps, shallow to deep.

        A network may define `forward_maps` itself. Otherwise these are timm's intermediates, or else the last
        output at each resolution among the network's stages.
        """
        return maps_of(self.net, self.normalize(images))

    def forward_views(self, views: Sequence[Tensor]) -> list[Tensor]:
        """The features of each view. Neighbouring views of one size share a pass, and so their batch statistics."""
        groups = (list(group) for _, group in groupby(views, lambda view: view.shape))
        return [features for group in groups for features in self(torch.cat(group)).chunk(len(group))]

    def forward_tokens(
        self,
        images: Tensor,
        *,
        keep: Tensor | None = None,
        mask: Tensor | None = None,
        mask_token: Tensor | None = None,
    ) -> Tokens:
        """The features and, from the same pass, a ViT's final patch tokens or the cells of the last feature map.

        Args:
            keep: For a timm ViT: (B, n) indices of the only patches that it sees and returns.
            mask: For a timm ViT: (B, patches) booleans for the patches whose embedding is replaced.
            mask_token: The (width,) replacement. By default zeros.
        """
        net: Any = self.net
        if keep is not None or mask is not None:
            self.maskable_grid()
        if vit.has_tokens(net):
            pooled, patches = vit.tokens(net, self.normalize(images), keep, mask, mask_token)
            return Tokens(pooled, patches, net.patch_embed.dynamic_feat_size(images.shape[2:]))
        pooled, maps = self.forward_maps(images)
        if not maps:
            name = self.spec.get("name", "This backbone")
            raise InputError(f"{name} has no patch features at {images.shape[-1]} px. Use its pooled features.")
        return Tokens(pooled, maps[-1].flatten(2).mT, (maps[-1].shape[2], maps[-1].shape[3]))

    @property
    def patch_size(self) -> int:
        """The side of a ViT's patches, or 1 for any other network."""
        net: Any = self.net
        return net.patch_embed.patch_size[0] if vit.has_tokens(net) else 1

    def maskable_grid(self, size: int | None = None) -> tuple[int, int]:
        """The rows and columns of the patches at `size`. Refuses a network whose patches can't be hidden."""
        net: Any = self.net
        if not vit.is_plain_vit(net):
            name, example = self.spec.get("name", "this backbone"), "timm/vit_small_patch16_224"
            raise InputError(f"Hiding patches needs a plain timm ViT, which {name} isn't. Use one such as {example}.")
        return net.patch_embed.dynamic_feat_size(self.framing.shape(size or self.image_size))

    def blocks(self) -> list[nn.Module]:
        """The network's repeated blocks, such as a ViT's or a ResNet's, from first to last."""
        return list(blocks_of(self.net))

    def layer_depths(self) -> dict[Tensor, int]:
        """Each parameter's distance from the output: 0 after the last block, 1 in it, 2 in the one before, etc."""
        blocks = self.blocks()
        number_of = {parameter: n for n, block in enumerate(blocks, start=1) for parameter in block.parameters()}
        depths, reached = dict[Tensor, int](), 0
        for parameter in self.net.parameters():
            is_behind = reached == len(blocks) and parameter not in number_of
            reached = number_of.get(parameter, reached)
            depths[parameter] = 0 if is_behind else len(blocks) + 1 - reached
        return depths

    def patch_shape(self, size: int | None = None) -> tuple[int, int, int]:
        """The rows, columns and width of the patches of `forward_tokens`, for images of `size` or the usual one."""
        tokens = self._dry_run(self.forward_tokens, size)
        return *tokens.grid, tokens.patches.shape[2]

    def map_widths(self) -> list[int]:
        """The channel count of each map of `forward_maps`."""
        return [m.shape[1] for m in self._dry_run(self.forward_maps)[1]]

    def parameters_after_maps(self) -> list[str]:
        """The names of the trainable parameters that the last feature map doesn't depend on."""
        named = {name: parameter for name, parameter in self.net.named_parameters() if parameter.requires_grad}
        with torch.enable_grad(), self.evaluating():
            _, maps = self.forward_maps(self.mean.new_zeros(1, self.channels, *self.shape))
            gradients = torch.autograd.grad(maps[-1].sum(), list(named.values()), allow_unused=True)
        return [name for name, gradient in zip(named, gradients, strict=True) if gradient is None]

    def wrapped(self, prefix: str, net: nn.Module, size: Size, **args: Any) -> "Backbone":
        """The backbone `prefix/NAME`, which `args` build. Its `net` holds this one's, and reads images alike."""
        mean, std = (each.flatten().tolist() for each in (self.mean, self.std))
        with evaluating(net), torch.device(self.mean.device):
            other = Backbone(net.to(self.mean.device), size, mean, std, self.channels)
        other.spec = {
            "name": f"{prefix}/{self.spec['name']}",
            "image_size": other.size,
            "args": self.spec["args"] | args,
        }
        other.framing, other.trained_on = self.framing, self.trained_on
        other.value_range, other.chosen_range = self.value_range, self.chosen_range
        return other

    def require_size(self, size: int) -> None:
        """Refuse views of a size that the network can't take."""
        try:
            self._dry_run(self.forward, size)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise InputError(f"The backbone can't take {size} px views: {first_line(error)}. Resize them.") from error

    def require_shortcuts(self, shortcuts: Shortcuts) -> None:
        require_between(0.25, 1, start_scale=shortcuts.side)
        require_between(0, 0.9, drop_patches=shortcuts.dropped)
        if shortcuts.dropped:
            self.maskable_grid()
        if shortcuts.side < 1:
            self.require_size(shortcuts.shrunk(self.image_size, self.patch_size))

    def evaluating(self) -> AbstractContextManager[None]:
        """Switch to evaluation mode within a `with` block, then restore each layer's previous mode."""
        return evaluating(self)

    def normalize(self, images: Tensor) -> Tensor:
        if not images.is_floating_point():
            raise TypeError(f"A backbone takes floats in [0, 1], not {images.dtype}. Pass images / 255.")
        return (images - self.mean) / self.std

    def _dry_run(self, forward: Callable[[Tensor], T], size: int | None = None) -> T:
        shape = self.framing.shape(size or self.image_size)
        with torch.no_grad(), self.evaluating():
            return forward(self.mean.new_zeros(2, self.channels, *shape))


@compilable()
def _features(net: nn.Module, x: Tensor) -> Tensor:
    return pool(net(x))


def pool(output: Tensor) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"its output must be a (B, dim) or (B, C, H, W) tensor, not {found}")
    return output.mean((2, 3)) if output.ndim == 4 else output


def maps_of(net: nn.Module, x: Tensor, normalized: bool = False) -> tuple[Tensor, list[Tensor]]:
    """`Backbone.forward_maps` of a bare network. If `normalized`, a timm ViT's maps go through its final norm layer."""
    if hasattr(net, "forward_maps"):
        output, maps = _own_maps(net, x)
    elif hasattr(net, "forward_intermediates"):
        output, maps = _timm_maps(net, x, normalized and vit.has_tokens(net))
    else:
        output, maps = _stage_maps(net, x)
    return pool(output), [m for m in maps if m.ndim == 4 and m.shape[2:] != (1, 1)]


@compilable()
def _own_maps(net: Any, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    return net.forward_maps(x)


@compilable()
def _timm_maps(net: Any, x: Tensor, norm: bool) -> tuple[Tensor, list[Tensor]]:
    last, maps = net.forward_intermediates(x, norm=norm)
    return net.forward_head(last), maps


def _stage_maps(net: nn.Module, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    maps: list[Tensor] = []

    def record(module: nn.Module, inputs: object, output: Any) -> None:
        # A map has the image's proportions, so this also leaves out those laid out as (B, H, W, C).
        is_map = isinstance(output, Tensor) and output.ndim == 4
        if is_map and abs(output.shape[2] * x.shape[3] - output.shape[3] * x.shape[2]) < max(x.shape[2:]):
            place = next((n for n, each in enumerate(maps) if each.shape[2] == output.shape[2]), len(maps))
            maps[place : place + 1] = [output]

    with ExitStack() as hooks:
        for stage in _stages(net):
            hooks.enter_context(stage.register_forward_hook(record))
        return net(x), maps


def _stages(net: nn.Module) -> Iterator[nn.Module]:
    for child in net.children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from _stages(child)
        else:
            yield child
