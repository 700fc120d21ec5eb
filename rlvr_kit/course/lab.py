"""`rlvr-kit lab`: gives the reader a folder of notebooks, never over their edits, and opens it."""

import shutil
from hashlib import sha256
from pathlib import Path

from rlvr_kit.errors import InputError
from rlvr_kit.resources import CHECKOUT, NOTEBOOKS

DEFAULT_FOLDER = "rlvr-kit-notebooks"
# The digest of each notebook that the folder was ever given, to tell an old copy from an edited one.
RECORD = ".rlvr-kit-notebooks"


def originals() -> list[Path]:
    return sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))


def copy_notebooks(folder: Path) -> None:
    """Add what is missing and update what is untouched. The update of an edited notebook goes beside it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        record = folder / RECORD
        given = record.read_text(encoding="utf-8", errors="replace").split() if record.exists() else []
        for original in originals():
            copy, digest = folder / original.name, _digest(original)
            if not copy.exists() or (digest not in given and _digest(copy) in given):
                shutil.copyfile(original, copy)
            elif digest not in given and _digest(copy) != digest:
                beside = copy.with_stem(f"{copy.stem}.new-{digest[:6]}")
                if not beside.exists():
                    shutil.copyfile(original, beside)
                print(f"Your {copy.name} is kept. This version's is {beside.name}.")
            if digest not in given:
                with record.open("a", encoding="utf-8") as file:
                    print(digest, file=file)
    except OSError as error:
        raise InputError(f"Cannot copy the notebooks into {folder}. Name another folder. ({error})") from None


def open_lab(folder: str | None, arguments: list[str]) -> None:
    """With no folder: this one if it holds copies, a checkout's own notebooks, or else DEFAULT_FOLDER."""
    from jupyterlab.labapp import LabApp

    usual = "." if Path(RECORD).exists() else NOTEBOOKS if CHECKOUT else DEFAULT_FOLDER
    home = Path(folder or usual).expanduser().resolve()
    if home != NOTEBOOKS.resolve():
        copy_notebooks(home)
    print(f"Your notebooks are in {home}.", flush=True)
    opening = [f"--ServerApp.root_dir={home}", f"--LabApp.default_url=/lab/tree/{originals()[0].name}"]
    # In a container, root is often the only user. The server still listens locally, behind a token.
    LabApp.launch_instance([*opening, *dict.fromkeys(["--allow-root", *arguments])])


def _digest(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()
