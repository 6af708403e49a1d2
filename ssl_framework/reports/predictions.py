"""The result of `predict`: as a .csv file with any masks or heat maps beside it, and as a summary."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ssl_framework.console import progress
from ssl_framework.data.pixels import Picture
from ssl_framework.data.sources.walking import PREDICTED, holds_images, is_predicted
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation.familiar import FALSE_ALARMS
from ssl_framework.evaluation.heads.regressor import COVERAGE
from ssl_framework.evaluation.patches import own_shape
from ssl_framework.evaluation.protocols import counted
from ssl_framework.evaluation.tasks import Answers
from ssl_framework.evaluation.tasks.anomaly import as_bytes, resized_map
from ssl_framework.reports import formats, overlays
from ssl_framework.reports.details import amount
from ssl_framework.reports.result import Result, writable_file
from ssl_framework.storage.locations import Place
from ssl_framework.storage.plain_files import as_text, write_csv
from ssl_framework.storage.user_files import save_text, saving

_SHOWN = 10


class _Packed(NamedTuple):
    content: bytes
    dtype: np.dtype
    shape: tuple[int, ...]
    own: Sequence[int]

    @classmethod
    def of(cls, array: np.ndarray, own: Sequence[int]) -> "_Packed":
        return cls(zlib.compress(array.tobytes(), 1), array.dtype, array.shape, own)

    def array(self) -> np.ndarray:
        """A map is only enlarged to its image's `own` shape when it is needed."""
        values = np.frombuffer(zlib.decompress(self.content), self.dtype).reshape(self.shape).copy()
        return resized_map(torch.from_numpy(values).float(), self.own).numpy() if self.dtype.kind == "f" else values


class Arrays(Sequence[np.ndarray]):
    """A list of arrays that are kept compressed, so that those of many large images fit in memory."""

    def __init__(self, packed: list[_Packed]) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed)

    def __getitem__(self, index: Any) -> Any:
        return Arrays(self._packed[index]) if isinstance(index, slice) else self._packed[index].array()


def with_overlay(answers: Answers, picture: Picture, is_shown: bool) -> Answers:
    """One image's `answers` as `Predictions.of` takes them, with an overlay if it `is_shown`."""
    (array,), overlay = answers[name := "masks" if "masks" in answers else "maps"], None
    if is_shown:
        photo = overlays.small(picture)
        over = overlays.with_mask(photo, array) if name == "masks" else overlays.with_heat(photo, _shades(array))
        overlay = overlays.side_by_side(photo, over)
    return answers | {name: [_Packed.of(array, own_shape(picture))], "_overlays": [overlay]}


def table_in(out: Place) -> Path:
    """Where there are masks or maps, `out` may also be a folder for them and their table."""
    return Path(out) if Path(out).suffix else Path(out, "predictions.csv")


def folder_beside(table: Path, kind: str) -> Path:
    """For the masks or the maps. True masks may have that name, as in train_masks/, and mustn't be replaced."""
    folder = table.with_name(f"{table.stem}_{kind}s")
    if folder.is_dir() and not is_predicted(str(folder)) and holds_images(str(folder)):
        raise InputError(f"The {kind}s would go to {folder}, which has other images. Choose another {setting('out')}.")
    return folder


