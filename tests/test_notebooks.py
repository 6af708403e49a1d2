"""Each notebook runs in a real kernel, with smaller values after its cell of parameters."""

from pathlib import Path

import pytest

from tests.commands import started_python
from tests.helpers import TEACHER

nbclient, nbformat, jupyter_client, psutil = map(
    pytest.importorskip, ("nbclient", "nbformat", "jupyter_client", "psutil")
)

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
SMALLER = "EPOCHS = SUPERVISED_EPOCHS = 1; SHARE = 5; IMAGES = 256; FEW = SAMPLE = 100"
SMALLER += f"; MINUTES = None; ENCODER = {TEACHER!r}; ENCODERS = [ENCODER] * 2"

# A tenth of the bundled sample, since encoding all of it would take most of the time.
FEWER_IMAGES = """
import dataclasses, gc
gc.disable()
from ssl_framework import methods
from ssl_framework.data.sources.datasets import DATASETS
gc.freeze()
gc.enable()
sample = DATASETS["fashion-mnist-sample"](None)
tenths = {name: part.sample(len(part) // 10) for name, part in sample.parts.items()}
DATASETS["fashion-mnist-sample"] = lambda root, fewer=dataclasses.replace(sample, parts=tenths): fewer
del dataclasses, gc, methods, DATASETS, sample, tenths
"""


class Attached(jupyter_client.AsyncKernelManager):
    """Manages a kernel that is already running as `process`."""

    has_kernel, process = True, None

    async def _async_is_alive(self):
        return self.process.status() != psutil.STATUS_ZOMBIE


def run_with_torch_imported(notebook):
    manager = Attached(connection_file=str(Path("kernel.json").absolute()))
    manager.write_connection_file()
    with started_python("-m", "ipykernel_launcher", "-f", manager.connection_file) as kernel:
        manager.process, client = psutil.Process(kernel.pid), nbclient.NotebookClient(notebook, km=manager)
        try:
            client.execute()
        finally:
            client.kc.stop_channels()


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
    if path == NOTEBOOKS[0]:  # some libraries look for a kernel when they are imported, so one starts as a user's does
        nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    else:
        run_with_torch_imported(notebook)
    assert pictures(notebook) >= saved > 0
