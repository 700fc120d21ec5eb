"""Executes notebooks in a real kernel and saves their outputs, each with scripts/setup_cell.py copied in."""

import argparse
import base64
import io
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat.v4 import new_code_cell
from PIL import Image

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
SETUP = (ROOT / "scripts" / "setup_cell.py").read_text(encoding="utf-8").strip()
FOLDED = {"cellView": "form", "jupyter": {"source_hidden": True}, "tags": ["setup"]}
INSTALLED_BY_THE_CELL = """import sys, sysconfig, pathlib, rlvr_kit
added = pathlib.Path(sysconfig.get_path("purelib"))
assert added in pathlib.Path(rlvr_kit.__file__).parents, "the kit was already in that environment"
assert not [*added.glob("torch-*"), *added.glob("ipywidgets-*")], "torch or ipywidgets was replaced"
print(*sorted(path.stem for path in added.glob("*.dist-info")))"""


def synced(path):
    """The notebook, with the current set-up cell under its opening text."""
    notebook = nbformat.read(path, as_version=4)
    if not any("setup" in cell.metadata.get("tags", ()) for cell in notebook.cells):
        notebook.cells.insert(1, new_code_cell(metadata=FOLDED))
    next(cell for cell in notebook.cells if "setup" in cell.metadata.get("tags", ())).source = SETUP
    return notebook


def execute(notebook, python=sys.executable, uploads=()):
    """Run it in an empty folder, so that it can lean on nothing in the checkout and leaves nothing there."""
    options = {"store_widget_state": False, "record_timing": False, "coalesce_streams": True}
    with tempfile.TemporaryDirectory() as folder:
        for file in uploads:
            shutil.copy(file, folder)
        client = NotebookClient(notebook, timeout=900, resources={"metadata": {"path": folder}}, **options)
        client.create_kernel_manager().kernel_spec.argv[0] = str(python)
        client.execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            # Without a kernel a widget shows an error, in place of its static view.
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    return with_small_pictures(notebook)


def with_small_pictures(notebook):
    """With a palette, a plot takes a third of the space."""
    for data in (output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())):
        if "image/png" in data:
            picture = Image.open(io.BytesIO(base64.b64decode(data["image/png"]))).convert("RGB")
            picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(
                png := io.BytesIO(), "png"
            )
            data["image/png"] = base64.b64encode(png.getvalue()).decode()
    return notebook


def layer_over(python, folder):
    """Make an environment that sees `python`'s packages but not its editable ones, and never changes them."""
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    layer = Path(folder, "Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    ask = "import sysconfig; print(sysconfig.get_path('purelib'))"
    below, above = (
        subprocess.check_output([p, "-c", ask], encoding="utf-8").strip() for p in (python, layer)
    )
    Path(above, "below.pth").write_text(below, encoding="utf-8")
    return layer


def execute_from_wheel(notebook, python, wheel):
    """Run it as on Colab, with the wheel uploaded. Return what the set-up cell installed."""
    notebook.cells.append(new_code_cell(INSTALLED_BY_THE_CELL))
    with tempfile.TemporaryDirectory() as folder:
        return execute(notebook, layer_over(python, folder), [wheel]).cells[-1].outputs[0].text.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS, help="default: all")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--sync", action="store_true", help="only copy the set-up cell in, and run nothing")
    mode.add_argument("--python", help="build the wheel, and run in this Python's environment; saves nothing")
    options, failed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as dist:
        if options.python:
            subprocess.run(
                [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", dist, ROOT], check=True
            )
        for path in options.notebooks:
            started, notebook = time.perf_counter(), synced(path)
            try:
                if options.python:
                    result = "installed " + execute_from_wheel(
                        notebook, options.python, *Path(dist).iterdir()
                    )
                else:
                    nbformat.write(notebook if options.sync else execute(notebook), path)
                    result = "saved"
            except CellExecutionError as error:
                failed, result = True, f"FAILED\n{error}"
            print(f"{path.name}: {time.perf_counter() - started:.0f} s, {result}", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
