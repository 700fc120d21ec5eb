import json
import os
import re

import pytest
from run_notebooks import NOTEBOOKS, execute

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_it_runs_in_a_real_kernel(path, monkeypatch):
    monkeypatch.setenv("RLVR_KIT_STEPS", "2")
    cells = [cell for cell in execute(path).cells if cell.cell_type == "code"]
    assert all(cell.execution_count for cell in cells)
    assert "The live figure stopped" not in json.dumps(cells)


@pytest.mark.skipif(not os.environ.get("CI"), reason="outside CI the notebooks hold a reader's own work")
@each_notebook
def test_it_is_saved_with_outputs_and_without_widget_state_or_local_paths(path):
    text = path.read_text(encoding="utf-8")
    notebook = json.loads(text)
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert "widgets" not in notebook["metadata"]
    assert not re.search(r"[\s\"'(]/(home|Users|root|work|tmp)/", text)
