from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from ssl_framework import InputError
from ssl_framework.data import catalog_of, open_source
from ssl_framework.data.sources.text import decode

CLEAN = "path,label,split\nim/1.png,cat,train\nim/2.png,dög,train\nim/é 3.png,,train\nim/4.png,cat,val\n"


@pytest.fixture(autouse=True)
def images(isolated):
    Path("set/im").mkdir(parents=True)
    for name in ("1", "2", "é 3", "4"):
        Image.new("RGB", (8, 8)).save(f"set/im/{name}.png")


def read(content, name="list.csv"):
    Path("set", name).write_bytes(content if isinstance(content, bytes) else content.encode())
    catalog = catalog_of(f"set/{name}")
    names = [*catalog.classes, None]
    return [
        (str(Path(split.images.name(n)).relative_to(Path.cwd() / "set")), names[split.labels[n]], part)
        for part, split in catalog.parts.items()
        for n in range(len(split))
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("path,label,split", "File Name, CLASS ,Split").replace("val", "Validation"),
        CLEAN.replace("\n", "\n\n,,\n"),
        "Pets, spring 2024;;\n\n" + CLEAN.replace(",", ";"),
        "Images\n" + CLEAN,
        CLEAN.replace("/", "\\"),
        CLEAN.replace(",", ", ").replace("\n", ",,\n"),
        CLEAN.replace("im/1.png,cat", '"./im/1.png","cat "').replace(",,", ",NA,"),
        CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}").replace("ö", "o\N{COMBINING DIAERESIS}"),
        CLEAN.partition("\n")[2],
        CLEAN + "# once more\n" + CLEAN,
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    ],
)
def test_it_reads_the_same_however_it_was_saved(content):
    assert read(content) == [
        ("im/1.png", "cat", "train"),
        ("im/2.png", "dög", "train"),
        ("im/é 3.png", None, "train"),
        ("im/4.png", "cat", "val"),
    ]


def test_rows_without_a_label_train_and_classes_match_across_splits():
    read(CLEAN)
    splits = open_source("set/list.csv")
    assert (splits.classes, splits.train.labels.tolist(), splits.val.labels.tolist()) == (
        ["cat", "dög"],
        [0, 1, -1],
        [0],
    )


def test_numbers_as_pandas_writes_them_keep_their_order():
    read("path,label\nim/1.png,10.0\nim/2.png,2.0\nim/4.png,-1")
    catalog = catalog_of("set/list.csv")
    assert (catalog.classes, catalog.parts["all"].labels.tolist()) == (["2", "10"], [1, 0, -1])


def test_a_bare_list_of_paths():
    assert read("im/2.png\nim/1.png\n", "list.txt") == [("im/2.png", None, "all"), ("im/1.png", None, "all")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column of images"),
        ("id,score\n7,8\n", "no column of images"),
        ("path,label\n", "lists no images"),
        (CLEAN.replace("dög", "dog, small"), "line 3 has more cells"),
        (CLEAN.replace("val", "fold 1"), "line 5 has the split 'fold 1'"),
        (CLEAN + "im/1.png,cat,val\n", "line 6 lists the image of line 2"),
        (CLEAN + "Total,4,\n", "line 6: 'Total' isn't the path"),
        (CLEAN + ",cat,train\n", "line 6: '' isn't the path"),
        (CLEAN.replace("dög", '"dög'), "line 3 has a line break"),
        (b"PK\3\4\0\0x", "isn't plain text"),
    ],
)
def test_what_is_ambiguous_names_its_line(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_paths_that_count_from_elsewhere_are_refused_at_once():
    with pytest.raises(InputError, match=r"set/other/im/\S+.*No such file.*image_folder"):
        read(CLEAN.replace("im/", "other/im/"))


@given(
    st.lists(st.text(st.characters(categories=["L", "N", "Sc", "So"]), min_size=1, max_size=9), min_size=1, max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
@example(["猫", "b"], "utf-8")
@example(["β-cell", "€5", "naïve™", "№5"], "utf-8")
@example(["charset=cp1252", "é"], "utf-8")
@settings(max_examples=300)
def test_unicode_is_never_taken_for_another_encoding(tmp_path_factory, names, encoding):
    text, file = (
        "path,label\n" + "".join(f"{name}/{name}{n}.png,{name}\n" for n, name in enumerate(names)),
        tmp_path_factory.mktemp("m"),
    )
    (file / "m.csv").write_bytes(text.encode(encoding))
    assert decode(file / "m.csv") == text
