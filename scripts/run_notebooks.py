"""Executes notebooks in a real kernel and saves their outputs.

python scripts/run_notebooks.py [NOTEBOOK ...]
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    options = {"store_widget_state": False, "record_timing": False, "coalesce_streams": True}
    # In a copy of the layout, so that what a notebook writes stays out of the checkout.
    with tempfile.TemporaryDirectory() as root:
        shutil.copytree(ROOT / "data", Path(root, "data"))
        folder = tempfile.mkdtemp(dir=root)
        NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}, **options).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            # Without a kernel a widget shows an error, in place of its static view.
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    return notebook


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        started = time.perf_counter()
        nbformat.write(execute(path), path)
        print(f"{path.name}: {time.perf_counter() - started:.0f} s", flush=True)
