"""Grades a file of completions, checks the verdicts that it expects, and can save the result as a run."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlvr_kit.errors import InputError
from rlvr_kit.runs.grading import check_references, grade
from rlvr_kit.runs.writer import RunWriter
from rlvr_kit.tasks.files import REFERENCE_COLUMNS, Row, find_column, read_rows, require_column
from rlvr_kit.tasks.loading import PROMPT_COLUMNS, reference_from
from rlvr_kit.tasks.task import NO_PROMPT, Task
from rlvr_kit.verifiers.base import Verifier

COMPLETION_COLUMNS = ("completion", "response")

TRUTH = {
    "true": True,
    "yes": True,
    "1": True,
    "1.0": True,
    "false": False,
    "no": False,
    "0": False,
    "0.0": False,
}
# The apostrophe that keeps an exported cell from being a spreadsheet formula.
FORMULA_GUARD = re.compile(r"^'(?=['\s]*[=+\-@]|'*[\t\r])")


@dataclass(frozen=True)
class GradedRow:
    number: int
    task: Task
    rollout: dict[str, Any]
    expected: bool | None
    """The file's `correct` column, where it has one."""


def grade_file(path: str | Path, verifier: Verifier) -> list[GradedRow]:
    rows = read_rows(path, COMPLETION_COLUMNS)
    cases = []
    for number, row in rows.items():
        try:
            cases.append(_read_case(row))
        except InputError as error:
            raise InputError(f"Row {number} of {path}: {error}") from None
    tasks, completions, truncated, expected = zip(*cases, strict=True)
    check_references(verifier, tasks, names=[f"row {number}" for number in rows])
    return list(map(GradedRow, rows, tasks, grade(verifier, tasks, completions, truncated), expected))


def save_as_run(graded: list[GradedRow], out: str | Path, settings: dict[str, Any]) -> None:
    """The run has one step. Answers to one prompt form a group; without a prompt, each stands alone."""
    groups: dict[str | int, int] = {}
    rollouts = []
    for row in graded:
        group = groups.setdefault(row.number if row.task.prompt == NO_PROMPT else row.task.id, len(groups))
        rollouts.append({"group": group, **row.rollout, "length": None, "reward": row.rollout["score"]})
    writer = RunWriter(out)
    try:
        writer.start(settings)
        writer.add_step(1, [row.task for row in graded], rollouts)
    finally:
        writer.close()


def _read_case(row: Row) -> tuple[Task, str, bool, bool | None]:
    if _truth(row, "escaped"):
        row = {
            name: FORMULA_GUARD.sub("", cell) if isinstance(cell, str) else cell for name, cell in row.items()
        }
    completion = require_column(row, COMPLETION_COLUMNS)
    if isinstance(completion, list) and completion and isinstance(completion[-1], dict):
        completion = completion[-1].get("content")  # Chat messages, as TRL logs them.
    if isinstance(completion, int | float):
        completion = json.dumps(completion)
    if not isinstance(completion, str | None):
        raise InputError(f"A completion is text, not {completion!r:.60}.")
    prompt = row[column] if (column := find_column(row, PROMPT_COLUMNS)) else None
    task = Task(
        prompt if prompt and str(prompt).strip() else NO_PROMPT,
        reference_from(require_column(row, REFERENCE_COLUMNS)),
    )
    return task, completion or "", bool(_truth(row, "truncated")), _truth(row, "correct")


def _truth(row: Row, name: str) -> bool | None:
    value = row[column] if (column := find_column(row, [name])) else None
    text = "" if value is None else str(value).strip().casefold()
    if text and text not in TRUTH:
        raise InputError(f"{name} must be true or false, not {value!r:.60}.")
    return TRUTH.get(text)
