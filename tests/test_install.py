"""The wheel, and the commands that a class starts with: lab, check and bundle."""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
from hatchling.builders.wheel import WheelBuilder

import rlvr_kit as rk
from rlvr_kit.cli import main
from rlvr_kit.course import bundle, lab, machine
from rlvr_kit.resources import SMALL_MODEL

ROOT = Path(__file__).parents[1]
WEIGHTS = {"model", "checkpoints"}
STRAYS = [
    "notebooks/runs/first/run.json",
    "notebooks/.ipynb_checkpoints/01_first_run-checkpoint.ipynb",
    "notebooks/Untitled.ipynb",
    "data/runs/format/checkpoints/checkpoint-1/optimizer.pt",
    "data/runs/format/model/model.safetensors",
    "data/runs/format/.lock",
]


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def texts(folder):
    return {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.ipynb")}


def run_python(*arguments, cwd, **variables):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | {k: str(v) for k, v in variables.items()}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("rlvr_kit", "data"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", *WEIGHTS))
    for name in STRAYS:
        write(source / name)
    for path in lab.originals():
        shutil.copy(path, source / "notebooks")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return Path(next(WheelBuilder(str(source)).build(versions=["standard"])))


@pytest.fixture
def hub_cache(tmp_path):
    """A cache in the hub's layout, in which each of the model's files holds its own name."""
    repository = tmp_path / "cache" / f"models--{SMALL_MODEL.replace('/', '--')}"
    write(repository / "refs" / "main", "0" * 40)
    for name in bundle.MODEL_FILES.split():
        write(repository / "snapshots" / ("0" * 40) / name, name)
    return repository.parent


def test_the_wheel_holds_the_notebooks_and_the_data_and_no_strays(wheel):
    names = set(ZipFile(wheel).namelist())
    data = [path for path in (ROOT / "data").rglob("*.json*") if not WEIGHTS & set(path.parts)]
    wanted = {f"rlvr_kit/{path.relative_to(ROOT).as_posix()}" for path in (*lab.originals(), *data)}
    assert {"rlvr_kit/py.typed", "rlvr_kit/runs/run.py", *wanted} <= names
    assert not {f"rlvr_kit/{name}" for name in STRAYS} & names
    assert wheel.name == bundle.WHEEL


def test_an_installed_kit_bundles_its_own_wheel_with_the_notebooks_and_the_model(wheel, hub_cache, tmp_path):
    site = tmp_path / "site"
    run_python(
        "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "-t", site, wheel, cwd=tmp_path
    )
    command = "-m", "rlvr_kit", "bundle", "class", "--no-dependencies"
    run_python(*command, cwd=tmp_path, PYTHONPATH=site, HF_HUB_CACHE=hub_cache)
    built, repacked = ZipFile(wheel), ZipFile(tmp_path / "class" / wheel.name)
    assert sorted(repacked.namelist()) == sorted(built.namelist())
    for name in built.namelist():
        assert sorted(repacked.read(name).splitlines()) == sorted(built.read(name).splitlines())
    notebooks = tmp_path / "class" / "notebooks"
    assert texts(notebooks) == texts(site / "rlvr_kit" / "notebooks") != {}
    weights = notebooks / SMALL_MODEL / "model.safetensors"
    assert weights.read_bytes() == b"model.safetensors"
    assert not weights.is_symlink()
    assert wheel.name in next((tmp_path / "class").glob("README-*.txt")).read_text(encoding="utf-8")


def test_a_bundle_refuses_a_folder_of_other_files(tmp_path, capsys):
    write(tmp_path / "thesis.txt")
    assert main(["bundle", str(tmp_path)]) == 2
    assert "holds other files" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_an_unfinished_bundle_says_why_and_has_no_instructions(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bundle, "CHECKOUT", tmp_path / "gone")
    assert main(["bundle", str(tmp_path / "class")]) == 2
    assert "not complete: pip failed" in capsys.readouterr().err
    assert not list(tmp_path.glob("class/README*"))


@pytest.mark.parametrize(("system", "cpu_build"), [("Linux", True), ("Windows", False), ("Darwin", False)])
def test_a_bundle_takes_a_torch_without_cuda(tmp_path, monkeypatch, system, cpu_build):
    calls = []

    def pip(*arguments):
        calls.append(arguments)
        if "--no-deps" in arguments and "--index-url" not in arguments:
            raise OSError("The usual index has no such build.")

    monkeypatch.setattr(bundle, "_pip", pip)
    monkeypatch.setattr(bundle.platform, "system", lambda: system)
    bundle._download_dependencies(tmp_path / bundle.WHEEL, tmp_path / "wheels")
    assert re.fullmatch(r"torch==[\d.]+" + r"\+cpu" * cpu_build, calls[-1][-2])
    assert any(bundle.CPU_TORCH_INDEX in call for call in calls) == cpu_build


def test_an_upgrade_renews_untouched_notebooks_and_never_an_edited_one(tmp_path, monkeypatch, capsys):
    shipped, mine = tmp_path / "shipped", tmp_path / "내 노트"
    monkeypatch.setattr(lab, "NOTEBOOKS", shipped)

    def release(version):
        for name in ("01_a", "02_b", "03_c"):
            write(shipped / f"{name}.ipynb", f"{name} {version}")
        lab.copy_notebooks(mine)

    release(1)
    write(mine / "02_b.ipynb", "my work")
    (mine / "03_c.ipynb").unlink()
    release(1)
    assert texts(mine) == {"01_a.ipynb": "01_a 1", "02_b.ipynb": "my work", "03_c.ipynb": "03_c 1"}
    assert not capsys.readouterr().out

    release(2)
    (beside,) = mine.glob("02_b.new-*")
    assert beside.name in capsys.readouterr().out
    assert texts(mine) == {
        "01_a.ipynb": "01_a 2",
        "02_b.ipynb": "my work",
        beside.name: "02_b 2",
        "03_c.ipynb": "03_c 2",
    }

    write(beside, "more of my work")
    (mine / lab.RECORD).write_bytes(b"\xff damaged")
    before = texts(mine)
    release(2)
    assert texts(mine) == before


@pytest.fixture
def launches(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr("jupyterlab.labapp.LabApp.launch_instance", calls.append)
    monkeypatch.chdir(tmp_path)
    return calls


@pytest.mark.parametrize(
    ("checkout", "folder", "opened"),
    [(ROOT, [], ROOT / "notebooks"), (None, [], lab.DEFAULT_FOLDER), (ROOT, ["mine"], "mine")],
)
def test_lab_opens_the_right_folder(launches, monkeypatch, checkout, folder, opened):
    monkeypatch.setattr(lab, "CHECKOUT", checkout)
    assert main(["lab", *folder, "--port", "8890"]) == 0
    assert f"--ServerApp.root_dir={Path(opened).resolve()}" in launches[0]
    assert launches[0][-2:] == ["--port", "8890"]
    assert Path(opened, "01_first_run.ipynb").exists()
    assert not (ROOT / "notebooks" / lab.RECORD).exists()


def test_lab_inside_a_copy_opens_that_copy_and_refuses_a_file(launches, tmp_path, capsys):
    assert main(["lab", "."]) == main(["lab"]) == 0
    assert launches[0] == launches[1]
    assert main(["lab", "01_first_run.ipynb"]) == 2
    assert "Name another folder" in capsys.readouterr().err


def verdicts(report):
    return dict(re.findall(r"^(\d\d)_\S+ +(.*)$", report, re.MULTILINE))


def test_check_works_without_torch_a_model_or_a_sandbox(tmp_path):
    script = """
import sys
from rlvr_kit.cli import main
from rlvr_kit.verifiers.code import protections
sys.modules["torch"] = None
protections.sys = type("sys", (), {"platform": "win32"})
sys.exit(main(["check"]))"""
    report = run_python("-c", script, cwd=tmp_path, HF_HUB_CACHE=tmp_path / "cache")
    found = verdicts(report)
    assert len(found) == len(lab.originals())
    assert found["01"].startswith("stops where it trains: needs torch")
    assert (found["02"], found["04"]) == ("runs", "runs")
    assert "recorded results" in found["03"]
    assert "not downloaded yet" in report
    assert re.search(r"Training .*minute.*roughly", report)
    assert not list(tmp_path.iterdir())


@pytest.fixture
def roomy(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "MEMORY_GB", 0)
    monkeypatch.setattr(machine, "DISK_GB", 0)
    monkeypatch.setattr(machine, "_sandbox", lambda: True)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.chdir(tmp_path)


def test_check_trains_the_model_of_a_bundle_and_reports_a_damaged_one(roomy, tiny, tmp_path, capsys):
    model = shutil.copytree(tiny(), tmp_path / SMALL_MODEL)
    assert main(["check"]) == 0
    report = capsys.readouterr().out
    assert "by three real steps" in report
    assert set(verdicts(report).values()) == {"runs"}
    assert len(list(tmp_path.iterdir())) == 1

    write(model / "model.safetensors", "cut short")
    assert main(["check"]) == 0
    found = verdicts(capsys.readouterr().out)
    assert (found["01"], found["02"]) == ("stops where it trains: needs training to work", "runs")


@pytest.mark.parametrize(("limit", "need"), [("MEMORY_GB", "more memory"), ("DISK_GB", "more disk space")])
def test_check_names_what_is_too_small(roomy, monkeypatch, capsys, limit, need):
    monkeypatch.setattr(machine, limit, 10**9)
    assert main(["check"]) == 0
    assert verdicts(capsys.readouterr().out)["01"] == f"stops where it trains: needs {need}"


@pytest.mark.parametrize(
    ("arguments", "command"),
    [
        ([], ["rlvr_kit", "lab"]),
        (["--no-browser"], ["rlvr_kit", "lab", "--no-browser"]),
        (["bundle", "class"], ["rlvr_kit", "bundle", "class"]),
        (["test", "-k", "math"], ["pytest", "-k", "math"]),
    ],
)
def test_start_hands_its_arguments_on(monkeypatch, arguments, command):
    spec = importlib.util.spec_from_file_location("start", ROOT / "start.py")
    spec.loader.exec_module(start := importlib.util.module_from_spec(spec))
    calls, popen = [], subprocess.Popen
    monkeypatch.setattr(start, "set_up", lambda extras: None)
    monkeypatch.setattr(
        subprocess, "Popen", lambda call, **_: calls.append(call) or popen([sys.executable, "-c", "exit(3)"])
    )
    assert start.main(arguments) == 3
    assert start.main(["unheard-of"]) == 2
    assert [call[2:] for call in calls] == [command]


def test_the_api_page_has_every_public_name_and_its_links_exist():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `rk\.(\w+)", page, re.MULTILINE)) == set(rk.__all__)
    assert not [link for link in re.findall(r"\]\(([\w.-]+)", page) if not (ROOT / "docs" / link).exists()]


def test_the_benchmark_has_every_public_feature_and_times_those_that_are_picked(tmp_path):
    script = ROOT / "benchmarks" / "features.py"
    timed = {word for name in runpy.run_path(script)["FEATURES"] for word in re.findall(r"\w+", name)}
    wanted = {name for name in rk.__all__ if not name.endswith("Error")}
    assert {*wanted, "lab", "check", "bundle", "grade"} <= timed
    table = run_python(script, "FieldVerifier", cwd=tmp_path).splitlines()
    assert re.fullmatch(r"\| FieldVerifier \| 512 answers( \| [\d.]+( \(steep\))?){4} \|", table[-1])
    assert len(table) == 3
