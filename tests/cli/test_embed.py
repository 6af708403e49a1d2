import csv
import shutil
import tracemalloc
import weakref
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from ssl_framework import InputError, embed, load_encoder
from ssl_framework.api.embedding import Embeddings
from ssl_framework.api.spool import spool_beside
from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.data import read_image
from tests.commands import python
from tests.helpers import TEACHER, fashion, fit, photos, tiny, write_folder, write_shards

EMBED = "embed --encoder last.ckpt"


@pytest.fixture(autouse=True)
def encoder(isolated):
    fit(tiny("simclr", image_size=28), LastCheckpoint(), limit_val_batches=0, max_steps=1)
    return load_encoder("last.ckpt")


def test_every_image_but_the_unreadable_in_sorted_order(cli, small_folder, encoder):
    root = Path(shutil.copytree(small_folder, "set")).absolute()
    write_folder(root / "extra", 1, classes="z")
    (root / "train/b/1.png").write_bytes(b"")
    assert "of 66 images to out.npz, and skipped 1" in cli(f"{EMBED} --data set --out out.npz")
    saved = np.load("out.npz")
    paths = [path for path in sorted(root.rglob("*.png")) if path.stat().st_size]
    assert (saved["paths"].tolist(), saved["classes"].tolist()) == (list(map(str, paths)), list("abcdef"))
    assert saved["labels"].tolist() == ["abcdef".find(path.parent.name) for path in paths]
    torch.testing.assert_close(
        torch.tensor(saved["features"]), encoder(torch.stack(list(map(read_image, paths))) / 255)
    )

    cli(f"{EMBED} --data set --split test --out new/test.npz")
    assert np.load("new/test.npz")["paths"].tolist() == [
        str(path) for path in paths if path.parent.parent.name == "test"
    ]


def test_shards_come_out_in_their_own_order(cli, encoder):
    write_shards(Path("set"), [700, 700])
    cli(f"{EMBED} --data set --data_root cache --out out.npz")
    saved = np.load("out.npz")
    assert saved["paths"][701].endswith("train-01.tar/0701.png")
    torch.testing.assert_close(torch.tensor(saved["features"]), encoder(fashion().train.images[:1400] / 255))


@pytest.mark.parametrize("changes", [False, True])
def test_a_killed_job_goes_on_unless_its_input_has_changed(encoder, changes):
    images, encoded = fashion().train.images[:300].permute(0, 2, 3, 1).numpy().copy(), []

    def count(_, __, output):
        if len(encoded) == 2:
            encoded.append(0)
            raise KeyboardInterrupt
        encoded.append(len(output))

    def unwatched():
        return embed(load_encoder("last.ckpt"), images).features

    with patch("ssl_framework.api.inputs.copy_encoder", lambda *_: encoder):
        encoder.register_forward_hook(count)
        with pytest.raises(KeyboardInterrupt):
            embed(encoder, images, out="out.npz")
        (rows,) = Path().glob(".partial*/*/rows")
        rows.write_bytes(rows.read_bytes()[:-5])  # the kill came in the middle of a row
        images[0] += changes
        embed(encoder, images, out="out.npz")
    # 255 rows are whole, and one of those images goes again.
    assert encoded.pop() == 1  # the signature's pattern
    assert (encoded[:2], sum(encoded[3:])) == ([128, 128], 300 if changes else 300 - 255 + 1)
    torch.testing.assert_close(np.load("out.npz")["features"], unwatched())
    assert not list(Path().glob(".partial*"))


def test_a_job_goes_on_although_all_that_a_part_lacks_is_unreadable(photo_folder, encoder):
    root = Path(shutil.copytree(photo_folder, "set"))
    (root / "train/b/1.png").write_bytes(b"")
    with patch.object(Embeddings, "save", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        embed(encoder, root, out="out.npz")
    resumed, whole = embed(encoder, root, out="out.npz"), embed(encoder, root)
    assert (resumed.skipped, resumed.paths, resumed.features.tolist()) == (1, whole.paths, whole.features.tolist())


def test_a_second_job_for_the_same_file_is_refused(encoder):
    with spool_beside(Path("out.npz"), "key", 4), pytest.raises(InputError, match="Another job is writing"):
        embed(encoder, np.zeros((2, 4, 4, 3), np.uint8), out="out.npz")


def test_a_csv_holds_the_same_numbers_and_its_names_stay_text(cli):
    write_folder(Path("set"), 2, classes=["=1+1", '@é, "b"'])
    for name in ("out.csv", "out.npz"):
        cli(f"{EMBED} --data set --out {name}")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    saved = np.load("out.npz")
    assert header[:4] == ["path", "label", "class", "f0"]
    assert [row[:3] for row in rows[1:3]] == [[saved["paths"][1], "0", "'=1+1"], [saved["paths"][2], "1", '\'@é, "b"']]
    assert (np.array([row[3:] for row in rows], np.float32) == saved["features"]).all()


def test_features_are_not_held_in_memory():
    wide, alive, most = tiny("simclr", backbone_args={"widths": [2048]}, image_size=1).backbone, [], []

    def note(_, __, output):
        alive.append(weakref.ref(output.untyped_storage()))
        most.append(sum(storage() is not None for storage in alive))

    wide.register_forward_hook(note)
    images = np.zeros((5000, 4, 4, 3), np.uint8)
    embed(wide, images[:2])  # so that imports don't count
    tracemalloc.start()
    embed(wide, images, out="out.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.load("out.npz")["features"].nbytes == 5000 * 2048 * 4 > 10 * peak
    assert (len(alive) > 30, max(most) <= 3) == (True, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data fashion-mnist-sample --out out.json", "ends in .npz or .csv"),
        ("--data list.csv --out ./list.csv", "would overwrite"),
        ("--data fashion-mnist-sample --split val --out out.npz", "This source has: train, test"),
        ("--data fashion-mnist-sample --out last.ckpt/out.npz", "isn't a folder"),
        ("--data fashion-mnist-sample --value_range 9 1 --out out.npz", "value_range is [black, white]"),
        ("--out out.npz", "required: --data"),
    ],
)
def test_bad_flags(refusal, flags, message):
    Path("list.csv").touch()
    assert message in refusal(f"{EMBED} {flags}")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])
def test_16_bits_give_nearly_the_same_features_as_float32(precision, device):
    exact, narrow = (
        embed(TEACHER, photos(4), precision=each, device=device).features for each in ("32-true", precision)
    )
    cosines = torch.cosine_similarity(torch.tensor(exact), torch.tensor(narrow))
    assert (narrow.dtype, np.array_equal(exact, narrow), cosines.min() > 0.999) == (np.float32, False, True)


def test_features_that_overflow_are_refused():
    encoder = load_encoder(TEACHER)
    next(encoder.parameters()).data *= 1e6
    with pytest.raises(InputError, match="overflow in 16 bits"):
        embed(encoder, photos(2), precision="16-mixed")


@pytest.mark.slow
def test_a_command_that_does_not_train_does_not_wait_for_lightning_to_load(photo_folder):
    code = (
        "import sys; from ssl_framework.cli import main; main(sys.argv[1:]); print('pytorch_lightning' in sys.modules)"
    )
    result = python("-c", code, "embed", "--encoder", TEACHER, "--data", photo_folder, "--out", "f.npz", fresh=True)
    assert result.stdout.endswith("False\n"), result.stderr
