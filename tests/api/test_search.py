import csv
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity
from torchmetrics.functional.retrieval import retrieval_average_precision, retrieval_hit_rate, retrieval_precision

import ssl_framework as sf
from ssl_framework.api import searched
from ssl_framework.evaluation import search_index
from ssl_framework.evaluation.search import Retrieval
from ssl_framework.storage import search_cache
from tests.helpers import TEACHER, fashion, write_folder


@pytest.fixture(scope="module")
def embedded(small_folder):
    return sf.embed(TEACHER, small_folder)


@pytest.fixture
def in_8_bits(monkeypatch):
    monkeypatch.setattr(search_index, "MAX_PLAIN", 0)


def made(features, labels=None, classes=(), name="a", groups=None):
    labels = np.full(len(features), -1) if labels is None else np.asarray(labels)
    paths = [f"/{name}/{row}" for row in range(len(features))]
    return sf.Embeddings(np.float32(features), labels, paths, ["all"] * len(paths), list(classes), 0, groups=groups)


def pixels(split, count):
    images = getattr(fashion(), split)
    return images.images[:count, 0].flatten(1).numpy(), images.labels[:count].numpy()


def scores(near):
    return [near.recall_at_1, near.recall, near.precision, near.mean_average_precision]


def by_torchmetrics(similarities, is_match, counts, k, error=1e-5):
    rows = []
    for row, matches, kept in zip(torch.tensor(similarities + 2), torch.tensor(is_match), counts, strict=True):
        if (ranking := (row[kept], matches[kept]))[1].any():
            rows.append([retrieval_hit_rate(*ranking, top_k=top) for top in (1, k)])
            rows[-1] += [retrieval_precision(*ranking, top_k=k, adaptive_k=True), retrieval_average_precision(*ranking)]
    return pytest.approx(torch.tensor(rows).mean(0).tolist(), abs=error)


def test_images_features_and_files_give_scikit_learns_neighbours(small_folder, embedded):
    train, test = (np.array(embedded.splits) == name for name in ("train", "test"))
    similarities = cosine_similarity(np.float64(embedded.features[test]), np.float64(embedded.features[train]))
    paths = np.array(embedded.paths)[train][(-similarities).argsort()[:, :3]].tolist()
    embedded.save("all.npz")
    for encoder, data, queries in [
        (TEACHER, small_folder, small_folder),
        (TEACHER, "all.npz", small_folder),
        (TEACHER, small_folder, embedded),
        (None, embedded, embedded),
    ]:
        near = sf.search(encoder, data, queries, 3, split="train", query_split="test")
        assert (near.paths, near.scored, near.cautions) == (paths, 18, [])
        assert near.similarities == pytest.approx(-np.sort(-similarities)[:, :3], abs=1e-5)


def test_a_query_finds_itself_first_in_any_form(small_folder, embedded):
    file = small_folder / "train/c/2.png"
    copy = shutil.copy(file, "copy.png")
    for queries in (file, [str(file)], Image.open(file), [Image.open(file), copy]):
        near = sf.search(TEACHER, embedded, queries, k=1000)
        assert {paths[0] for paths in near.paths} == {str(file)}
        assert (near.similarities[0, 0], near.k, near.recall) == (1, 66, None)
    assert "Ranked all 66 images for 2 queries" in repr(near)
    copies = made(np.ones((9, 4)))
    assert [paths[0] for paths in sf.search(None, copies, copies, 2).paths] == copies.paths


def test_the_query_its_group_and_unlabelled_images_dont_count():
    values, labels = pixels("train", 120)
    labels, groups = np.where(np.arange(120) % 7, labels, -1), np.arange(120) // 3
    data = made(values, labels, "abcdefghij", groups=groups)
    counts = (groups != groups[:, None]) & (labels >= 0)
    expected = by_torchmetrics(cosine_similarity(values), labels == labels[:, None], counts, 5)
    assert scores(sf.search(None, data, data)) == expected
    assert scores(sf.search(None, data, made(values, labels, "abcdefghij", "copied"))) == expected
    assert scores(sf.search(None, data, made(values[:, ::-1], labels, "abcdefghij", "new", groups))) == by_torchmetrics(
        cosine_similarity(values[:, ::-1], values), labels == labels[:, None], counts, 5
    )


