"""Small datasets for the tasks: scenes with masks, parts with defects, and images with amounts."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tests.helpers import fashion, photos

COLOURS = {1: (230, 30, 30), 2: (20, 220, 40)}


def scene(number, size=(64, 48)):
    """A red disc and a green box on a piece of a photo, and its mask, whose top row is unlabelled."""
    draws = np.random.default_rng(number)
    image = Image.fromarray(photos(64)[number % 64].permute(1, 2, 0).numpy()).convert("L").convert("RGB").resize(size)
    mask = Image.new("L", size)
    for kind, shape in ((1, "ellipse"), (2, "rectangle")):
        left, top = draws.uniform(0, 0.55, 2) * size
        box = left, top, left + 0.4 * size[0], top + 0.45 * size[1]
        getattr(ImageDraw.Draw(image), shape)(box, COLOURS[kind])
        getattr(ImageDraw.Draw(mask), shape)(box, kind)
    ImageDraw.Draw(mask).line((0, 0, size[0], 0), 255)
    return image, mask


def write_scenes(root, train=10, test=6):
    for folder in ("images", "masks"):
        Path(root, folder).mkdir(parents=True)
    lines = ["path,mask,group" + ",split" * bool(test)]
    for n in range(train + test):
        for folder, picture in zip(("images", "masks"), scene(n), strict=True):
            picture.save(Path(root, folder, f"{n}.png"))
        lines.append(f"images/{n}.png,masks/{n}.png,{n}" + f",{'train' if n < train else 'test'}" * bool(test))
    Path(root, "classes.txt").write_text("ground\ndisc\n<b>box\n")
    (table := Path(root, "scenes.csv")).write_text("\n".join(lines))
    return table


def part(number, is_defective):
    """Grey grain, with a red spot if it is defective, and the mask of that."""
    draws = np.random.default_rng(number)
    image = Image.fromarray(draws.integers(90, 160, (20, 24), np.uint8)).resize((72, 60)).convert("RGB")
    mask, (left, top) = Image.new("L", image.size), draws.integers(8, 36, 2)
    for picture, colour in ((image, COLOURS[1]), (mask, 255)) if is_defective else ():
        ImageDraw.Draw(picture).ellipse((left, top, left + 16, top + 16), colour)
    return image, mask


def write_parts(root, train=24, good=12, bad=8):
    """In MVTec's layout."""
    kinds = ["train/good"] * train + ["test/good"] * good + ["test/spot"] * bad
    for n, kind in enumerate(kinds):
        image, mask = part(n, is_spot := kind.endswith("spot"))
        for name, picture in {
            f"{kind}/{n:03}.png": image,
            f"ground_truth/spot/{n:03}_mask.png": is_spot and mask,
        }.items():
            if picture:
                Path(root, name).parent.mkdir(parents=True, exist_ok=True)
                picture.save(Path(root, name))
    return Path(root)


def write_prices(root, count=120, tested=40, spell="{:.0f}".format):
    """A garment's price grows exponentially with its brightness. Returns the table and the prices."""
    Path(root).mkdir()
    images, lines = fashion().train.images[:count, 0], ["path;label" + ";split" * bool(tested)]
    prices = (2000 * (images.float().mean((1, 2)) / 50).exp()).round().numpy()
    for n, image in enumerate(images):
        Image.fromarray(image.numpy()).save(Path(root, f"{n}.png"))
        lines.append(f"{n}.png;{spell(prices[n])}" + f";{'train' if n < count - tested else 'test'}" * bool(tested))
    (table := Path(root, "prices.csv")).write_text("\n".join(lines))
    return table, prices
