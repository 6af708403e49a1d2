import sys
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssl_framework import ImageDataModule, InputError
from ssl_framework.data import Loader, catalog_of, open_source
from ssl_framework.data.identity import fingerprint
from ssl_framework.data.loader import LANES, interleaved
from ssl_framework.data.sources import shards
from ssl_framework.evaluation import encode
from tests.helpers import assert_identical, fashion, tiny, write_folder, write_shards
from tests.methods.test_methods import assert_resumes_exactly

pytestmark = pytest.mark.needs("webdataset")


def whole(source):
    return catalog_of(source, root="cache").parts["all"]


def epoch(split, number=0, done=0, workers=0):
    batches = list(
        Loader(split, 4, 28, training=True, shuffle=True, num_workers=workers, position=lambda: (number, done))
    )
    for batch in batches:
        assert_identical(
            (batch.images, batch.labels), (fashion().train.images[batch.indices], fashion().train.labels[batch.indices])
        )
    return torch.cat([batch.indices for batch in batches]).tolist()


def test_each_sample_comes_once_in_an_order_that_ignores_the_workers():
    write_shards(Path("set"), [40, 3, 0, 29, 28])
    split = whole("set")
    first = epoch(split)
    assert sorted(first) == list(range(100))
    assert epoch(split, workers=2) == first != epoch(split, number=1)
    assert epoch(whole("set/train-{00..04}.tar"), done=7) == epoch(whole("set/*.tar"))[28:] == first[28:]


@given(count=st.integers(1, 200), batch_size=st.integers(1, 9), shuffle=st.booleans())
def test_lanes_reorder_a_stretch_into_runs(count, batch_size, shuffle):
    order = interleaved(torch.arange(count), batch_size, (0,) if shuffle else None)
    assert sorted(order.tolist()) == list(range(count))
    full = order[: count // batch_size * batch_size].view(-1, batch_size)
    assert all((full[lane::LANES].flatten().sort().values.diff() == 1).all() for lane in range(LANES))


def test_an_epoch_streams_little_more_than_the_data_and_the_index_is_kept(monkeypatch):
    write_shards(Path("set"), [10] * 40)
    whole("set")
    read = []
    counting = lambda url, members=shards.members: (read.append(m) or m for m in members(url))  # noqa: E731
    monkeypatch.setattr(shards, "members", counting)
    epoch(whole("set"))
    assert 800 <= len(read) <= 1000


def test_features_come_in_the_shards_order():
    write_shards(Path("set"), [30, 31])
    backbone, in_memory = tiny("simclr", image_size=28).backbone, fashion().train.subset(torch.arange(61))
    torch.testing.assert_close(*(encode(backbone, Loader(split, 3, 28)) for split in (whole("set"), in_memory)))


def test_splits_by_name_and_resuming():
    write_shards(Path("my-test-set"), [20, 13])
    write_shards(Path("my-test-set"), [9], "val")
    splits = open_source("my-test-set", root="cache")
    assert (len(splits.train), len(splits.val)) == (33, 9)
    assert_resumes_exactly(
        "moco-v1", [6], lambda: ImageDataModule("my-test-set", 8, num_workers=0, root="cache"), max_epochs=2
    )


def test_from_a_server_that_drops_a_connection(monkeypatch):
    write_shards(Path("set"), [12, 12])
    drops = []

    class Flaky(SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            output.write(source.read(drops.pop() if drops else -1))

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(shards, "_PAUSES", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Flaky, directory="set")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            split = whole(f"{address}/train-{{00..01}}.tar")
            drops += [5000]
            assert (sorted(epoch(split)), drops) == (list(range(24)), [])
            drops += [1024] * 9
            with pytest.raises(InputError, match="Restore the connection, and resume"):
                epoch(split)
            with pytest.raises(InputError, match=r"Can't read the shard \S+train-07\.tar"):
                whole(f"{address}/train-07.tar")
        finally:
            server.shutdown()


def test_a_cut_shard_gives_what_it_has_and_a_changed_one_is_noticed(capsys):
    first, second = write_shards(Path("set"), [8, 8])
    second.write_bytes(second.read_bytes()[:9000])
    split = whole("set")
    assert f"{second} is damaged after {len(split) - 8} images" in capsys.readouterr().err
    first.write_bytes(second.read_bytes())
    with pytest.raises(InputError, match="has changed since it was indexed"):
        epoch(split)


def test_what_is_kept_for_shards_is_not_used_after_a_late_image_has_changed():
    _, last = write_shards(Path("set"), [40, 8])
    before = fingerprint(whole("set").images)
    assert fingerprint(whole("set").images) == before
    with tarfile.open(last) as archive:
        image = [member for member in archive if not member.name.endswith(".cls")][-1]
    with last.open("r+b") as file:
        file.seek(image.offset_data + image.size // 2)
        file.write(b"other pixels")
    assert fingerprint(whole("set").images) != before


def test_a_cut_within_a_header_is_noticed_and_a_preview_is_no_source(capsys):
    (shard,) = write_shards(Path("set"), [8])
    with tarfile.open(shard) as archive:
        shard.write_bytes(shard.read_bytes()[: archive.getmember("0003.cls").offset + 100])
    Path("set/preview.png").touch()
    assert len(whole("set")) == 3
    assert "damaged after 3 images" in capsys.readouterr().err


def test_dots_in_names_and_companions_of_a_sample():
    files = {
        "scan.0.png": "",
        "scan.0.cls": "0",
        "scan.1.png": "",
        "scan.1.cls": "1",
        "a.jpg": "",
        "a.mask.png": "",
        "a.cls": "2",
    }
    with tarfile.open("set.tar", "w") as shard:
        for name, content in files.items():
            Path(name).write_text(content)
            shard.add(name)
    split = whole("set.tar")
    assert [Path(split.images.name(n)).name for n in range(len(split))] == ["scan.0.png", "scan.1.png", "a.jpg"]
    assert split.labels.tolist() == [0, 1, 2]


def test_a_missing_shard_or_extra(monkeypatch):
    write_shards(Path("set"), [2])
    with pytest.raises(InputError, match=r"no shard \S+train-01\.tar"):
        whole("set/train-{00..01}.tar")
    monkeypatch.setitem(sys.modules, "webdataset", None)
    with pytest.raises(InputError, match="pip install webdataset"):
        whole("set")


def test_labels_may_be_anywhere_in_their_shard_and_a_pattern_may_hold_a_backslash():
    write_folder(Path("files"), 6, "a")
    Path("a\\b").mkdir()
    with tarfile.open("a\\b/0.tar", "w") as archive:
        for number in range(6):
            archive.add(f"files/a/{number}.png", f"{number}.png")
        for number in reversed(range(6)):
            Path("label").write_text(str(number % 3))
            archive.add("label", f"{number}.cls")
    assert catalog_of("a\\b/{0..0}.tar", "cache").parts["all"].labels.tolist() == [0, 1, 2] * 2


def test_an_archive_of_split_folders_keeps_its_splits_and_classes(small_folder):
    with tarfile.open("set.tar", "w") as archive:
        archive.add(small_folder, "set")
    ours, theirs = open_source("set.tar", "cache"), open_source(small_folder)
    assert (ours.classes, ours.val_part) == (theirs.classes, "test")
    assert_identical([ours.train.labels, ours.val.labels], [theirs.train.labels, theirs.val.labels])
