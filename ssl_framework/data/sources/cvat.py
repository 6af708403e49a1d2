"""CVAT's exports "CVAT for images", and "ImageNet" without images. The tags of an image are its labels."""

import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from ssl_framework.console import announce
from ssl_framework.data.sources.text import decode
from ssl_framework.data.sources.walking import children, has_image_name, with_wrapped
from ssl_framework.errors import InputError

SYNSETS = "synsets.txt"
_LISTED = re.compile(r'("[^"]+"\S*|[^\s",;]+)((?:\s+\d+)*)')  # as in: "my photo".jpg 0 2
_FRAME = re.compile(r"frame_\d+(_\d+)?")


def tags_in(folder: Path) -> Path | None:
    """The annotations of an unzipped export, if they tag any image."""
    files = (each / "annotations.xml" for each in with_wrapped(folder))
    tagged = (file for file in files if file.is_file() and b"<tag label=" in file.read_bytes())
    # ImageNet itself comes with such lists too, but its class folders say the same.
    flat = (each for each in with_wrapped(folder) if {Path(inner).name for inner in children(each)[0]} <= {"images"})
    return next(tagged, None) or next((each / SYNSETS for each in flat if lists_in(each / SYNSETS)), None)


def lists_in(file: Path) -> list[dict[str, Any]]:
    """The images of a SUBSET.txt that numbers the classes of a synsets.txt, or of all subsets for that file itself."""
    if file.suffix != ".txt" or not (synsets := file.with_name(SYNSETS)).is_file():
        return []
    classes = [line.strip() for line in decode(synsets).splitlines() if line.strip()]
    folder, records = Path("images" if file.with_name("images").is_dir() else ""), list[dict[str, Any]]()
    for subset in sorted(set(file.parent.glob("[!.]*.txt")) - {synsets}) if file == synsets else [file]:
        lines = [_LISTED.fullmatch(line.strip()) for line in decode(subset).splitlines() if line.strip()]
        rows = [(line[1].replace('"', ""), sorted(set(map(int, line[2].split())))) for line in lines if line]
        if len(rows) < len(lines) or not any(numbers or has_image_name(name) for name, numbers in rows):
            continue  # some other text
        if (highest := max(max(numbers, default=0) for _, numbers in rows)) >= len(classes):
            problem = f"{subset} has the class {highest}, but {SYNSETS} has only {len(classes)} names, counted from 0."
            raise InputError(f"{problem} Export both again, or remove {SYNSETS} to keep the numbers.")
        split = subset.stem if file == synsets and subset.stem != "default" else ""
        for name, numbers in rows:
            records.append({"path": str(folder / name), "label": [classes[n] for n in numbers] or None, "split": split})
    return records


def records_in(file: Path) -> list[dict[str, Any]]:
    try:
        root = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{file} isn't valid XML: {error}. Export it again.") from error
    if root.tag != "annotations" or not (images := root.findall("image[@name]")):
        raise InputError(f"{file} lists no images as CVAT does. Export it as 'CVAT for images', or give a CSV file.")
    if any(shape.tag != "tag" for image in images for shape in image):
        announce(f"Ignoring the boxes and other shapes in {file}. Only tags are labels of whole images.")
    subsets = {image.get("subset", "") for image in images}  # only a project has them
    folders = {name: Path("images", name) for name in subsets if (file.parent / "images" / name).is_dir()}

    def record(image: ElementTree.Element) -> dict[str, Any]:
        subset, tags = image.get("subset", ""), sorted({tag.get("label", "") for tag in image.findall("tag")})
        path = str(folders.get(subset, Path()) / image.attrib["name"])
        video = image.get("task_id") if _FRAME.fullmatch(image.attrib["name"]) else None  # a task has one at most
        cells = {"path": path, "label": tags or None, "split": "" if subset == "default" else subset}
        return cells | ({"video": f"task {video}"} if video else {})

    return list(map(record, images))
