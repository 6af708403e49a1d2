"""Encoding a split, on any number of ranks."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_framework.augment import Pipeline, View, center_view
from ssl_framework.backbones import Backbone
from ssl_framework.console import progress
from ssl_framework.data import Split, Splits
from ssl_framework.data.groups import with_their_groups
from ssl_framework.data.identity import fingerprint
from ssl_framework.data.inspection import has_pixels
from ssl_framework.data.seen import only_new
from ssl_framework.distributed import gather
from ssl_framework.errors import InputError
from ssl_framework.evaluation.folds import Rows, moved_to
from ssl_framework.types import CPU, PADDING, UNLABELLED, Batch


class Features(NamedTuple):
    """(N, dim) float32 features and their (N,) labels."""

    values: Tensor
    labels: Tensor

    @classmethod
    def from_all_ranks(cls, values: Tensor, labels: Tensor, indices: Tensor) -> "Features":
        """Gather a batch from every rank onto the CPU, and drop its padding."""
        values, labels, indices = (gather(x.to(values.device)).cpu() for x in (values.float(), labels, indices))
        return cls(values[indices != PADDING], labels[indices != PADDING])

    @classmethod
    def join(cls, parts: Sequence["Features"]) -> "Features":
        return cls(torch.cat([part.values for part in parts]), torch.cat([part.labels for part in parts]))

    def labelled(self) -> "Features":
        return self.rows(self.labels != UNLABELLED)

    def rows(self, which: Tensor) -> "Features":
        return Features(self.values[which], self.labels[which])

    def to(self, device: torch.device) -> "Features":
        return Features(self.values.to(device), self.labels.to(device))

    def are_finite(self) -> bool:
        return all(end.isfinite() for end in self.values.aminmax())


class Labelled(NamedTuple):
    """Features to train and to test on, and the images of their rows. A features file only has the images' paths."""

    train: Features
    test: Features
    splits: Splits
    rows: Rows

    @classmethod
    def of(cls, train: Features, test: Features, splits: Splits, device: torch.device = CPU) -> "Labelled":
        """If the split is ours, rows change sides so that the test side has whole groups, and new images if it can."""
        rows = Rows.of(splits, [[train.values, test.values]], device=device)
        if (moved := moved_to(held := rows.is_test, splits)) is splits:
            return cls(train, test, splits, rows)
        both = Features.join([train, test])
        return cls(both.rows(~held), both.rows(held), moved, rows.subset(held.argsort(stable=True)))

    def with_new_tests(self, of_new_groups: bool = False) -> "Labelled":
        """Without the test images that the encoder has seen, or whose groups are in training, if enough are left."""
        rows, is_test = self.rows, self.rows.is_test
        new = only_new(~rows.seen[is_test], rows.labels[is_test])
        if of_new_groups:
            is_cut = with_their_groups(~is_test, rows.common_groups())[is_test]
            new[new.clone()] = only_new(~is_cut[new], rows.labels[is_test][new], "The training split has the groups of")
        if new.all():
            return self
        splits = replace(self.splits, val=self.splits.val.subset(new))
        return Labelled(self.train, self.test.rows(new), splits, rows.subset(torch.cat([~is_test[~is_test], new])))

    def readable_images(self) -> tuple[Split, Split] | None:
        images = self.splits.train, self.splits.val
        return images if all(map(has_pixels, images)) else None


def require_finite(name: str, *features: Features) -> None:
    if not all(each.are_finite() for each in features):
        raise InputError(f"{name} gives NaN or infinite features. Use an earlier checkpoint, or another encoder.")


def features_key(encoder: Backbone, images: Split, precision: str) -> str:
    """A digest of all that decides the features of `images`, under which to keep them on disk."""
    return encoder_key(encoder, precision, fingerprint(images.images))


def encoder_key(encoder: Backbone, *circumstances: object) -> str:
    """A digest of the encoder's weights and settings, and of what else decides its features."""
    settings = [encoder.spec, encoder.image_size, encoder.framing, *circumstances]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for tensor in encoder.state_dict().values():
        digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


@torch.no_grad()
def signature_of(encoder: Backbone) -> list[float]:
    """Its features of a fixed pattern. A digest of its weights would change with a machine's rounding on loading."""
    shape = 1, encoder.channels, *encoder.shape
    pattern = torch.arange(math.prod(shape)).view(shape) * 37 % 101 / 100
    with encoder.evaluating():
        return encoder(pattern.to(encoder.mean))[0].tolist()


def encode(backbone: Backbone, batches: Iterable[Batch], view: View | None = None) -> Features:
    """The features of unaugmented images, or of a random `view` of each, in the order of their indices."""
    return _encode_with_indices(backbone, batches, view)[0]


def encode_split(backbone: Backbone, split: Split, batches: Iterable[Batch]) -> tuple[Features, Split]:
    """The features of a split's unaugmented `batches`, and the images that could be read, which are their rows."""
    features, indices = _encode_with_indices(backbone, batches)
    return features, split if len(indices) == len(split) else split.subset(indices)


def _encode_with_indices(
    backbone: Backbone, batches: Iterable[Batch], view: View | None = None
) -> tuple[Features, Tensor]:
    """As `encode`, with each row's index in its split. An image that can't be read has no row."""
    parts, indices = zip(*encoded_batches(backbone, batches, view), strict=True)
    features, (ordered, order) = Features.join(parts), torch.cat(indices).sort(stable=True)
    is_sorted = bool((order.diff() == 1).all())
    return features if is_sorted else features.rows(order), ordered


@torch.no_grad()
def encoded_batches(
    backbone: Backbone, batches: Iterable[Batch], view: View | None = None, patches: bool = False
) -> Iterator[tuple[Features, Tensor]]:
    """The features and indices of each batch of all ranks. The backbone is left as it was found.

    With `patches`, each row goes on with the flattened features of the image's patches.
    """
    device = backbone.mean.device
    augment = Pipeline([view], backbone.image_size, backbone.framing) if view else None
    with backbone.evaluating():
        for batch in progress(batches, "Encoding"):
            assert batch.images is not None
            images = batch.images.to(device)
            if augment:
                (images,) = augment(images, [crop.to(device) for crop in batch.crops])
            else:
                images = center_view(images, backbone.image_size, backbone.framing)
            images = images.to(backbone.mean.dtype)
            parts = backbone.forward_tokens(images)[:2] if patches else [backbone(images)]
            values = torch.cat([part.flatten(1) for part in parts], 1)
            features = Features.from_all_ranks(values, batch.labels, batch.indices)
            indices = gather(batch.indices.to(device)).cpu()
            yield features, indices[indices != PADDING]
