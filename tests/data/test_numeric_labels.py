"""A table whose only other column holds numbers."""

from pathlib import Path

import pytest
import torch

from ssl_framework.data import open_source
from ssl_framework.data.targets import Asked
from tests.scenes import write_prices


def table_with(title, name="prices.csv", spell="{:.0f}".format):
    table, prices = write_prices("all", 40, 10, spell)
    text = table.read_text().replace("label", title)
    table.unlink()
    Path("all", name).write_text(text)
    return Path("all", name), prices


@pytest.mark.parametrize(("title", "spell"), [("price", "${:,.0f}"), ("Weight (kg)", "{:.1f}"), ("lipid", "{:.0f}")])
def test_it_is_the_label_and_the_choice_is_printed(title, spell, capsys):
    table, prices = table_with(title, spell=spell.format)
    assert open_source(table, needs_labels=True, asked=Asked()).val.amounts.tolist() == prices[30:].tolist()
    assert f"taking {title!r} as the label" in capsys.readouterr().err


def test_it_is_taken_from_a_folders_metadata_and_as_the_labelled_set_of_a_run():
    table, prices = table_with("price", "metadata.csv")
    splits = open_source("all", needs_labels=True, asked=Asked())
    assert sorted(torch.cat([splits.train.amounts, splits.val.amounts]).tolist()) == sorted(prices)
    pool = torch.zeros(8, 3, 28, 28, dtype=torch.uint8)
    assert open_source(pool, labelled=table, asked=Asked()).targets.task == "regress"


@pytest.mark.parametrize("title", ["id", "imageID", "Unnamed: 0", "frame_no", "fold", "width"])
def test_bookkeeping_is_no_label(title, capsys):
    assert not open_source(table_with(title)[0], needs_labels=True, asked=Asked()).has_labels
    assert f"can name one: {title!r}" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["house {}", "7", "{}"])
def test_text_a_constant_and_row_numbers_are_no_labels(form):
    cells = map(form.format, range(40))
    assert not open_source(table_with("x", spell=lambda _: next(cells))[0], needs_labels=True, asked=Asked()).has_labels


def test_a_source_to_pretrain_on_stays_unlabelled():
    assert not open_source(table_with("price")[0], asked=Asked(needs_labels=False)).has_labels
