"""Lets a folder serve wherever a run does, and says what to call a run."""

import os
from pathlib import Path
from typing import Any

from rlvr_kit.errors import InputError
from rlvr_kit.runs import files
from rlvr_kit.runs.run import Run

RunLike = Run | str | os.PathLike[str]


def as_run(run: RunLike) -> Run:
    if not isinstance(run, Run | str | os.PathLike):
        raise InputError(f"Expected a run or its folder, not a {type(run).__name__}.")
    return run if isinstance(run, Run) else Run(os.fspath(run))


def run_title(run: Run) -> str:
    """The folder's name, and whether the run is recorded or regraded."""
    notes = ["recorded"] if "recorded" in run.settings else []
    if run.settings.get("rollouts_kept") is False:
        notes.append("without its rollouts")
    if "regraded_with" in run.settings:
        notes.append(f"regraded with {run.settings['regraded_with'].partition('(')[0]}")
    arm = (
        f"{run.path.parent.name.rpartition('-')[0]}, "
        if (run.path.parent.parent / "study.json").exists()
        else ""
    )
    return arm + run.path.name + (f" ({', '.join(notes)})" if notes else "")


def saved_model(model: Any) -> Any:
    """A run, or its folder, stands for the model that it saved."""
    if isinstance(model, str | Path) and (Path(model).expanduser() / files.HEADER).is_file():
        model = Run(model)
    if isinstance(model, Run) and model.model_path is None:
        raise InputError(f"The run in {model.path} holds no model. Train with save_model=True.")
    return model.model_path if isinstance(model, Run) else model