def test_positions_in_two_arrays_arent_the_same_images():
    (x, y), (asked, own) = pixels("train", 60), pixels("val", 9)
    x, asked = x.reshape(-1, 28, 28), asked.reshape(-1, 28, 28)
    similarities = cosine_similarity(*(np.float64(sf.embed(TEACHER, each).features) for each in (asked, x)))
    near = sf.search(TEACHER, (x, y), (asked, own))
    assert scores(near) == by_torchmetrics(similarities, y == own[:, None], np.ones((9, 60), bool), 5)
    assert near._repr_html_().count("<img") == 9 * 6


@pytest.mark.parametrize(("limit", "error"), [(0, 1e-3), (search_index.MAX_PLAIN, 1e-5)])
def test_labels_are_matched_by_name(monkeypatch, limit, error):
    monkeypatch.setattr(search_index, "MAX_PLAIN", limit)
    (values, labels), (asked, own) = pixels("train", 300), pixels("val", 8)
    names = ["new" if label == own[0] else name for label, name in enumerate("abcdefghij")]
    near = sf.search(None, made(values, labels, "abcdefghij"), made(asked, 9 - own, names[::-1], "b"))
    is_match = (labels == own[:, None]) & (own != own[0])[:, None]
    counts = np.ones_like(is_match)
    assert scores(near) == by_torchmetrics(cosine_similarity(asked, values), is_match, counts, 5, error)
    assert near.baseline == pytest.approx(is_match[own != own[0]].mean())
    assert f"Not scored: {(own == own[0]).sum()} labelled quer" in near.cautions[0]


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=20))
def test_average_precision_treats_ties_as_scikit_learn_does(ranking):
    similarities, is_match = map(np.array, zip((2, True), *ranking, strict=True))
    found = Retrieval.of(np.float32(similarities / 2 - 1), is_match, 3)
    assert found.average_precision == pytest.approx(average_precision_score(is_match, similarities))


@given(st.integers(0, 999), st.integers(1, 300), st.integers(1, 70), st.sampled_from([0, 1, 100]), st.floats(0, 2))
def test_the_8_bit_scan_loses_no_neighbour(seed, count, width, shift, unevenness):
    random = np.random.default_rng(seed)
    centres, scales = shift * random.normal(size=(1 + seed % 3, width)), random.lognormal(0, unevenness, width)
    values = np.float32(random.choice(centres, count + 2) + scales * random.normal(size=(count + 2, width)))
    values[-1] = 0
    index, k = search_index.Index.of("", values, np.arange(2, count + 2), with_codes=True), min(count, 7)
    expected = cosine_similarity(np.float64(values[:2]), np.float64(values[2:]))
    for scan, row in zip(index.scans(search_index.unit("", values[:2])), expected, strict=True):
        assert np.abs(scan.similarities - row).max() <= scan.margin
        assert index.best(scan, k)[1][:k] == pytest.approx(-np.sort(-row)[:k], abs=1e-12)


