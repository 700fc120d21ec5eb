"""Which tasks come next. Only the seed and the step decide, so every process and every resume agrees."""

from collections.abc import Sequence
from random import Random

from rlvr_kit.tasks.task import Task


def uniform_schedule(tasks: Sequence[Task], steps: int, prompts_per_step: int, seed: int) -> list[list[Task]]:
    """The tasks of each step. All are used once, in random order, before any is used again."""
    rng = Random(seed)
    order: list[Task] = []
    while len(order) < steps * prompts_per_step:
        order += rng.sample(tasks, len(tasks))
    return [order[step * prompts_per_step : (step + 1) * prompts_per_step] for step in range(steps)]
