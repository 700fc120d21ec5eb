"""`rlvr-kit bundle`: one folder with all that a class needs in a room without internet."""

import csv
import io
import platform
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from rlvr_kit import __version__
from rlvr_kit.course.lab import RECORD, copy_notebooks
from rlvr_kit.errors import InputError
from rlvr_kit.resources import CHECKOUT, SMALL_MODEL

WHEEL = f"rlvr_kit-{__version__}-py3-none-any.whl"
MODEL_FILES = """config.json generation_config.json model.safetensors merges.txt vocab.json tokenizer.json
    tokenizer_config.json special_tokens_map.json"""
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
INSTRUCTIONS = """rlvr-kit {version}, for {system}

Install that version of Python first. Copy this whole folder to your own disk, open a terminal (on Windows,
PowerShell) in it, and run:

    {python} -m venv .venv
    {scripts}python -m pip install {source}{wheel}
    cd notebooks
    {up}{scripts}rlvr-kit check
    {up}{scripts}rlvr-kit lab

Next time, only `cd notebooks` and the last line. The notebooks find the model in the folder beside them:
it is {model}, by Hugging Face, under the Apache 2.0 licence.
"""


def build_bundle(folder: Path, dependencies: bool = True) -> None:
    """Run on another system or Python with the same folder, it adds the wheels for that one."""
    notebooks = folder / "notebooks"
    if folder.is_dir() and any(folder.iterdir()) and not (notebooks / RECORD).exists():
        raise InputError(f"{folder} holds other files. Name a new folder, or an earlier bundle.")
    copy_notebooks(notebooks)
    python = "{}.{}".format(*sys.version_info)
    system = f"{sysconfig.get_platform()}-python{python}"
    try:
        if CHECKOUT:
            _pip("wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
        else:
            _repack(folder / WHEEL)
        # transformers takes a folder of the model's name before the hub, so the notebooks need no change.
        _copy_model(notebooks / SMALL_MODEL)
        if dependencies:
            _download_dependencies(folder / WHEEL, folder / "wheels" / system)
        windows = platform.system() == "Windows"
        text = INSTRUCTIONS.format(
            version=__version__,
            system=system,
            python=f"py -{python}" if windows else f"python{python}",
            scripts=".venv\\Scripts\\" if windows else ".venv/bin/",
            up="..\\" if windows else "../",
            source=f"--no-index --find-links wheels/{system} " if dependencies else "",
            wheel=WHEEL,
            model=SMALL_MODEL,
        )
        (readme := folder / f"README-{system}.txt").write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(
            f"The bundle is not complete: {error}\nThe same command goes on from here."
        ) from None
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"The bundle is in {folder} ({size / 1e6:,.0f} MB). Students follow {readme.name}.")


def _repack(wheel: Path) -> None:
    """Make the wheel again from its installed files, since the kit is on no package index."""
    kit = metadata.distribution("rlvr-kit")
    added_by_installer = (".pyc", "/INSTALLER", "/REQUESTED", "/direct_url.json", "/RECORD")
    rows = [row for row in csv.reader((kit.read_text("RECORD") or "").splitlines()) if row]
    shipped = [r for r in rows if r[0].startswith("rlvr_kit") and not r[0].endswith(added_by_installer)]
    record, listing = f"rlvr_kit-{kit.version}.dist-info/RECORD", io.StringIO()
    csv.writer(listing).writerows([*shipped, (record, "", "")])
    with ZipFile(wheel, "w", ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name, *_ in shipped:
            archive.write(str(kit.locate_file(name)), name)
        archive.writestr(record, listing.getvalue())


def _copy_model(target: Path) -> None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    target.mkdir(parents=True, exist_ok=True)
    for name in MODEL_FILES.split():
        cached = try_to_load_from_cache(SMALL_MODEL, name)
        shutil.copyfile(
            cached if isinstance(cached, str) else hf_hub_download(SMALL_MODEL, name), target / name
        )


def _download_dependencies(wheel: Path, target: Path) -> None:
    """Only for this system: with --platform, pip still picks dependencies by the machine that it runs on."""
    download = "download", "--only-binary=:all:", "--dest", target
    if not (installed := next(iter(metadata.distributions(name="torch")), None)):
        raise InputError("A bundle takes the release of torch that is installed here. Install torch first.")
    torch = f"torch=={installed.version.partition('+')[0]}"
    if platform.system() == "Linux":  # There, the usual build brings gigabytes of CUDA.
        torch += "+cpu"
        try:
            _pip(*download, "--no-deps", torch)
        except OSError:
            _pip(*download, "--no-deps", torch, "--index-url", CPU_TORCH_INDEX)
    print("Downloading the dependencies.", flush=True)
    _pip(*download, "--find-links", target, torch, wheel)
    (target / wheel.name).unlink(missing_ok=True)


def _pip(*arguments: str | Path) -> None:
    command = [sys.executable, "-m", "pip", *map(str, arguments), "--quiet"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise OSError(f"pip failed.\n{done.stderr[-1500:].strip()}")
