"""The polygons of COCO, YOLO and LabelMe. Annotations that have only boxes aren't masks."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ssl_framework.console import progress
from ssl_framework.data.masks.class_lists import ClassList
from ssl_framework.data.masks.outlined import UNSURE, Drawing, Outlined, Region, Stamp, box
from ssl_framework.data.masks.pairing import Pairs, by_plain_path
from ssl_framework.data.sources import coco, yolo
from ssl_framework.data.sources.text import decode
from ssl_framework.errors import InputError
from ssl_framework.storage.locations import Table

_SAMPLED = 200
_YOLO_POLYGON = re.compile(rb"(?m)^\W*\d[\d.]*([ \t]+[-\d.e]+){6,}\s*$")
_LABELME_AREA = re.compile(rb'"shape_type"\s*:\s*("(polygon|mask|circle)"|null)|"lineColor"')


def from_coco(files: Sequence[Path], images: Sequence[str], table: Table) -> Outlined | None:
    known, drawings, names = by_plain_path(images), dict[str, Drawing](), list[str]()
    for file in files:
        content, paths = coco.load(file, table)
        with coco.reading(file):
            annotations = content.get("annotations") or []
            if not any(each.get("segmentation") for each in annotations):
                continue
            categories = {
                each["id"]: str(each["name"]) for each in sorted(content["categories"], key=lambda c: c["id"])
            }
            # Roboflow lists its project as a category, above all others.
            used, above = (
                {each["category_id"] for each in annotations},
                {c.get("supercategory") for c in content["categories"]},
            )
            names += [name for number, name in categories.items() if number in used or number or name not in above]
            if unknown := used - categories.keys():
                raise InputError(
                    f"{file} has annotations of the category {min(unknown)}, which it doesn't list. Add it."
                )
            own = {}
            for each in content["images"]:
                if image := known.get(os.path.normpath(paths[each["id"]])):
                    drawing = Drawing(str(file), (int(each["height"]), int(each["width"])))
                    own[each["id"]] = drawings.setdefault(image, drawing)
            for each in annotations:
                if each["image_id"] in own:
                    own[each["image_id"]].regions.extend(_coco_regions(each, categories[each["category_id"]]))
    return Outlined(drawings, names, "COCO's regions") if drawings else None


def _coco_regions(annotation: dict[str, Any], name: str) -> Iterator[tuple[str, Region]]:
    """`iscrowd` changes nothing: a crowd's pixels have its class, and CVAT marks every painted mask so."""
    if region := annotation.get("segmentation"):
        yield name, region if isinstance(region, dict) or isinstance(region[0], list) else [region]
    elif annotation.get("bbox"):
        left, top, width, height = annotation["bbox"]
        yield UNSURE, box(left, top, left + width, top + height)


def has_yolo_polygons(pairs: Pairs) -> bool:
    return _any_has(_YOLO_POLYGON, pairs)


def from_yolo(pairs: Pairs, listed: ClassList | None) -> Outlined | None:
    if listed and listed.file.name.endswith(yolo.SUFFIXES) and "kpt_shape" in yolo.load(listed.file):
        return None  # the points are joints
    files = progress(pairs.items(), "Reading the polygons")
    drawings = {image: Drawing(file, None, list(_yolo_regions(file, listed))) for image, (file, *_) in files}
    if listed:
        return Outlined(
            drawings,
            [listed.names[n] for n in sorted(listed.names)],
            f"YOLO's polygons, and the names in {listed.file.name}",
        )
    return Outlined(drawings, sorted(_names_in(drawings) - {UNSURE}, key=int), "YOLO's polygons")


def _yolo_regions(file: str, listed: ClassList | None) -> Iterator[tuple[str, Region]]:
    for line, cells in enumerate(map(str.split, decode(Path(file)).splitlines()), start=1):
        if not cells:
            continue
        with coco.reading(where := f"{file}, line {line}"):
            number, points = int(float(cells[0])), np.array(cells[1:], float)
        if len(points) < 4 or len(points) % 2 or not (abs(points - 0.5) <= 1).all():
            raise InputError(f"{where} isn't a polygon. Write its class, and then x and y from 0 to 1 for each point.")
        if listed and number not in listed.names:
            raise InputError(f"{where} has the class {number}, but {listed.file} doesn't. Add it there.")
        if len(points) == 4:
            yield UNSURE, box(*(points[:2] - points[2:] / 2), *(points[:2] + points[2:] / 2))
        else:
            yield listed.names[number] if listed else str(number), [points]


def from_labelme(pairs: Pairs) -> Outlined | None:
    if not _any_has(_LABELME_AREA, pairs):
        return None
    drawings = {}
    for image, (file, *_) in progress(pairs.items(), "Reading the polygons"):
        with coco.reading(file):
            content = json.loads(decode(Path(file)))
            regions = [(str(each["label"]), region) for each in content["shapes"] if (region := _labelme_region(each))]
            drawings[image] = Drawing(file, (int(content["imageHeight"]), int(content["imageWidth"])), regions)
    return Outlined(drawings, sorted(_names_in(drawings)), "LabelMe's shapes")


def _labelme_region(shape: dict[str, Any]) -> Region | None:
    """None for points and lines, which have no area."""
    kind, points = shape.get("shape_type") or "polygon", np.array(shape["points"], float)
    if kind == "mask":
        return Stamp(shape["mask"], int(points[0, 0]), int(points[0, 1]))
    if kind == "rectangle":
        return box(*points.min(0), *points.max(0))
    if kind == "circle":
        angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
        points = points[0] + np.linalg.norm(points[1] - points[0]) * np.stack([np.cos(angles), np.sin(angles)], 1)
    return [points.ravel()] if kind in ("polygon", "circle", "oriented_rectangle") else None


def _any_has(mark: re.Pattern[bytes], pairs: Pairs) -> bool:
    """Look at a sample, since the files may be a million captions."""
    sample = list(pairs.values())[:: max(1, len(pairs) // _SAMPLED)]
    return any(mark.search(Path(files[0]).read_bytes().replace(b"\0", b"")) for files in sample)


def _names_in(drawings: dict[str, Drawing]) -> set[str]:
    return {name for drawing in drawings.values() for name, _ in drawing.regions}
