"""Lets a folder serve wherever a run does, and says what to call a run."""

import os

from rlvr_kit.errors import InputError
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
