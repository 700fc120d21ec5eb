"""What the groups so far say of each prompt: its pass rate, and whether it is stuck at 0 or at 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

MOSTLY_AGREE = 0.5
COLUMNS = ["step", "task_id", "pass_rate", "stuck", "retired"]


@dataclass(frozen=True)
class Evidence:
    """A prompt's latest group, and how long its answers have all scored alike."""

    step: int
    pass_rate: float
    alike: int
    """How many answers in a row have had one score, over whole groups. It is 0 if the group was mixed."""

    @property
    def stuck(self) -> int:
        """How many answers in a row have all scored 0, or all 1."""
        return self.alike if self.pass_rate in (0, 1) else 0


def updated(before: Evidence | None, step: int, scores: Sequence[float]) -> Evidence:
    pass_rate = sum(scores) / len(scores)
    earlier = before.alike if before and before.pass_rate == pass_rate else 0
    return Evidence(step, pass_rate, earlier + len(scores) if min(scores) == max(scores) else 0)


def pass_rates(rollouts: pd.DataFrame, retire_after: float) -> pd.DataFrame:
    """A row a group, in the order of the run. `retired` is how the prompt stood after that group."""
    latest: dict[str, Evidence] = {}
    rows, scores, ids = [], rollouts.score.to_numpy(), rollouts.task_id.to_numpy()
    for (step, _), members in sorted(rollouts.groupby(["step", "group"]).indices.items()):
        task_id = ids[members[0]]
        now = latest[task_id] = updated(latest.get(task_id), step, scores[members].tolist())
        rows.append((step, task_id, now.pass_rate, now.stuck, now.stuck >= retire_after))
    return pd.DataFrame(rows, columns=COLUMNS)


def doubtful_references(rollouts: pd.DataFrame, groups: pd.DataFrame) -> pd.DataFrame:
    """Prompts stuck at 0 on which most answers agree, retired ones first. Their reference may be wrong."""
    latest = groups.drop_duplicates("task_id", keep="last").set_index("task_id")
    stuck = latest[(latest.stuck > 0) & (latest.pass_rate == 0)]
    rows = rollouts[rollouts.task_id.isin(stuck.index)]
    rows = rows[rows.groupby("task_id").cumcount(ascending=False) < rows.task_id.map(stuck.stuck)]
    if rollouts.answer.isna().all():  # A plain function gives a score, and names no answer.
        rows = rows.assign(answer=rows.completion.str.strip())
    counts = rows.groupby(["task_id", "answer"]).size().rename("agreeing").reset_index()
    table = counts.sort_values("agreeing", ascending=False, kind="stable").drop_duplicates("task_id")
    table = table.join(stuck[["stuck", "retired"]].rename(columns={"stuck": "answers"}), on="task_id")
    table = table[(table.agreeing > MOSTLY_AGREE * table.answers) & (table.answer != "")]
    about = rows.drop_duplicates("task_id").set_index("task_id")[["prompt", "reference"]]
    table = table.join(about, on="task_id").sort_values("retired", ascending=False, kind="stable")
    columns = ["task_id", "prompt", "reference", "answer", "agreeing", "answers", "retired"]
    return table[columns].reset_index(drop=True)
