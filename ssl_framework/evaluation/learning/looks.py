"""The ways of showing images to an encoder that `learn` tries: framings, sizes and views, as far as time allows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_framework.backbones import Backbone
from ssl_framework.backbones.readout import Crops, Readout, part_widths, read_out
from ssl_framework.clock import Budget, now
from ssl_framework.console import announce
from ssl_framework.data import Split
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.loader import loader_for
from ssl_framework.evaluation.features import Features, encoded_batches, require_finite
from ssl_framework.evaluation.folds import Rows
from ssl_framework.evaluation.learning.amounts import learner_for
from ssl_framework.evaluation.learning.learner import Learner
from ssl_framework.evaluation.learning.nested import best
from ssl_framework.evaluation.protocols import counted
from ssl_framework.evaluation.rivals import opened_at, scaled
from ssl_framework.types import Framing, Size, in_pixels

ONE_VIEW: Crops = ((1.0, 0),)
TWO_VIEWS: Crops = ((1.0, 1), (0.875, 0))
FOUR_VIEWS: Crops = (*TWO_VIEWS, (1.0, 0), (0.75, 1))
_LARGEST = 448
_ENOUGH_UNLABELLED = 600  # a look is worth trying only if there would be time for so many
_SLOWER_THAN_AREA = 1.15  # attention makes a transformer's time grow faster than its pixels


class Look(NamedTuple):
    """A network, what it makes of the labelled images, and its seconds for each image."""

    network: Backbone
    learner: Learner
    seconds: float

    def __str__(self) -> str:
        return in_words(self.network)


def in_words(network: Backbone) -> str:
    framing = "whole images" if network.framing.whole else "central crops"
    if not isinstance(network.net, Readout):
        return f"1 view of {framing} at {in_pixels(network.size)}"
    return (
        f"{counted(len(network.net.rows), 'view')} of {framing} at {in_pixels([side // 2 for side in network.shape])}"
    )


def encoded_in_time(
    network: Backbone, images: Split, device: torch.device, until: float = math.inf
) -> tuple[Tensor, Tensor]:
    """The features and the positions of those `images` that are reached before the clock says `until`."""
    values, positions = [torch.empty(0, network.dim)], [torch.empty(0, dtype=torch.long)]
    if len(images) and now() < until:
        for features, indices in encoded_batches(network.to(device), loader_for(network, images.from_files())):
            require_finite("The encoder", features)
            values.append(features.values)
            positions.append(indices)
            if now() > until:
                break
    network.cpu()
    ordered, order = torch.cat(positions).sort()
    return torch.cat(values)[order], ordered


@dataclass
class Search:
    """Encodes the labelled `images` in one look after another.

    Attributes:
        encoder_at: Opens the encoder at a size.
        train: The rows that may choose a look.
        closing: The seconds to leave for fitting, scoring and saving.
    """

    encoder_at: Callable[[Size], Backbone]
    images: Split
    targets: Tensor
    rows: Rows
    classes: int
    train: Tensor
    device: torch.device
    budget: Budget
    closing: float
    looks: list[Look] = field(default_factory=list)

    @property
    def deadline(self) -> float:
        return now() + self.budget.left - self.closing

    @property
    def chosen(self) -> Look:
        winner = best([look.learner for look in self.looks], self.train)
        return next(look for look in self.looks if look.learner is winner)

    def add(self, network: Backbone, values: Tensor, seconds: float) -> None:
        learner = learner_for(self.targets)(
            Features(values, self.targets), values[:0], part_widths(network), self.rows, self.classes
        )
        self.looks.append(Look(network, learner, seconds / len(values)))

    def try_framings(self, encoder: Backbone, is_free: bool) -> None:
        for framing in self._framings(encoder) if is_free else [encoder.framing]:
            self._try(encoder, framing, TWO_VIEWS)

    def try_larger(self, encoder: Backbone, unlabelled: int) -> None:
        """Spend the budget on larger images, and then on more views. No label decides which sizes are tried."""
        count, leader = len(self.images) + min(unlabelled, _ENOUGH_UNLABELLED), self.chosen.network
        framing = (leader if isinstance(leader.net, Readout) else self.looks[-1].network).framing
        encoders = {encoder.shape: encoder}
        while min(size := scaled(encoder, math.sqrt(2))) <= _LARGEST:
            growth = (math.prod(size) / math.prod(encoder.shape)) ** _SLOWER_THAN_AREA
            if growth == 1 or now() + count * growth * self.looks[-1].seconds > self.deadline:
                break
            if (larger := opened_at(size, self.encoder_at)) is None:
                break
            encoders[larger.shape] = encoder = larger
            self._try(encoder, framing, TWO_VIEWS)
        height, width = (chosen := self.chosen).network.shape
        if isinstance(chosen.network.net, Readout) and now() + count * 2 * chosen.seconds < self.deadline:
            self._try(encoders[height // 2, width // 2], chosen.network.framing, FOUR_VIEWS)

    def _try(self, encoder: Backbone, framing: Framing, crops: Crops) -> None:
        network, began = read_out(encoder, crops), now()
        network.framing = framing
        announce(f"Trying {in_words(network)}.")
        values, _ = encoded_in_time(network, self.images, self.device, self.deadline)
        if len(values) == len(self.images):
            self.add(network, values, now() - began)

    def _framings(self, encoder: Backbone) -> Iterator[Framing]:
        """The whole image, and its undistorted centre unless that is the same."""
        yield encoder.framing.with_share(None, whole_image=True)
        if any(abs(math.log(ratio * encoder.shape[0] / encoder.shape[1])) > 0.05 for ratio in _ratios(self.images)):
            yield encoder.framing.with_share(1.0)


def _ratios(images: Split) -> Sequence[float]:
    """The width over the height of some of the `images`."""
    pictures = images.sample(20).store.read_all("Reading")
    return [each.shape[-1] / each.shape[-2] for each in pictures if not isinstance(each, UnreadableImage)]
