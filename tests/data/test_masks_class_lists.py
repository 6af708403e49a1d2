"""Lists of classes that have been through a spreadsheet."""

from pathlib import Path

import pytest

from ssl_framework.data.masks.class_lists import read_class_list
from ssl_framework.errors import InputError

TABLE = "name,r,g,b\nvoid,0,0,0\nroad,128,0,64\nred car,0,200,0\n"
NAMES, COLOURS = ["void", "road", "red car"], {0: 0, 0x800040: 1, 0x00C800: 2}


def read(name, text):
    Path(name).write_text(text)
    return read_class_list(Path(name))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("class_dict.csv", TABLE + "Total,128,200,64"),
        ("class_dict.csv", TABLE + "Grand Total,,,64"),
        ("class_dict.csv", TABLE.replace("red car", '"red\ncar"')),
        ("class_dict.csv", 'name,colour\nvoid,"(0, 0, 0)"\nroad,"rgb(128,0,64)"\nred car,[0 200 0]\nTotal,3'),
        ("labelmap.txt", "# label:color_rgb:parts:actions;;\nvoid:0;0;0::\nroad:128;0;64::\n;;\nred car:0;200;0::"),
        ("labelmap.txt", '"# label","",""\n"void:0","0","0::"\n"road:128","0","64::"\n"red car:0","200","0::"'),
        ("labelmap.txt", 'sep=,\nvoid,"0,0,0",,\nroad,"128,0,64",,\nred car,"0,200,0",,'),
        ("labelmap.txt", '"void:0,0,0::"\n"road:128,0,64::"\n"red car:0,200,0::"'),
        ("labelmap.txt", "void:0\t0.0\t0::\nroad:128\t0.0\t64::\nred car:0\t200.0\t0::"),
        ("label_colors.txt", "0,0,0,void\n128,0,64,road\n0,200,0,red car"),
    ],
)
def test_names_and_colours_survive_a_spreadsheet(name, text):
    found = read(name, text)
    assert (found.classes, found.colours) == (NAMES, COLOURS)


@pytest.mark.parametrize(
    ("name", "text", "classes"),
    [
        ("class_dict.csv", TABLE + "total,9,9,9", [*NAMES, "total"]),
        ("classes.csv", "id,name\n0,paper\n1,date\n2,shop\n3,total", ["paper", "date", "shop", "total"]),
        ("classes.csv", "id,name\n0,paper\n1,date\nTotal,2", ["paper", "date"]),
        ("classes.txt", '12" pipe;\n"bolt, long";\ntotal;', ['12" pipe', "bolt, long", "total"]),
    ],
)
def test_a_class_may_be_called_total(name, text, classes):
    assert read(name, text).classes == classes


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("labelmap.txt", "void:0,0E+00,0::\nroad:128,6.4E+01,0::", "no colour in the line 'void:0,0E"),
        ("label_colors.txt", "0 0 0 void\n128 64 road", "'128 64 road'. Write it as R G B name"),
        ("class_dict.csv", TABLE.replace("128", "#DIV/0!"), "has the class 'road #DIV/0!"),
    ],
)
def test_a_damaged_colour_is_named(name, text, message):
    with pytest.raises(InputError, match=message):
        read(name, text)
