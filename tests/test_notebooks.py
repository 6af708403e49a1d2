"""Each notebook runs in a real kernel, with smaller values after its cell of parameters."""

from pathlib import Path

import pytest

from tests.helpers import TEACHER

nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
SMALLER = "EPOCHS = SUPERVISED_EPOCHS = 1; SHARE = 5; IMAGES = SAMPLE = 256; FEW = 100"
SMALLER += f"; MINUTES = None; ENCODER = {TEACHER!r}; ENCODERS = [ENCODER] * 2"

# A fifth of the bundled sample, since encoding all of it would take most of the time.
FEWER_IMAGES = """
import dataclasses, gc
gc.disable()
from ssl_framework import methods
from ssl_framework.data.sources.datasets import DATASETS
gc.freeze()
gc.enable()
sample = DATASETS["fashion-mnist-sample"](None)
fifths = {name: part.sample(len(part) // 5) for name, part in sample.parts.items()}
DATASETS["fashion-mnist-sample"] = lambda root, fewer=dataclasses.replace(sample, parts=fifths): fewer
del dataclasses, gc, methods, DATASETS, sample, fifths
"""


def pictures(notebook):
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum(("image/png" in data) + data.get("text/html", "").count("<img") for data in shown)


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_draws_as_many_pictures_as_it_was_saved_with(path, tmp_path):
    if "onnx" in path.stem:
        pytest.importorskip("onnxruntime")
    notebook = nbformat.read(path, as_version=4)
    saved, cells = pictures(notebook), [nbformat.v4.new_code_cell(FEWER_IMAGES)]
    for cell in notebook.cells:
        cells.append(cell)
        if "parameters" in cell.metadata.get("tags", ()):
            cells.append(nbformat.v4.new_code_cell(SMALLER))
        if cell.source.startswith(("class ", "@register_backbone")):  # as someone who edits it would
            cells.append(nbformat.v4.new_code_cell(cell.source))
    notebook.cells = cells
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert pictures(notebook) >= saved > 0
