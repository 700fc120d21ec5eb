"""Opens a run folder, be it live, finished, crashed or recorded. Reading never changes it."""

import math
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd
import pyarrow as pa
import pyarrow.json

from rlvr_kit.errors import InputError
from rlvr_kit.runs import files
from rlvr_kit.runs.pass_rates import pass_rates
from rlvr_kit.runs.statistics import EVAL_COLUMNS, evaluation_table, step_figures
from rlvr_kit.tasks.task import Task

# Stated, or Arrow would read an answer such as 2024-01-05 as a date.
ROLLOUT_SCHEMA = pa.schema(
    {"step": pa.int64(), "group": pa.int64()}
    | dict.fromkeys(["task_id", "completion", "answer"], pa.string())
    | {"score": pa.float64(), "correct": pa.bool_(), "reason": pa.string(), "detail": pa.string()}
    | {"truncated": pa.bool_(), "length": pa.int64(), "reward": pa.float64(), "advantage": pa.float64()}
)


class Run:
    """A run as it stood when it was opened. Call `load_run` again to see a live run's later steps."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        header = files.read_header(self.path)
        self.settings: dict[str, Any] = header["settings"]
        self.versions: dict[str, str] = header["versions"]
        self.fingerprints: dict[str, str] = header["fingerprints"]
        self.finished: bool = header.get("finished", False)
        self._evals = files.read_log(self.path / files.EVALS)
        steps = files.read_log(self.path / files.STEPS)
        self.steps: pd.DataFrame = (
            pd.DataFrame(steps).apply(pd.to_numeric) if steps else step_figures(_no_rollouts())
        )
        """A row a step."""
        self.evals = pd.DataFrame(self._evals, columns=EVAL_COLUMNS)
        """A row for each held-out evaluation and way of decoding, with counts and a 95% interval."""

    @cached_property
    def tasks(self) -> dict[str, Task]:
        """The tasks that the run used, by id."""
        rows = files.read_log(self.path / files.TASKS)
        return {
            row["id"]: Task(row["prompt"], row["reference"], row["kind"], difficulty=row.get("difficulty"))
            for row in rows
        }

    @cached_property
    def rollouts(self) -> pd.DataFrame:
        """A row for each completion that training generated, with its prompt and reference."""
        rollouts = _read_rollouts(self.path / files.ROLLOUTS)
        finished = rollouts[rollouts.step.isin(self.steps.step)]
        return self._with_tasks(finished.reset_index(drop=True))

    @cached_property
    def eval_rollouts(self) -> pd.DataFrame:
        """A row for each held-out completion."""
        rows = [
            {"step": e["step"], "decoding": e["decoding"], **row}
            for e in self._evals
            for row in e.get("rollouts", ())
        ]
        return self._with_tasks(pd.DataFrame(rows) if rows else _no_rollouts().assign(decoding=""))

    @cached_property
    def probes(self) -> pd.DataFrame:
        """A row for each probe, before training (step 0) and after."""
        rows = files.read_log(self.path / files.PROBES)
        return pd.DataFrame(rows, columns=None if rows else ["step", "probe", "value", "items"])

    @cached_property
    def pass_rates(self) -> pd.DataFrame:
        """A row a group: its prompt's pass rate, and whether the curriculum had then retired it."""
        curriculum = self.settings.get("curriculum")
        return pass_rates(self.rollouts, curriculum["retire_after"] if curriculum else math.inf)

    def by_kind(self) -> dict[str, Self]:
        """The run as each kind of task saw it, less the trainer's own figures such as the loss."""
        parts = {kind: copy(self) for kind in sorted({task.kind for task in self.tasks.values()})}
        for kind, part in parts.items():
            part.rollouts = self.rollouts[self.rollouts.kind == kind].reset_index(drop=True)
            part.eval_rollouts = self.eval_rollouts[self.eval_rollouts.kind == kind].reset_index(drop=True)
            part.steps, part.evals = step_figures(part.rollouts), evaluation_table(part.eval_rollouts)
        return parts

    @property
    def model_path(self) -> Path | None:
        """The folder of the trained model, if it was saved."""
        return folder if (folder := self.path / files.MODEL).is_dir() else None

    def _with_tasks(self, rollouts: pd.DataFrame) -> pd.DataFrame:
        positions, ids = pd.factorize(rollouts.task_id)
        if missing := set(ids) - self.tasks.keys():
            raise InputError(
                f"{self.path / files.TASKS} is damaged: it lacks {len(missing):,} of the run's tasks."
            )
        # As objects, so that each prompt is stored once and references keep their types.
        tasks = [(task.text, task.reference, task.kind) for task in map(self.tasks.__getitem__, ids)]
        columns = pd.DataFrame(tasks, columns=["prompt", "reference", "kind"], dtype=object)
        return rollouts.join(columns.take(positions).set_axis(rollouts.index))

    def __repr__(self) -> str:
        return f"<Run {self.path.name}: {len(self.steps):,} steps>"


def load_run(path: str | Path) -> Run:
    """Open the run in a folder."""
    return Run(path)


def _no_rollouts() -> pd.DataFrame:
    return ROLLOUT_SCHEMA.empty_table().to_pandas()


def _read_rollouts(path: Path) -> pd.DataFrame:
    if not (content := files.whole_lines(path)):
        return _no_rollouts()
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(content),
            parse_options=pyarrow.json.ParseOptions(explicit_schema=ROLLOUT_SCHEMA),
        )
    except pa.ArrowInvalid:
        # Arrow is far faster, but takes no row over 1 MB, and cannot name a damaged line.
        return pd.DataFrame(files.read_log(path))
    if "rewind" in table.column_names:
        # A row stands unless a later rewind goes to an earlier step.
        rewinds = table["rewind"].to_pandas().fillna(float("inf"))
        stands = table["step"].to_pandas() <= rewinds[::-1].cummin()[::-1]
        table = table.filter(stands.to_numpy()).drop_columns("rewind")
    return table.to_pandas()
