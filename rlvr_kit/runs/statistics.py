"""The figures of a step, and intervals for counts."""

from statistics import NormalDist
from typing import Any

import pandas as pd

Z_95 = NormalDist().inv_cdf(0.975)
EVAL_COLUMNS = [
    "step",
    "decoding",
    "correct",
    "total",
    "accuracy",
    "low",
    "high",
    "score",
    "length",
    "truncated",
]


def wilson_interval(successes: float, trials: int) -> tuple[float, float]:
    """The 95% Wilson interval for a share. Unlike ±2 standard errors, it holds up near 0 and 1."""
    if trials == 0:
        return 0.0, 1.0
    share, pull = successes / trials, Z_95**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    radius = Z_95 * (share * (1 - share) / trials + pull / (4 * trials)) ** 0.5 / (1 + pull)
    return max(0.0, min(share, centre - radius)), min(1.0, max(share, centre + radius))


def evaluation_figures(rollouts: pd.DataFrame) -> dict[str, Any]:
    """Of held-out completions, one a task."""
    correct, total = int(rollouts.correct.sum()), len(rollouts)
    low, high = wilson_interval(correct, total)
    means = {name: float(rollouts[name].mean()) for name in ("score", "length", "truncated")}
    return {"correct": correct, "total": total, "accuracy": correct / total, "low": low, "high": high} | means


def evaluation_table(rollouts: pd.DataFrame) -> pd.DataFrame:
    """A row for each step and way of decoding."""
    parts = rollouts.groupby(["step", "decoding"], sort=False)
    rows = [
        {"step": step, "decoding": decoding} | evaluation_figures(part) for (step, decoding), part in parts
    ]
    return pd.DataFrame(rows, columns=EVAL_COLUMNS)


def step_figures(rollouts: pd.DataFrame) -> pd.DataFrame:
    """A row a step. Accuracy, all-0 and all-1 come from the score; `no_gradient` comes from the reward."""
    groups = rollouts.groupby(["step", "group"])[["score", "reward"]]
    lowest, highest = groups.min(), groups.max()
    all_zero, all_one = highest.score == 0, lowest.score == 1
    shares = pd.DataFrame(
        {
            "all_zero": all_zero,
            "mixed": ~(all_zero | all_one),
            "all_one": all_one,
            "no_gradient": lowest.reward == highest.reward,
        }
    )
    components = [column for column in rollouts if column.startswith("reward_")]
    averaged = rollouts[["reward", "correct", "score", *components, "length", "truncated"]].astype(float)
    means = averaged.groupby(rollouts.step).mean().rename(columns={"correct": "accuracy"})
    return means.join(shares.groupby("step").mean()).reset_index()
