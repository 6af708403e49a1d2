"""Each notebook runs in a real kernel, with smaller values after its cell of parameters."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers import TEACHER

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
SMALLER = "EPOCHS = SUPERVISED_EPOCHS = 1; SHARE = 5; IMAGES = SAMPLE = 256; FEW = 100"
SMALLER += f"; MINUTES = 0.1; ENCODERS = [{TEACHER!r}] * 2"


def pictures(notebook):
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum(("image/png" in data) + data.get("text/html", "").count("<img") for data in shown)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_draws_as_many_pictures_as_it_was_saved_with(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    saved, cells = pictures(notebook), []
    for cell in notebook.cells:
        cells.append(cell)
        if "parameters" in cell.metadata.get("tags", ()):
            cells.append(nbformat.v4.new_code_cell(SMALLER))
        if cell.source.startswith(("class ", "@register_backbone")):  # as someone who edits it would
            cells.append(nbformat.v4.new_code_cell(cell.source))
    notebook.cells = cells
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert pictures(notebook) >= saved > 0
