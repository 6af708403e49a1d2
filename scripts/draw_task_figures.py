"""Draws the pictures of the guides to masks, anomalies, amounts and search, by running each on data that it makes.

The garments are the bundled Fashion-MNIST sample, and the grass and gravel are scikit-image's (CC0).
"""

import base64
import io
import re
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from skimage import data

import ssl_framework as sf
from ssl_framework.data import open_source
from ssl_framework.reports import formats
from ssl_framework.reports.overlays import side_by_side

FIGURES = Path(__file__).parents[1] / "docs/figures"
DRAWS, SIDE = np.random.default_rng(0), 168


def ground(texture: np.ndarray) -> Image.Image:
    top, left = DRAWS.integers(0, len(texture) - SIDE, 2)
    return Image.fromarray(texture[top : top + SIDE, left : left + SIDE]).convert("RGB")


def collage(garments: np.ndarray, labels: np.ndarray) -> tuple[Image.Image, Image.Image]:
    image, mask = ground(data.grass() // 2), Image.new("L", (SIDE, SIDE))
    for number, kind in enumerate((0, 1, 7), start=1):
        garment = Image.fromarray(DRAWS.choice(garments[labels == kind])).resize((84, 84))
        outline, place = garment.point(lambda grey: 255 * (grey > 30)), tuple(DRAWS.integers(0, 84, 2))
        image.paste(garment, place, outline)
        mask.paste(number, place, outline)
    return image, mask


def gravel(is_defective: bool) -> tuple[Image.Image, Image.Image]:
    image, mask, (x, y) = ground(data.gravel()), Image.new("L", (SIDE, SIDE)), DRAWS.integers(20, 110, 2)
    for picture, colour in ((image, (60, 60, 60)), (mask, 255)) if is_defective else ():
        ImageDraw.Draw(picture).line((x, y, x + 20, y + 8, x + 38, y + 36), colour, 7)
    return image, mask


def first_photo(folder: Path, name: str, rows: list[tuple[tuple[Image.Image, Image.Image], str, str]]) -> None:
    lines = ["path,mask,label,split,group"]
    for n, ((image, mask), label, split) in enumerate(rows):
        image.save(folder / f"{n}.png")
        mask.save(folder / f"{n}_mask.png")
        lines.append(f"{n}.png,{n}_mask.png,{label},{split},{n}")
    (table := folder / "table.csv").write_text("\n".join(lines))
    page = sf.learn(table, image_size=SIDE)._repr_html_()
    Image.open(io.BytesIO(base64.b64decode(re.findall(r'jpeg;base64,([^"]+)', page)[0]))).save(FIGURES / name)


def main() -> None:
    sample = open_source("fashion-mnist-sample").train
    garments, labels = sample.images[:600, 0].numpy(), sample.labels[:600].numpy()
    with tempfile.TemporaryDirectory() as folder:
        scenes = [(collage(garments, labels), "", "train" if n < 20 else "test") for n in range(28)]
        first_photo(Path(folder), "segment.jpg", scenes)
        kinds = [("good", "train")] * 20 + [("good", "test"), ("crack", "test")] * 3
        first_photo(Path(folder), "anomalies.jpg", [(gravel(kind != "good"), kind, split) for kind, split in kinds])

    encoder, drawn = sf.load_encoder("hf/facebook/dinov2-small", 56), formats.image
    formats.image = lambda figure, _: hasattr(figure, "savefig") and figure.savefig(FIGURES / "regress.png", dpi=80)
    sf.evaluate(encoder, (garments[:250], (garments[:250] > 30).mean((1, 2)) * 100), task="regress", checks=False)
    formats.image = drawn

    near = sf.search(encoder, garments[3:], garments[:3], k=6)
    sheet = Image.new("RGB", (7 * 90 - 6, 3 * 90 - 6), "white")
    for row, paths in enumerate(near.paths):
        found = [garments[row], *(garments[3 + int(re.findall(r"\d+", path)[-1])] for path in paths)]
        sheet.paste(side_by_side(*(Image.fromarray(each).resize((84, 84)) for each in found)), (0, 90 * row))
    sheet.save(FIGURES / "search.png")


if __name__ == "__main__":
    main()
