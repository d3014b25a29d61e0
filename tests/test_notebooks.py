"""Executes the notebooks, which assert their own claims.

To store fresh outputs in them, run `python -m tests.test_notebooks [NOTEBOOK ...]`.
"""

import os
import re
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    client = nbclient.NotebookClient(notebook, timeout=1200, record_timing=False)
    client.execute(env=os.environ | {"PYTHONPATH": str(ROOT)})
    return notebook


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def has_plot(notebook):
    return any("image/png" in output.get("data", ()) for output in outputs(notebook))


def marked(path):
    needs = {"import torch": pytest.mark.torch, "from_pretrained": pytest.mark.hub}
    marks = [mark for text, mark in needs.items() if text in path.read_text("utf-8")]
    return pytest.param(path, marks=marks, id=path.stem)


@pytest.mark.notebook
@pytest.mark.parametrize("path", [marked(path) for path in NOTEBOOKS])
def test_runs(path):
    assert has_plot(execute(path))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_outputs_are_small_and_free_of_paths(path):
    notebook = nbformat.read(path, as_version=4)
    assert has_plot(notebook)
    assert path.stat().st_size < 300_000
    for output in outputs(notebook):
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        assert not re.search(r"(?<![\w*])/\w+/", text)


def refresh(path):
    notebook = execute(path)
    for cell in notebook.cells:
        if cell.cell_type == "code":  # Progress goes to stderr.
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sys.argv[1:] or NOTEBOOKS:
        refresh(path)
