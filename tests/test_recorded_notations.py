"""The recorded runs of notebook 07 agree with their script, and the notebook has the same verifiers."""

import ast
import runpy
from pathlib import Path

import nbformat
import pytest

import rlvr_kit as rk

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "scripts" / "record_notations.py"


def functions(source):
    return {node.name: ast.dump(node) for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}


def test_the_notebook_and_the_script_define_the_same_verifiers():
    cells = nbformat.read(ROOT / "notebooks" / "07_reading_zeros.ipynb", 4).cells
    taught = functions("\n".join(cell.source for cell in cells if cell.cell_type == "code"))
    recorded = functions(SCRIPT.read_text("utf-8"))
    assert (taught["strict"], taught["fair"]) == (recorded["strict"], recorded["fair"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["strict", "fair"])
def test_a_recorded_run_holds_its_verifiers_verdicts_on_the_generators_tasks(name, seed):
    script, tasks = runpy.run_path(str(SCRIPT)), rk.load_tasks("thousands")
    run = rk.load_run(script["RECORDED"] / f"{name}-{seed}")
    assert (run.settings["seed"], run.settings["verifier"], len(run.steps)) == (seed, name, 25)
    assert rk.regrade(run, script[name]).flips.empty
    assert set(run.rollouts.task_id) <= {task.id for task in tasks}
    assert "recorded" in repr(rk.ZeroReader(run))


@pytest.mark.parametrize("difficulty", range(1, 6))
def test_a_thousands_reference_is_the_sum_in_every_notation(difficulty):
    tasks = rk.load_tasks("thousands", difficulty=difficulty)
    for task in tasks:
        words = task.text.replace(",", "").replace(" thousand", "000").rstrip("?").split()
        assert sum(int(word) for word in words if word.isdigit()) == int(task.reference)
    assert len({("," in task.text, "thousand" in task.text) for task in tasks}) == 3
