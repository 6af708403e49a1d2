"""Exports of Label Studio, CVAT and Roboflow, and Hugging Face datasets as they are published."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from ssl_framework import InputError
from ssl_framework.data import catalog_of
from ssl_framework.storage.locations import Table
from tests.data.test_published_tables import read, write

UPLOADS = [f"/data/upload/7/0a1b2c3{n}-{name}" for n, name in enumerate(["3.jpg", "1.jpg", "my_photo_2.jpg"])]


def label_studio_csv(links, answers, title="choice"):
    with Path("export.csv").open("w", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(["annotation_id", "annotator", title, "created_at", "id", "image", "lead_time", "updated_at"])
        for n, (link, answer) in enumerate(zip(links, answers, strict=True), start=1):
            table.writerow([n, 1, answer, "2025-03-01T10:00:00Z", n, link, 1.5, "2025-03-01T10:00:00Z"])
    return "export.csv"


def annotation(*choices, **more):
    return {"result": [{"from_name": "kind", "type": "choices", "value": {"choices": choices}}], **more}


def tasks(*annotations):
    write(*(f"{n}.jpg" for n in range(len(annotations))))
    more = {"predictions": [annotation("guess")]}
    return json.dumps([{"data": {"image": f"{n}.jpg"}, "annotations": own} | more for n, own in enumerate(annotations)])


def parts(source):
    return {name: len(split) for name, split in catalog_of(source).parts.items()}


@pytest.mark.parametrize(
    ("links", "files"),
    [
        (UPLOADS, [link.replace("/data", "media") for link in UPLOADS]),
        (UPLOADS, ["3.jpg", "1.jpg", "my photo (2).jpg"]),
        ([UPLOADS[0], "1.jpg", "s3://bucket/2.jpg"], ["3.jpg", "1.jpg", "2.jpg"]),
        (
            [f"/data/local-files/?d=all/{name}" for name in ("a/1.jpg", "b/1.jpg", "%C3%A9.jpg")],
            ["a/1.jpg", "b/1.jpg", "é.jpg"],
        ),
        (
            [f"/data/local-files/?d=Users{name}" for name in (r"\a\1.jpg", "%5Cb%5C1.jpg", "%5Cc%20d.jpg")],
            ["a/1.jpg", "b/1.jpg", "c d.jpg"],
        ),
        (
            ["s3://bucket/a/1.jpg", "gs://bucket/b/1.jpg", "https://example.org/2.jpg?key=1"],
            ["a/1.jpg", "b/1.jpg", "2.jpg"],
        ),
    ],
)
def test_label_studios_addresses_are_found_on_the_disk_and_its_running_ids_are_no_file_names(links, files):
    write(*files)
    assert read(None, label_studio_csv(links, ["cat", "dog", ""])) == dict(
        zip(files, ["cat", "dog", None], strict=True)
    )


def test_a_namesake_is_no_copy_of_a_served_image_and_the_advice_is_not_the_option_that_was_given():
    write("dog/1.jpg", "2.jpg")
    with pytest.raises(InputError, match="put the images in"):
        read(None, label_studio_csv(["s3://bucket/cat/1.jpg", UPLOADS[0]], ["cat", "dog"]), image_folder=".")


@pytest.mark.parametrize(
    ("cell", "classes"),
    [
        ('{"choices": ["cat", "a\\/b"]}', {"cat", "a/b"}),
        ("{'choices': ['cat', 'fox']}", {"cat", "fox"}),
        ('[{"taxonomy": [["pet", "cat"], ["fox"]]}]', {"pet/cat", "fox"}),
        ('[{"taxonomy": [["pet"], ["pet", "cat"], ["fox"]]}]', {"pet/cat", "fox"}),
    ],
)
def test_several_choices_are_several_labels(cell, classes):
    write(*(files := ["a.jpg", "b.jpg", "c.jpg"]))
    table = label_studio_csv(files, [cell, "dog", ""], title="animal")
    assert read(None, table) == {"a.jpg": classes, "b.jpg": {"dog"}, "c.jpg": None}


def test_boxes_are_not_classes():
    write("a.jpg")
    table = label_studio_csv(["a.jpg"], ['[{"x": 1, "y": 2, "rectanglelabels": ["cat"]}]'], title="label")
    with pytest.raises(InputError, match=r"line 2 .* isn't a class of the whole image"):
        read(None, table)
    assert read(None, table, labels=False) == {"a.jpg": None}


def test_label_studios_json_gives_only_the_annotations_that_count():
    skipped, truth = annotation("fox", was_cancelled=True), annotation("dog", ground_truth=True)
    text = tasks([annotation("cat")] * 2, [annotation("cat"), truth], [skipped], [], [{"result": []}])
    assert list(read(text, "export.json").values()) == ["cat", "dog", None, None, None]


def test_annotators_who_disagree_are_refused_unless_all_labels_are_kept():
    text = tasks([annotation("cat"), annotation("dog")], [annotation("cat", "fox"), annotation("dog")])
    with pytest.raises(InputError, match="entry 1 with another label"):
        read(text, "export.json")
    assert list(read(text, "export.json", label_separator="|").values()) == [{"cat", "dog"}, {"cat", "dog", "fox"}]


def test_an_empty_annotation_contradicts_no_other_and_early_exports_have_completions():
    text = tasks([annotation("cat"), {"result": []}], [{"result": []}, annotation("dog")])
    table = label_studio_csv(["0.jpg", "0.jpg", "1.jpg", "1.jpg"], ["cat", "", "", "dog"])
    for found in (read(text, "a.json"), read(text.replace("annotations", "completions"), "a.json"), read(None, table)):
        assert found == {"0.jpg": "cat", "1.jpg": "dog"}


def test_json_min_is_a_table():
    write("a.jpg", "b.jpg")
    rows = [{"image": "a.jpg", "choice": {"choices": ["cat", "dog"]}}, {"image": "b.jpg", "choice": "cat"}]
    text = json.dumps([row | {"id": 1, "annotator": 1, "annotation_id": 1, "site": "x"} for row in rows])
    assert read(text, "export.json") == {"a.jpg": {"cat", "dog"}, "b.jpg": {"cat"}}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"images": []}', "isn't a list of objects"),
        ("a.json", '[{"image": ', "isn't valid JSON"),
        ("a.json", '[{"data": {}, "annotations": [1]}]', "entry 1 has a damaged annotation"),
        ("a.xml", "<annotations><track/></annotations>", "CVAT for images"),
        ("a.xml", "<annotations>", "isn't valid XML"),
    ],
)
def test_other_json_and_xml_is_refused(name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text, name)


@pytest.mark.parametrize("source", ["zip", "zip/export/annotations.xml"])
def test_cvats_tags_are_labels_and_its_subsets_are_splits(source):
    images = {"Train/1.jpg": ["cat"], "Validation/1.jpg": ["dog", "cat"], "default/1.jpg": []}
    write(*(files := [f"zip/export/images/{name}" for name in images]))
    elements = "".join(
        f'<image id="0" name="1.jpg" subset="{name.split("/")[0]}"><box label="wheel"/>'
        + "".join(f'<tag label="{tag}" source="manual"/>' for tag in tags)
        + "</image>"
        for name, tags in images.items()
    )
    Path("zip/export/annotations.xml").write_text(f"<annotations><version>1.1</version>{elements}</annotations>")
    assert read(None, source) == dict(zip(files, [{"cat"}, {"cat", "dog"}, None], strict=True))
    assert parts(source) == {"train": 2, "val": 1}


def groups(source, **options):
    """The stems of the images that share each group."""
    found = {}
    for split in catalog_of(source, table=Table(**options)).parts.values():
        for path, group in zip(split.store.all_names(), split.column("groups").tolist(), strict=True):
            found.setdefault(group, set()).add(Path(path).stem)
    return sorted(sorted(stems) for group, stems in found.items() if group)


def test_cvats_frames_have_no_extension_and_those_of_one_video_are_a_group():
    tasks_of = {"frame_000000": 1, "frame_000001": 1, "frame_000000_1": 2, "a.jpg": 3}
    write(*(files := [f"x/images/default/{name}" + ".PNG" * ("." not in name) for name in tasks_of]))
    elements = (
        f'<image name="{k}" subset="default" task_id="{v}"><tag label="c{v}"/></image>' for k, v in tasks_of.items()
    )
    Path("x/annotations.xml").write_text(f"<annotations>{''.join(elements)}</annotations>")
    assert read(None, "x") == dict(zip(files, ["c1", "c1", "c2", "c3"], strict=True))
    assert groups("x") == [["frame_000000", "frame_000001"], ["frame_000000_1"]]


def test_cvats_lists_number_the_classes_of_synsets_txt():
    write(*(files := ["photos/a.jpg", "photos/b c.jpg", "photos/d.jpg", "photos/e.jpg"]))
    Path("x").mkdir()
    Path("x/synsets.txt").write_text("red fox\ncat\n")
    Path("x/Train.txt").write_text('a.jpg 0\n"b c".jpg 1\nd.jpg \n')
    Path("x/notes.txt").write_text("Checked in 2024")
    expected = dict(zip(files, ["red fox", "cat", None], strict=False))
    assert read(None, "x/Train.txt", image_folder="photos") == read(None, "x", image_folder="photos") == expected
    shutil.move("photos", "x/images")
    Path("x/Test.txt").write_text("e.jpg 0 1")
    assert (read(None, "x")["x/images/e.jpg"], parts("x")) == ({"red fox", "cat"}, {"train": 3, "test": 1})
    with pytest.raises(InputError, match=r"class 2, but synsets\.txt has only 2 names"):
        read("e.jpg 2", "x/Test.txt")


def test_cvats_no_label_folder_is_no_class_unless_it_is_one_of_two():
    write(*(f"x/{name}/{n}.jpg" for name in ("cat", "dog", "no_label") for n in range(2)))
    assert list(read(None, "x").values()) == ["cat", "cat", "dog", "dog", None, None]
    shutil.rmtree("x/dog")
    assert catalog_of("x").classes == ["cat", "no_label"]


def test_roboflows_classes_are_matched_by_name_across_its_splits():
    write("zip/x/train/a.jpg", "zip/x/train/b.jpg", "zip/x/valid/c.jpg")
    Path("zip/x/train/_classes.csv").write_text("filename, Unlabeled, person, target\na.jpg, 0, 1, 1\nb.jpg, 1, 0, 0")
    Path("zip/x/valid/_classes.csv").write_text("filename, set, person, notes\nc.jpg, 1, 0, blurry")
    assert list(read(None, "zip").values()) == [{"person", "target"}, None, {"set"}]
    assert parts("zip") == {"train": 2, "val": 1}
    assert list(read(None, "zip/x/train/_classes.csv", label_column="person").values()) == ["1", "0"]


def test_roboflows_copies_of_a_photo_are_a_group():
    photos = ["cat/1", "cat/1", "cat/1", "dog/1", "dog/1", "dog/2", "Unlabeled/3"]
    write(*(paths := [f"x/train/{photo}_jpg.rf.{n:032x}.jpg" for n, photo in enumerate(photos)]))
    stems = [Path(path).stem for path in paths]
    assert (groups("x"), catalog_of("x").classes) == ([stems[:3], stems[3:5]], ["cat", "dog"])
    Path("a.csv").write_text("\n".join(["path,label", *(f"{path},{Path(path).parent.name}" for path in paths)]))
    assert (groups("a.csv"), groups("a.csv", group_column=0)) == (groups("x"), [])


@pytest.mark.parametrize("folders", [["", ""], ["cat/", "dog/"]])
def test_a_metadata_file_gives_groups_without_giving_labels(folders):
    rows = {f"{folders[n // 2]}{n}.jpg": patient for n, patient in enumerate("pqpq")}
    write(*(f"x/{name}" for name in rows))
    Path("x/metadata.csv").write_text("\n".join(["file_name,patient_id", *map(",".join, rows.items())]))
    assert groups("x") == [["0", "2"], ["1", "3"]]


def test_unused_labels_are_pointed_out(capsys):
    write("a.jpg")
    read("path,label,coarse_label,width\na.jpg,cat,pet,8")
    assert "are in 'label', and not in 'coarse_label'." in capsys.readouterr().err
    read(None, label_column="label")
    assert not capsys.readouterr().err
    catalog_of([{"img": Image.open("a.jpg").copy(), "fine_label": 3}])
    assert "Rename one of 'fine_label'" in capsys.readouterr().err


@pytest.mark.parametrize("wrap", [lambda label: label, lambda label: [label]])
def test_each_hugging_face_split_may_number_its_classes_in_its_own_way(wrap):
    datasets = pytest.importorskip("datasets")

    def part(*names):
        features = datasets.Features(image=datasets.Image(), label=wrap(datasets.ClassLabel(names=list(names))))
        cells = {"image": [Image.new("L", (8, 8))] * 3, "label": list(map(wrap, [0, 1, 1]))}
        return datasets.Dataset.from_dict(cells, features)

    catalog = catalog_of(datasets.DatasetDict(train=part("dog", "cat"), test=part("cat", "fox")))
    assert catalog.classes == ["dog", "cat", "fox"]
    assert [split.labels.tolist() for split in catalog.parts.values()] == [[0, 1, 1], [1, 2, 2]]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_hugging_face_images_in_an_archive_are_read(kind):
    datasets = pytest.importorskip("datasets")
    Path("cat").mkdir()
    Image.new("RGB", (8, 8), (1, 2, 3)).save("cat/1.png")
    archive = Path(shutil.make_archive("images", kind, base_dir="cat")).absolute()
    paths = [f"{kind}://cat/{n}.png::{archive}" for n in (1, 2)]
    source = datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())
    found, missing = catalog_of(source).parts["all"].store.read_all("")
    assert found[:, 0, 0].tolist() == [1, 2, 3]
    assert "2.png" in missing.reason


def test_a_published_hugging_face_datasets_other_labels_are_pointed_out(capsys):
    datasets = pytest.importorskip("datasets")
    cells = {"img": [Image.new("L", (8, 8))] * 2, "fine_label": ["cat", "oak"], "coarse_label": ["pet", "tree"]}
    source = datasets.Dataset.from_dict(cells)
    assert not catalog_of(source).classes
    assert "can name one of 'fine_label', 'coarse_label'" in capsys.readouterr().err
    assert catalog_of(source.class_encode_column("fine_label")).classes == ["cat", "oak"]
    assert "'fine_label' is taken as the label" in capsys.readouterr().err
    assert not catalog_of(source.to_iterable_dataset()).classes
    assert "Rename one of 'fine_label', 'coarse_label'" in capsys.readouterr().err
