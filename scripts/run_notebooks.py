"""Run the notebooks at full size in a temporary folder, and save them with their results."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

for path in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb")):
    print(f"Running {path.name}", flush=True)
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": folder}}).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":  # progress bars and notes say nothing once they have passed
            cell.outputs = [
                out for out in cell.outputs if out.get("name") != "stderr" and "\r" not in out.get("text", "")
            ]
    nbformat.write(notebook, path)
