"""Run the notebooks at full size in a temporary folder, and save them with their results."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def is_result(output: nbformat.NotebookNode) -> bool:
    """As opposed to a progress bar, a note or a warning."""
    if output.output_type == "stream":
        return output.name == "stdout" and "\r" not in output.text
    return output.output_type == "execute_result" or "image/png" in output.data


def save(notebook: nbformat.NotebookNode, path: Path) -> None:
    notebook.metadata.pop("widgets", None)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(is_result, cell.outputs))
    nbformat.write(notebook, path)


def main() -> None:
    for path in list(map(Path, sys.argv[1:])) or sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb")):
        print(f"Running {path.name}", flush=True)
        notebook = nbformat.read(path, as_version=4)
        with tempfile.TemporaryDirectory() as folder:
            NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": folder}}).execute()
        save(notebook, path)


if __name__ == "__main__":
    main()
