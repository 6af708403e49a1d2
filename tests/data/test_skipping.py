"""Unreadable files."""

import shutil
from pathlib import Path

import pytest
import torch

from ssl_framework import InputError, View
from ssl_framework.data import Loader, open_source
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.splits import Skipped
from tests.commands import RUN
from tests.helpers import assert_identical


def damaged(folder, *names):
    copy = Path(shutil.copytree(folder, "images"))
    for name in names:
        (copy / name).write_bytes((copy / name).read_bytes()[:60])
    return copy.absolute()


@pytest.mark.parametrize("folder", ["small_folder", "photo_folder"])
def test_a_run_skips_them_and_lists_each_once(cli, tiny_fit, request, folder):
    source = damaged(request.getfixturevalue(folder), "train/a/0.png", "train/d/5.png")
    printed = cli(f"{tiny_fit} --data.source {source} --data.num_workers 0")
    assert (printed.count("a/0.png"), printed.count("d/5.png")) == (1, 1)
    listed = sorted(line.partition(": ")[0] for line in (RUN / "skipped.txt").read_text().splitlines())
    assert listed == [f"{source}/train/a/0.png", f"{source}/train/d/5.png"]


@pytest.mark.parametrize(("training", "workers"), [(True, 0), (True, 1), (False, 0)])
def test_the_other_images_come_once_each_with_their_own_labels(photo_folder, training, workers):
    def by_index(folder):
        loader = Loader(open_source(folder).train, 8, 16, [View(size=8)], training, shuffle=True, num_workers=workers)
        return sorted(
            (int(i), int(y), x.tolist())
            for b in loader
            for i, y, x in zip(b.indices, b.labels, b.crops[0], strict=True)
        )

    expected = [row for row in by_index(photo_folder) if row[0] not in (0, 13)]
    assert by_index(damaged(photo_folder, "train/a/0.png", "train/b/5.png")) == expected


def test_cached_images_keep_their_labels(small_folder):
    whole, rest = open_source(small_folder).train, open_source(damaged(small_folder, "train/b/0.png")).train
    kept = torch.arange(48) != 8
    assert_identical((rest.images, rest.labels), (whole.images[kept], whole.labels[kept]))


def test_a_batch_of_nothing_but_bad_files(photo_folder):
    split = open_source(damaged(photo_folder, "train/a/0.png", "train/a/1.png")).train
    evaluated, trained = (next(iter(Loader(split, 2, 16, [View(size=8)], training))) for training in (False, True))
    assert (evaluated.indices.tolist(), evaluated.labels.tolist(), trained.indices.tolist()) == ([-1], [-1], [2, 2])


@pytest.mark.parametrize(("total", "tolerated"), [(30, 19), (400, 20), (1000, 50)])
def test_the_limit_is_over_five_percent_and_at_least_twenty(total, tolerated):
    skipped = Skipped(total)
    for _ in range(2):
        skipped.add(UnreadableImage(str(number), "empty") for number in range(tolerated))
    with pytest.raises(InputError, match=f"{tolerated + 1} of the {total:,} images can't be read"):
        skipped.add([UnreadableImage("one more", "empty")])


def test_too_many_stop_a_run(cli, tiny_fit, photo_folder, capsys):
    source = damaged(photo_folder, *(f"train/{name}/{n}.png" for name in "bcd" for n in range(7)))
    with pytest.raises(SystemExit, match="2"):
        cli(f"{tiny_fit} --data.source {source} --data.num_workers 0")
    assert "of the 66 images can't be read, which is over 5%" in capsys.readouterr().err


def test_a_source_with_nothing_readable_is_refused_at_once():
    Path("a.jpg").touch()
    with pytest.raises(InputError, match=r"None of 1 images tried.*a\.jpg: it isn't an image"):
        open_source(".")
