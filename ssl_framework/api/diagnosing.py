"""`diagnose`: the copies, shift, wrong labels and outliers of a dataset, with the names of the images."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from ssl_framework.api.embedding import Embeddings
from ssl_framework.api.inputs import Encoder, Images, choose_device, name_of, open_encoder
from ssl_framework.api.labelled import arrays_reader, embedded_catalog, has_pixels, is_embedded, title_of_features
from ssl_framework.api.results import Place, Result, writable_file, writable_folder
from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.data.catalog import PARTS, TRAINING_PARTS
from ssl_framework.data.loader import loader_for
from ssl_framework.data.sources import Source
from ssl_framework.data.sources.columns import Column, Table
from ssl_framework.data.stores import Files
from ssl_framework.errors import InputError, require_between, setting
from ssl_framework.evaluation import Features, formats
from ssl_framework.evaluation.diagnosis import Part, check, findings_of, names_of, page, verdict_of
from ssl_framework.evaluation.diagnosis.inventory import Inventory
from ssl_framework.evaluation.features import encode_split
from ssl_framework.evaluation.scores import require_classes
from ssl_framework.evaluation.task import Task
from ssl_framework.storage.atomic import replacing
from ssl_framework.types import UNLABELLED

CLEANED, SUSPECTS = "cleaned.csv", "suspects.csv"
MAX_PROBABILITIES = 200_000_000
"""The limit on labelled images x classes."""

Named = tuple[dict[str, Part], dict[str, list[str]], list[str]]
"""The parts, their images' names, and the classes."""


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """The result of `diagnose`. Its attributes are the keys of diagnosis.json: see docs/reference/findings.md."""

    encoder: str
    data: str
    findings: list[str]
    verdict: list[str]
    leaked: list[str]
    shifted_classes: list[str]
    copies: list[dict[str, Any]]
    outliers: list[str]
    blank: list[str]
    label_next: list[str]
    classes: list[str]
    checks: dict[str, Any]
    _inventory: Inventory
    _source: object
    _drop_suspects: int

    @property
    def suspects(self) -> list[tuple[str, str, str, float]]:
        """The rows of suspects.csv: each labelled training image's path, label, suggested class and score."""
        inventory, (rows, (scores, suggested)) = self._inventory, self._inventory.suspects
        ranked = zip(rows.tolist(), suggested.tolist(), scores.tolist(), strict=True)
        return [(inventory.paths[row], inventory.label_of(row), self.classes[c], score) for row, c, score in ranked]

    @property
    def has_manifest(self) -> bool:
        """Whether `save` writes cleaned.csv, which can only name images that are files."""
        return all(part.images and isinstance(part.images.images, Files) for part in self._inventory.parts.values())

    def save(self, out: Place) -> None:
        """Write diagnosis.json, diagnosis.html, suspects.csv and cleaned.csv to a folder."""
        folder = _writable(out, self._source)
        formats.write_json(folder / "diagnosis.json", self._content())
        formats.write_page(folder / "diagnosis.html", "Diagnosis", self._html())
        self._write(folder / SUSPECTS, ["path", "label", "suggested", "score"], self.suspects)
        if self.has_manifest:
            rows = (
                (*row, split if split in PARTS else "") for *row, split in self._inventory.cleaned(self._drop_suspects)
            )
            self._write(folder / CLEANED, ["path", "label", "split"], rows)
        else:  # an earlier diagnosis's manifest would pass for this one's
            (folder / CLEANED).unlink(missing_ok=True)

    def _write(self, file: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        cells = ([formats.as_text(cell) if isinstance(cell, str) else f"{cell:.6g}" for cell in row] for row in rows)
        with replacing(file) as partial:
            formats.write_csv(partial, header, cells, chain(self._inventory.paths, self.classes))

    def _setup(self) -> str:
        sizes = ", ".join(f"{len(part):,} {name}" for name, part in self._inventory.parts.items())
        sizes = f"{len(self._inventory.paths):,} images" + f" ({sizes})" * (len(self._inventory.parts) > 1)
        return f"{sizes} {f'in {len(self.classes):,} classes' if self.classes else 'without labels'}."

    def _text(self) -> str:
        table = formats.text_table(page.HEADER, page.overview(self._inventory))
        return f"{formats.paragraphs([self._setup(), *self.verdict])}\n{table}"

    def _html(self) -> Iterator[str]:
        title = self.data if self.data == self.encoder else f"{self.data}, as {self.encoder} sees it"
        yield formats.text("p", f"{title}: {self._setup()}", "note")
        yield from (formats.text("p", paragraph, "finding") for paragraph in self.verdict)
        yield formats.table(page.HEADER, page.overview(self._inventory))
        yield from page.sections(self._inventory)


def diagnose(
    encoder: Encoder | Embeddings | None = None,
    data: Source | None = None,
    *,
    features: Place | Embeddings | Mapping[str, Any] | None = None,
    out: Place | None = None,
    drop_suspects: int = 0,
    image_size: int | None = None,
    backbone: str | None = None,
    backbone_args: dict[str, Any] | None = None,
    crop_share: float | None = None,
    labels: bool | None = None,
    value_range: tuple[float, float] | None = None,
    path_column: Column | None = None,
    label_column: Column | None = None,
    split_column: Column | None = None,
    image_folder: Place | None = None,
    data_root: Place | None = None,
    device: str | None = None,
) -> Diagnosis:
    """Find a dataset's copies, leaks, shift, likely wrong labels and outliers. The images are never changed.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        data: A dataset's name, a folder, a manifest, an array file or tar shards, with or without labels.
        features: What `embed` gave, or an .npz or dict of train_features, train_labels, test_features and test_labels.
        out: A folder for diagnosis.json, diagnosis.html, suspects.csv and the manifest cleaned.csv.
        drop_suspects: How many of the likeliest wrong labels to leave empty in cleaned.csv.
        image_size: The side of the images. By default the encoder's own.
        backbone: The network of another project's checkpoint, if its weights don't reveal it.
        backbone_args: Arguments of the network, such as {num_heads: 12}. mean and std replace its normalisation.
        crop_share: The share of an image's shorter side to keep, up to 1. By default the encoder's own.
        labels: Whether a folder's subfolders are classes. By default its layout decides.
        value_range: The values that become black and white in deep images. By default the encoder's own.
        path_column: A table's column of images, by title or number. By default its content decides.
        label_column: A table's column of labels. By default the one called label, class, category or target.
        split_column: A table's column that says train, val or test.
        image_folder: The folder that has a table's images. By default the table's own.
        data_root: Where named datasets are kept. By default ~/.cache/ssl-framework.
        device: Where to encode: cpu, cuda, cuda:N or mps. By default a CUDA GPU if there is one.
    """
    require_between(0, drop_suspects=drop_suspects)
    table = Table(path_column, label_column, split_column, image_folder)
    if is_embedded(encoder) and features is None:
        encoder, features = None, encoder
    where, folder = choose_device(device), None if out is None else _writable(out, data)
    if features is not None:
        if (
            any(x is not None for x in (encoder, data, image_size, backbone, backbone_args, crop_share, labels))
            or table.given
        ):
            raise InputError("Features are encoded already and have their labels. Leave out the encoder and the data.")
        title = title_of_features(features)
        about, (parts, names, classes) = (title, title), _from_features(features)
    elif encoder is None or data is None or isinstance(encoder, Embeddings):
        raise InputError(f"Give {setting('encoder')} and {setting('data')}, or {setting('features', 'F.npz')}.")
    else:
        images = Images(data, labels, value_range, data_root, table=table)
        network = open_encoder(encoder, image_size, backbone, backbone_args, crop_share).to(where)
        about, (parts, names, classes) = (name_of(encoder), images.title), _from_images(network, images)
    if not all(part.features.values.aminmax()[end].isfinite() for part in parts.values() for end in (0, 1)):
        raise InputError(f"{about[0]} gives NaN or infinite features. Use an earlier checkpoint, or another encoder.")

    # Without a part to train on, there is nothing to leak from, and all images count as one set.
    training = {name: part for name, part in parts.items() if name in TRAINING_PARTS} or parts
    tests = {name: part for name, part in parts.items() if name not in training}
    checked = check(list(training.values()), tests, classes)
    inventory = Inventory(
        checked, training | tests, [path for name in training | tests for path in names[name]], classes
    )
    _ = inventory.suspects  # now, so that saving is quick
    found, shifts = findings_of(checked.facts), [split["shift"] for split in checked.facts["splits"].values()]
    result = Diagnosis(
        *about,
        findings=names_of(found),
        verdict=verdict_of(checked.facts, found),
        leaked=inventory.paths_of(checked.leaked.nonzero()[:, 0]),
        shifted_classes=list({row["class"]: None for shift in shifts for row in shift["by_class"] if row["shifted"]}),
        copies=[inventory.describe(group) for group in inventory.copies],
        outliers=inventory.paths_of(inventory.outliers),
        blank=inventory.paths_of(checked.blank.nonzero()[:, 0]),
        label_next=inventory.paths_of(inventory.to_label),
        classes=classes,
        checks=formats.as_json(checked.facts),
        _inventory=inventory,
        _source=data if isinstance(data, str | os.PathLike) else None,
        _drop_suspects=int(drop_suspects),
    )
    if folder is not None:
        result.save(folder)
    return result


def _writable(out: Place, data: object) -> Path:
    folder = writable_folder(out)
    for name in (CLEANED, SUSPECTS):
        writable_file(folder / name, [".csv"], data)
    return folder


def _require_size(labels: Iterable[torch.Tensor], classes: Sequence[str]) -> None:
    require_classes(len(classes))
    if (count := sum(int((each != UNLABELLED).sum()) for each in labels)) * len(classes) > MAX_PROBABILITIES:
        size = f"{count:,} labelled images x {len(classes):,} classes"
        raise InputError(f"{size} is over the limit, {MAX_PROBABILITIES:,}. Diagnose some of the classes at a time.")


def _from_images(network: Backbone, images: Images) -> Named:
    splits, classes = images.parts(network)
    _require_size((split.labels for split in splits.values()), classes)
    announce(f"Encoding {sum(map(len, splits.values())):,} images at {network.image_size} px.")
    parts, names = {}, {}
    for name, split in splits.items():
        features, read = encode_split(network, split, loader_for(network, split))
        parts[name], names[name] = Part(features, read), list(map(read.namer(name), range(len(read))))
    return parts, names, list(classes)


def _from_features(source: Any) -> Named:
    if not is_embedded(source):
        task = Task.of(**arrays_reader(source)())
        parts = {"train": Part(task.train), "test": Part(task.test)}
        classes = [*map(str, task.classes), *["(not in training)"] * (len(task.classes) in task.test.labels)]
        _require_size([task.train.labels], classes)
        return parts, {name: [f"{name}[{row}]" for row in range(len(part))] for name, part in parts.items()}, classes
    values, catalog = embedded_catalog(source)
    _require_size((split.labels for split in catalog.parts.values()), catalog.classes)
    are_here = all(map(has_pixels, catalog.parts.values()))
    parts, names = {}, {}
    for name, split in catalog.parts.items():
        rows = split.store.rows
        is_stretch = int(rows[-1] - rows[0]) + 1 == len(rows)  # as `embed` writes them, which saves a copy
        own = values[int(rows[0]) : int(rows[-1]) + 1] if is_stretch else values[rows]
        parts[name] = Part(Features(own, split.labels), split if are_here else None)
        names[name] = list(map(split.namer(name), range(len(split))))
    return parts, names, list(catalog.classes)
