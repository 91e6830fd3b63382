"""Execute a notebook in this interpreter and print what it shows: `python notebooks/run.py [NOTEBOOK]`."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def shown(path, folder):
    """Raises if a cell fails that is not tagged as failing."""
    notebook = nbformat.read(path, 4)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    NotebookClient(notebook, timeout=200, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    # A printed line may come in several outputs.
    texts = (output.get("text") or output.get("data", {}).get("text/plain", "") + "\n" for output in outputs)
    return "".join(texts).rstrip()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(shown(sys.argv[1] if sys.argv[1:] else Path(__file__).with_name("quick-start.ipynb"), scratch))