@dataclass(frozen=True, eq=False, repr=False)
class Predictions(Result):
    """The result of `predict`, with an entry for each image. What the model's task doesn't give is None.

    Attributes:
        paths: Each image's absolute path, or its position if it has no file of its own.
        classes: The name of each one's class, or "normal" or "anomalous". Several classes are joined by "|".
        confidences: From a classifier: (N,) probabilities that those are right.
        probabilities: From a multi-label classifier: each class's (N,) probabilities, by its name.
        unfamiliar: From a model of `learn`: (N,) booleans for the images that are unlike all it was fitted on.
        values: From a regression: (N,) amounts.
        intervals: Their (N, 2) 90% intervals.
        masks: From a segmentation: (H, W) uint8 class numbers at each image's own size.
        mask_classes: The names of those numbers.
        tiled: (N,) booleans for the images that were segmented in tiles.
        scores: For anomalies: (N,) scores. Higher is stranger, and above 1 is anomalous.
        maps: (H, W) float32 scores of the pixels, on the same scale, at each image's own size.
    """

    paths: list[str]
    classes: list[str] | None = None
    confidences: np.ndarray | None = None
    probabilities: dict[str, np.ndarray] | None = None
    unfamiliar: np.ndarray | None = None
    values: np.ndarray | None = None
    intervals: np.ndarray | None = None
    masks: Sequence[np.ndarray] | None = None
    mask_classes: list[str] | None = None
    tiled: np.ndarray | None = None
    scores: np.ndarray | None = None
    maps: Sequence[np.ndarray] | None = None
    _overlays: list[Image.Image | None] = field(default_factory=list)

    @classmethod
    def of(cls, paths: list[str], columns: Mapping[str, list[Any]], classes: list[str]) -> "Predictions":
        kinds: dict[str, Any] = {"classes": list, "_overlays": list, "masks": Arrays, "maps": Arrays}
        kinds["probabilities"] = lambda rows: dict(zip(classes, np.array(rows).T, strict=True))
        own = {name: kinds.get(name, np.array)(values) for name, values in columns.items()}
        return cls(paths, **own, mask_classes=classes if "masks" in own else None)

    def save(self, out: Place) -> None:
        """Write NAME.csv, and any masks or heat maps as PNG files in NAME_masks/ or NAME_maps/."""
        file = writable_file(table_in(out) if self.masks or self.maps else out, [".csv"])
        columns = self._columns() | self._written_beside(file)
        names = chain(
            self.paths, self.classes or (), self.probabilities or (), [file.name] * bool(self.masks or self.maps)
        )
        cells = (
            map(as_text, values) if title in ("path", "class", "mask", "map") else values
            for title, values in columns.items()
        )
        write_csv(file, list(columns), zip(*cells, strict=True), names)

    def _written_beside(self, file: Path) -> dict[str, list[str]]:
        if not (arrays := self.masks or self.maps):
            return {}
        title, taken, names = "mask" if self.masks else "map", set[str](), []
        save_text((folder := folder_beside(file, title)) / PREDICTED, "")
        for number, path in enumerate(progress(self.paths, f"Writing {title}s")):
            name, array = Path(path).stem[:200], arrays[number]
            while name.casefold() in taken:  # images in different folders may share a name
                name += f"_{number}"
            taken.add(name.casefold())
            names.append(f"{folder.name}/{name}.png")
            values, colours = (array, overlays.CLASS_COLOURS) if self.masks else (_shades(array), overlays.HEAT_COLOURS)
            with saving(file.parent / names[-1]) as partial:
                overlays.coloured(values, colours).save(partial, "png")
        if self.mask_classes:
            save_text(folder / "classes.txt", "".join(f"{name}\n" for name in self.mask_classes))
        return {title: names}

    def _columns(self) -> dict[str, Iterator[str] | list[str]]:
        def written(values: np.ndarray | None, spec: str) -> Iterator[str] | None:
            return None if values is None else (format(value, spec) for value in values.tolist())

        low, high = (None, None) if self.intervals is None else self.intervals.T
        columns = {"path": self.paths, "class": self.classes, "confidence": written(self.confidences, ".4f")}
        columns |= {f"p({name})": written(each, ".4f") for name, each in (self.probabilities or {}).items()}
        columns |= {name: written(each, ".8g") for name, each in (("value", self.values), ("low", low), ("high", high))}
        columns |= {"score": written(self.scores, ".4f"), "unfamiliar": written(self.unfamiliar, "d")}
        return {name: values for name, values in columns.items() if values is not None}

    def _summary(self) -> tuple[list[str], list[list[str]]]:
        if self.values is not None and self.intervals is not None:
            order = self.values.argsort()
            rows = {"Lowest": order[0], "Median": order[len(order) // 2], "Highest": order[-1]}
            cells = [
                [name, amount(self.values[n]), " to ".join(map(amount, self.intervals[n]))] for name, n in rows.items()
            ]
            return ["Prediction", "Amount", f"{COVERAGE:.0%} interval"], cells
        if self.masks and (names := self.mask_classes):
            pixels = np.array([np.bincount(mask.ravel(), minlength=len(names)) for mask in self.masks])
            shares, images = pixels.sum(0) / pixels.sum(), np.count_nonzero(pixels, axis=0)
            found = [n for n in (-shares).argsort(kind="stable")[: 2 * _SHOWN] if images[n]]
            cells = [[names[n], f"{images[n]:,}", f"{shares[n]:.1%}"] for n in found]
            return ["Commonest classes", "Images", "Pixels"], cells
        each = {name: int((column > 0.5).sum()) for name, column in (self.probabilities or {}).items()}
        counts = Counter(each or self.classes)
        return ["Commonest classes", "Images"], [[name, f"{count:,}"] for name, count in counts.most_common(2 * _SHOWN)]

    def _warnings(self) -> Iterator[str]:
        if self.unfamiliar is not None and (count := int(self.unfamiliar.sum())):
            yield (
                f"Marked as unfamiliar: {count:,} of {len(self.paths):,} images, which are unlike all that the model "
                f"was fitted on. Don't trust their {'classes' if self.classes else 'amounts'}. About "
                f"{FALSE_ALARMS:.0%} of usual images are marked by chance."
            )
        if self.tiled is not None and (count := int(self.tiled.sum())):
            yield f"Segmented in tiles of the training images' size: {counted(count, 'large image')}."

    def _text(self) -> str:
        return "\n".join(filter(None, [formats.text_table(*self._summary()), formats.paragraphs(self._warnings())]))

    def _html(self) -> Iterator[str]:
        yield from formats.findings(self._warnings())
        for path, overlay in islice((pair for pair in zip(self.paths, self._overlays, strict=False) if pair[1]), 4):
            yield formats.image(overlay, path) + formats.note(path) if overlay else ""
        _, *titles = columns = dict(islice(self._columns().items(), 3 + (self.values is not None)))
        header = [f"The first of {len(self.paths):,} images", *(title.capitalize() for title in titles)]
        yield formats.table(header, islice(zip(*columns.values(), strict=True), _SHOWN)) if titles else ""
        yield formats.table(*self._summary())


def _shades(heat: np.ndarray) -> np.ndarray:
    return as_bytes(torch.from_numpy(heat)).numpy()
