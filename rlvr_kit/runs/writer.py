"""Writes a run folder. A step's row goes last, so a run stopped at any moment keeps every finished step."""

import math
import os
import platform
import tempfile
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from random import Random
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from rlvr_kit import __version__
from rlvr_kit.errors import InputError
from rlvr_kit.runs import files
from rlvr_kit.runs.statistics import evaluation_figures, step_figures
from rlvr_kit.tasks.task import Task

Rows = Sequence[dict[str, Any]]

PACKAGES = ("torch", "transformers", "trl", "accelerate", "peft", "datasets", "sympy")
ZERO_SAMPLE_EVERY = 5
ZERO_SAMPLE_SIZE = 5


def check_unused(out: str | Path | None) -> None:
    """Refuse a folder in which a new run would overwrite anything."""
    if out is None:
        return
    folder = Path(out).expanduser()
    if (folder / files.HEADER).exists():
        raise InputError(f"{folder} already holds a run. Choose another folder.")
    if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise InputError(f"{blocker} is a file, so it cannot hold a run. Choose another folder.")
    ours = (
        files.TASKS,
        files.ROLLOUTS,
        files.STEPS,
        files.EVALS,
        files.PROBES,
        files.ZEROS,
        files.MODEL,
        files.CHECKPOINTS,
    )
    if taken := [name for name in ours if (folder / name).exists()]:
        raise InputError(
            f"{folder} already holds {', '.join(taken)}, which a run would write. Choose another folder."
        )


def fresh_folder() -> Path:
    (runs := Path("runs")).mkdir(exist_ok=True)
    return runs / Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-", dir=runs)).name


class RunWriter:
    """The one writer of a run. It holds a lock until it is closed or its process ends."""

    def __init__(self, out: str | Path | None) -> None:
        """Lock `out`, or a fresh folder under runs/. Call `start` or `rewind` next."""
        folder = Path("runs" if out is None else out).expanduser()
        try:
            folder = fresh_folder() if out is None else folder
            folder.mkdir(parents=True, exist_ok=True)
            self.folder = folder.absolute()
            self._lock = FileLock(self.folder / files.LOCK, thread_local=False)
            self._lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"{folder} holds a live run: another trainer is writing to it.") from None
        except OSError as error:
            raise InputError(f"Cannot write a run to {folder}: {error.strerror}.") from None
        self._task_ids: set[str] = set()

    def start(self, settings: dict[str, Any], fingerprints: dict[str, str] | None = None) -> None:
        check_unused(self.folder)
        header = {
            "format": files.FORMAT_VERSION,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "settings": settings,
            "versions": _versions(),
            "fingerprints": fingerprints or {},
        }
        files.write_header(self.folder, header)

    def rewind(self, step: int) -> None:
        """Continue an existing run after `step`. Later rows stay in the files, superseded."""
        for name in (files.TASKS, files.STEPS, files.ROLLOUTS, files.EVALS, files.PROBES):
            if (path := self.folder / name).exists():
                os.truncate(path, len(files.whole_lines(path)))
                if name != files.TASKS:
                    files.append_rows(path, [{"rewind": step}])
        files.append_text(self.folder / files.ZEROS, f"\n(Resumed after step {step}.)\n\n")
        self._task_ids = {task["id"] for task in files.read_log(self.folder / files.TASKS)}

    def add_step(self, step: int, tasks: Sequence[Task], rollouts: Rows, **figures: float) -> dict[str, Any]:
        """Record a finished step, with the trainer's own `figures`. Return its row."""
        rollouts = [_without_nan({"step": step, **row}) for row in rollouts]
        row = step_figures(_numbers(rollouts)).to_dict("records")[0] | figures
        self._add_tasks(tasks)
        files.append_rows(self.folder / files.ROLLOUTS, rollouts)
        if step == 1 or step % ZERO_SAMPLE_EVERY == 0:
            files.append_text(self.folder / files.ZEROS, _zero_sample(step, tasks, rollouts))
        files.append_rows(self.folder / files.STEPS, [_without_nan(row)])
        return row

    def add_evaluation(
        self, step: int, decoding: str, tasks: Sequence[Task], rollouts: Rows
    ) -> dict[str, Any]:
        """Record held-out answers in a single line, so that they are there whole or not at all."""
        summary = {"step": step, "decoding": decoding} | evaluation_figures(_numbers(rollouts))
        self._add_tasks(tasks)
        files.append_rows(self.folder / files.EVALS, [summary | {"rollouts": rollouts}])
        return summary

    def add_probes(self, step: int, rows: Rows) -> None:
        files.append_rows(self.folder / files.PROBES, ({"step": step, **row} for row in rows))

    def close(self) -> None:
        self._lock.release()

    def _add_tasks(self, tasks: Iterable[Task]) -> None:
        new = {task.id: task for task in tasks if task.id not in self._task_ids}
        rows = (
            {
                "id": t.id,
                "prompt": t.prompt,
                "reference": t.reference,
                "kind": t.kind,
                "difficulty": t.difficulty,
            }
            for t in new.values()
        )
        files.append_rows(self.folder / files.TASKS, rows)
        self._task_ids |= new.keys()


def _numbers(rollouts: Rows) -> pd.DataFrame:
    """No text becomes an Arrow string, which cannot hold half a character."""
    numbers = pd.DataFrame([{key: v for key, v in row.items() if not isinstance(v, str)} for row in rollouts])
    return numbers.assign(completion=pd.Series([row["completion"] for row in rollouts], dtype=object))


def _without_nan(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }


def _versions() -> dict[str, str]:
    installed = {
        name: found.version for name in PACKAGES for found in [*metadata.distributions(name=name)][:1]
    }
    return {"rlvr-kit": __version__, "python": platform.python_version(), **installed}


def _zero_sample(step: int, tasks: Sequence[Task], rollouts: Rows) -> str:
    zeros = [(task, row) for task, row in zip(tasks, rollouts, strict=True) if row["score"] == 0]
    lines = [f"===== Step {step}: {len(zeros)} of {len(rollouts)} answers scored 0 =====", ""]
    for task, row in Random(step).sample(zeros, min(len(zeros), ZERO_SAMPLE_SIZE)):
        fields = {
            "Prompt": task.text,
            "Completion": row["completion"],
            "Extracted": "(nothing)" if row["answer"] is None else row["answer"],
            "Reference": task.reference,
            "Reason": f"{row['reason']}. {row['detail']}",
        }
        # Indenting keeps a completion from passing for one of our own lines.
        lines += [
            f"{name:<11}| " + f"\n{'':<11}| ".join(str(text).splitlines()) for name, text in fields.items()
        ]
        lines.append("")
    return "".join(printable(line) + "\n" for line in lines)


def printable(text: str) -> str:
    """Spell out control characters, so that model output cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)
