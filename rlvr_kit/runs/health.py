"""Watches the steps of a live run, and says so when it has no signal to learn from."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from rlvr_kit.errors import TrainingError

logger = logging.getLogger("rlvr_kit")

WINDOW = 3
REPEAT_AFTER = 50
MOSTLY = 0.5
ALMOST_ALL = 0.9
NON_FINITE_LIMIT = 3
# Loss scaling starts high on purpose, and halves its scale at each overflow until the gradients fit.
NON_FINITE_LIMIT_WITH_SCALING = 16


class HealthCheck:
    def __init__(self, loss_scaling: bool = False) -> None:
        self.recent: deque[Sequence[dict[str, Any]]] = deque(maxlen=WINDOW)
        self.warned_at: dict[str, int] = {}
        self.flat_steps = self.non_finite_steps = 0
        self.non_finite_limit = NON_FINITE_LIMIT_WITH_SCALING if loss_scaling else NON_FINITE_LIMIT

    def check(self, step: dict[str, Any], rollouts: Sequence[dict[str, Any]]) -> None:
        finite = math.isfinite(step.get("grad_norm", 0) + step.get("loss", 0))
        self.non_finite_steps = 0 if finite else self.non_finite_steps + 1
        if self.non_finite_steps >= self.non_finite_limit:
            raise TrainingError(
                f"Gradients were not finite for {self.non_finite_steps} steps in a row, up to step {step['step']}. "
                "Lower learning_rate, or use precision='fp32'."
            )
        self.flat_steps = self.flat_steps + 1 if step["no_gradient"] == 1 else 0
        self.recent.append(rollouts)
        if len(self.recent) < WINDOW:
            return
        rows = [row for batch in self.recent for row in batch]
        cut_off = [row for row in rows if row["truncated"] and not row["correct"]]
        unread = [row for row in rows if row["reason"] == "no_answer"]
        if len(cut_off) > MOSTLY * len(rows):
            share = f"{len(cut_off) / len(rows):.0%}"
            self._warn(
                step,
                "cut off",
                f"{share} of recent completions were cut off at the length limit. Raise max_new_tokens.",
                cut_off[-1],
            )
        if len(unread) >= ALMOST_ALL * len(rows):
            share = f"{len(unread) / len(rows):.0%}"
            self._warn(
                step,
                "unread",
                f"no answer could be extracted from {share} of recent completions. Ask for the format that the verifier reads (instruction=), or loosen the verifier.",
                unread[-1],
            )
        if self.flat_steps >= WINDOW:
            mean_score = sum(row["score"] for row in rows) / len(rows)
            fix = {
                0: "All score 0: read the zeros for a verifier fault, or use easier tasks.",
                1: "All score 1: check that the verifier is not fooled, or use harder tasks.",
            }.get(
                mean_score,
                "Raise temperature or group_size, or use tasks that the model solves only sometimes.",
            )
            self._warn(
                step,
                "flat",
                f"rewards have been constant within every group for {self.flat_steps} steps, so there is no gradient. {fix}",
                rows[-1],
            )

    def _warn(self, step: dict[str, Any], kind: str, message: str, example: dict[str, Any]) -> None:
        if step["step"] >= self.warned_at.get(kind, -REPEAT_AFTER) + REPEAT_AFTER:
            self.warned_at[kind] = step["step"]
            logger.warning(
                "Step %d: %s\n  Example (%s): %r",
                step["step"],
                message,
                example["reason"],
                example["completion"][-300:],
            )
