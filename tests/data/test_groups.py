"""Groups as sources give them, and as they are inferred."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ssl_framework as sf
from ssl_framework.data import Split, catalog_of, open_source
from ssl_framework.data.groups import (
    Links,
    components,
    grouped_share,
    groups_by_pixels,
    groups_in_class,
    groups_of,
    spaces_of,
)
from ssl_framework.data.holding_out import in_whole_groups
from ssl_framework.types import NO_GROUP
from tests.helpers import fashion, shots, write_folder


def table(title, cells):
    paths = sorted(write_folder(Path("set"), len(cells) // 2, "ab").glob("*/*.png"))
    rows = [f"{path},{path.parent.name},{cell}" for path, cell in zip(paths, cells, strict=True)]
    Path("table.csv").write_text("\n".join([f"path,label,{title}", *rows]))
    return "table.csv"


def first_rows(split):
    names = split.groups.tolist()
    return [None if name == NO_GROUP else names.index(name) for name in names]


def inferred(values, labels, **options):
    return groups_of(labels, torch.zeros_like(labels), [[values]], **options)


@pytest.mark.parametrize("title", ["group", "Patient ID", "subject", "lesion_id", "videoId", "StudyInstanceUID"])
def test_a_usual_title_gives_the_groups_and_is_named(title, capsys):
    (split,) = catalog_of(table(title, ["7", "x", "7.0", "", "NA", "x"])).parts.values()
    assert first_rows(split) == [0, 1, 0, None, None, 1]
    assert f"taking {title!r} as the groups" in capsys.readouterr().err


def test_another_column_can_be_named_and_a_usual_one_ignored():
    assert catalog_of(table("age_group", list("aabb"))).parts["all"].groups is None
    assert first_rows(catalog_of("table.csv", table={"group_column": "age_group"}).parts["all"]) == [0, 0, 2, 2]
    assert catalog_of(table("group", list("aabb")), table={"group_column": 0}).parts["all"].groups is None
    with pytest.raises(sf.InputError, match="patient"):
        catalog_of("table.csv", table={"group_column": "patient"})


def test_a_patient_goes_before_the_patients_lesions():
    (split,) = catalog_of(table("lesion_id,patient_id", ["a,1", "b,1", "c,2", "d,2"])).parts.values()
    assert first_rows(split) == [0, 0, 2, 2]


def test_the_arms_of_a_study_give_way_to_its_patients():
    (split,) = catalog_of(table("group,patient_id", [f"{'ab'[n // 6]},{n // 2}" for n in range(12)])).parts.values()
    assert first_rows(split) == [n // 2 * 2 for n in range(12)]


def test_a_run_holds_out_its_usual_share_if_groups_are_the_classes_or_one_is_huge():
    for cells in (
        ["a"] * 50 + ["b"] * 50,
        *([name if n % 50 < 40 else f"g{n // 2}" for n in range(100)] for name in "bcdefghijklm"),
    ):
        assert 2 <= len(open_source(table("group", cells), for_run=True).val) <= 20


def test_a_run_validates_on_the_new_groups_of_its_own_split():
    cells = [f"{n % 20 if n % 40 < 30 else n},{'train' if n % 40 < 20 else 'val'}" for n in range(80)]
    assert [len(open_source(table("group,split", cells), for_run=flag).val) for flag in (False, True)] == [40, 20]


def test_arrays_and_metadata_files_have_groups():
    arrays = {"images": fashion().train.images[:4], "labels": [0, 0, 1, 1], "groups": [0, 1, 0, 1]}
    assert first_rows(catalog_of(arrays).parts["all"]) == [0, 1, 0, 1]
    with pytest.raises(sf.InputError, match="4 images and 3 groups"):
        catalog_of(arrays | {"groups": [0, 1, 0]})
    write_folder(Path("flat"), 4, "a")
    Path("flat/a/metadata.csv").write_text("file_name,label,video\n0.png,x,u\n1.png,x,v\n2.png,y,v\n3.png,y,u")
    assert first_rows(catalog_of("flat/a").parts["all"]) == [0, 1, 1, 0]


@pytest.mark.needs("datasets")
def test_a_hugging_face_dataset_has_groups():
    import datasets

    paths = list(map(str, sorted(write_folder(Path("set"), 2, "ab").glob("*/*.png"))))
    columns = {"image": paths, "label": [0, 0, 1, 1], "subject_id": [5, 6, 6, 5]}
    dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    assert first_rows(catalog_of(dataset).parts["all"]) == [0, 1, 1, 0]


def test_given_groups_are_held_out_whole_and_stay_so_when_rows_are_added():
    def sides(count):
        splits = open_source(table("group", [f"g{n % 40}" for n in range(count)]), for_run=True)
        return set(splits.train.groups.tolist()), set(splits.val.groups.tolist())

    train, val = sides(80)
    assert val
    assert not train & val
    assert sides(160) == (train, val)


@given(st.lists(st.tuples(st.integers(0, 12), st.booleans()), min_size=2, max_size=50))
def test_no_group_is_cut_and_a_class_of_two_groups_is_on_both_sides(rows):
    groups, drawn = map(torch.tensor, zip(*rows, strict=True))
    held = in_whole_groups(drawn, labels := groups % 3, groups)
    can_be_split = groups_in_class(labels, groups) > 1
    assert not (can_be_split.any() and torch.isin(groups[held], groups[~held]).any())
    for label in labels[can_be_split].unique() if not torch.equal(held, drawn) else ():
        assert len(held[labels == label].unique()) == 2


@given(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 14)), max_size=20))
def test_components_are_those_of_scipy(pairs):
    from scipy.sparse.csgraph import connected_components

    ends, linked = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T, np.zeros((15, 15))
    linked[ends[0], ends[1]] = 1
    theirs = connected_components(linked)[1].tolist()
    assert components(15, ends).tolist() == [theirs.index(each) for each in theirs]


def test_pixels_find_the_shots_of_one_object_and_leave_other_real_images_alone():
    images, labels, truth = shots(60, 5)
    assert (groups_by_pixels([Split(images, labels)]) == 5 * truth).float().mean() > 0.95
    assert grouped_share(groups_by_pixels([fashion().train.subset(torch.arange(600))])) < 0.03


def test_turned_and_flipped_copies_are_one_group():
    images, labels = fashion().train.images[:100], fashion().train.labels[:100]
    turned = torch.cat([images, images[:10].flip(3), images[10:20].rot90(1, (2, 3))])
    assert groups_by_pixels([Split(turned, torch.cat([labels, labels[:20]]))])[100:].tolist() == list(range(20))


@pytest.mark.parametrize(("count", "size", "dim", "noise"), [(40, 6, 32, 0.4), (60, 6, 384, 0.6), (10, 100, 64, 0.1)])
def test_features_show_small_groups_and_long_bursts(count, size, dim, noise):
    truth = torch.arange(count).repeat_interleave(size)
    values = torch.randn(count, dim)[truth] + noise * torch.randn(len(truth), dim)
    assert (inferred(values, truth % 2) == size * truth).float().mean() > 0.95


def test_the_frames_of_a_video_are_chained_even_if_only_one_is_asked_about():
    truth = torch.arange(10).repeat_interleave(60)
    frames = (3 * torch.randn(10, 1, 64) + 0.3 * torch.randn(10, 60, 64).cumsum(1)).flatten(0, 1)
    assert torch.equal(inferred(frames, truth % 2), 60 * truth)
    assert (inferred(frames, truth % 2, around=torch.arange(600) == 90)[60:120] == 60).all()


@pytest.mark.parametrize("dim", [8, 32, 200])
def test_unrelated_features_are_seldom_linked(dim):
    assert grouped_share(inferred(torch.randn(500, dim), torch.arange(500) % 2)) < 0.03


def test_classes_that_are_one_object_each_and_a_collapsed_encoder_make_no_groups():
    labels = torch.arange(600) % 30
    assert grouped_share(inferred(torch.randn(30, 64)[labels] + 0.2 * torch.randn(600, 64), labels)) == 0
    assert grouped_share(inferred(torch.ones(600, 64), labels)) == 0


@pytest.mark.parametrize("searched", [slice(None), slice(5, None, 3)], ids=["all", "some"])
def test_a_search_in_tiles_finds_the_links_of_a_search_of_all_pairs(searched, monkeypatch):
    monkeypatch.setattr("ssl_framework.data.groups._TILE", 32)
    values, rows = torch.randn(150, 24), torch.arange(150)
    values[100:] = values[:50] + torch.linspace(0, 0.8, 50)[:, None] * torch.randn(50, 24)
    for space in spaces_of([values[torch.randperm(150)]]):
        found, expected = (Links.join(space.links(rows[searched], each)).ends for each in (None, rows.expand(150, -1)))
        assert sorted(found.T.tolist()) == sorted(expected.T.tolist()) != []