def test_an_index_is_kept_until_its_file_changes(in_8_bits, monkeypatch):
    values, _ = pixels("train", 50)
    query, builds = made(values[7:8], name="b"), []
    monkeypatch.setattr(searched, "_indexed", lambda *a, real=searched._indexed: builds.append(a[0]) or real(*a))

    def nearest_in_a_new_job():
        searched._of_file.cache_clear()
        return sf.search(None, "a.npz", query).paths[0][0], builds.count("a.npz")

    made(values).save("a.npz")
    assert nearest_in_a_new_job() == nearest_in_a_new_job() == ("/a/7", 1)
    before = Path("a.npz").stat()
    made(values[::-1]).save("a.npz")
    os.utime("a.npz", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sf.search(None, "a.npz", query).paths[0][0] == "/a/42"
    (kept,) = Path(search_cache.FOLDER).expanduser().iterdir()
    shutil.copy("a.npz", "b.npz")
    monkeypatch.setattr(search_cache, "MAX_BYTES", kept.stat().st_size + 100)
    sf.search(None, "b.npz", query)
    assert (nearest_in_a_new_job(), list(kept.parent.iterdir())) == (("/a/42", 3), [kept])
    searched._of_file.cache_clear()
    kept.write_bytes(kept.read_bytes()[:-9])
    assert nearest_in_a_new_job() == ("/a/42", 4)
    assert builds.count(query) == 1


def test_features_that_change_in_memory_and_a_cache_that_cant_be_written(in_8_bits, capsys):
    values, _ = pixels("train", 50)
    data, query = made(values), made(values[7:8], name="b")
    assert sf.search(None, data, query).paths[0][0] == "/a/7"
    data.features[:] = values[::-1]
    assert sf.search(None, data, query).paths[0][0] == "/a/42"
    (Path.home() / ".cache").touch()
    data.save("a.npz")
    assert sf.search(None, "a.npz", query).paths[0][0] == "/a/42"
    assert "Can't keep the index" in capsys.readouterr().err


@pytest.mark.parametrize("options", [{}, {"value_range": (0, 3000)}])
def test_deep_queries_are_read_with_the_collections_range(options):
    images = (pixels("train", 20)[0].reshape(-1, 28, 28) * np.linspace(0.2, 16, 20)[:, None, None]).astype(np.uint16)
    encoder = sf.load_encoder(TEACHER)
    encoder.chosen_range = None
    sf.embed(encoder, images, out="deep.npz", **options)
    for near in (sf.search(encoder, images, images[:1], **options), sf.search(encoder, "deep.npz", images[:1])):
        assert (near.paths[0][0], near.similarities[0, 0], near.cautions) == ("arrays[0]", 1, [])
    assert "black and white" in sf.search(None, "deep.npz", sf.embed(encoder, images[:1])).cautions[0]


def test_bad_input_is_refused(small_folder, embedded):
    other = sf.load_encoder(TEACHER)
    torch.nn.init.normal_(next(other.parameters()))
    file = small_folder / "test/a/0.png"
    for message, arguments in {
        "another encoder or image size": (other, embedded, file),
        "comes from another encoder": (None, embedded, sf.embed(other, file)),
        "and features has 3": (None, embedded, made(np.ones((1, 3)))),
        "NaN or infinite": (None, replace(embedded, features=embedded.features * np.nan), embedded),
        "Add `encoder`": (None, embedded, file),
        "as `queries`": (TEACHER, embedded),
        "can't be 0": (None, embedded, embedded, 0),
        "can't be 2.5": (None, embedded, embedded, 2.5),
    }.items():
        with pytest.raises(sf.InputError, match=message):
            sf.search(*arguments)
    assert "only its width" in repr(sf.search(TEACHER, replace(embedded, signature=None), file))


def test_the_command_skips_unreadable_images_and_keeps_text_as_text(cli, refusal):
    classes = ["=1+1", "<b>é"]
    write_folder(Path("data"), 6, classes)
    write_folder(Path("asked"), 1, classes, split="val")
    for folder in ("data", "asked"):
        Path(folder, classes[0], "broken.png").write_text("no image")
    printed = cli(f"search --encoder {TEACHER} --data data --queries asked --k 12 --out out")
    assert printed.count("Skipping") == 2
    assert "Ranked all 12 images for 2 queries" in printed
    rows = list(csv.DictReader(Path("out/neighbours.csv").read_text("utf-8-sig").splitlines()))
    assert [int(row["rank"]) for row in rows] == [*range(1, 13)] * 2
    assert {row["class"] for row in rows} == {row["query_class"] for row in rows} == {"'=1+1", "<b>é"}
    page, summary = Path("out/search.html").read_text(), json.loads(Path("out/search.json").read_text())
    assert ("<b>" in page, page.count("<img")) == (False, 24)
    assert (summary["scored"], summary["recall"], summary["precision"]) == (2, 1, 0.5)
    assert "2 queries" in cli(f"search --encoder {TEACHER} --data data --queries data/=1+1/0.png data/=1+1/1.png")
    assert "no folder or file 'askd'" in refusal("search --data data --queries askd")


def test_columns_apply_to_the_side_that_is_a_table(small_folder):
    files = sorted(small_folder.glob("test/*/0.png"))
    Path("asked.csv").write_text("path,kind\n" + "".join(f"{file},{file.parent.name}\n" for file in files))
    assert sf.search(TEACHER, small_folder / "train", "asked.csv", label_column="kind").scored == 6
