"""Which tasks come next. Only the seed and the record decide, so every process and every resume agrees."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle, islice
from numbers import Real
from random import Random
from typing import Any

from rlvr_kit.errors import InputError
from rlvr_kit.runs.pass_rates import Evidence, updated
from rlvr_kit.tasks.task import Task

HINTS = ("difficulty", "length")
MOST_BANDS = 6
# A Beta prior this weak is U-shaped, as pass rates are: most prompts are nearly always or never solved.
PRIOR = 0.3
# What a band's earlier groups still count for after a step, since the model changes.
MEMORY = 0.97


def uniform_schedule(tasks: Sequence[Task], steps: int, prompts_per_step: int, seed: int) -> list[list[Task]]:
    """The tasks of each step. All are used once, in random order, before any is used again."""
    rng = Random(seed)
    order: list[Task] = []
    while len(order) < steps * prompts_per_step:
        order += rng.sample(tasks, len(tasks))
    return [order[step * prompts_per_step : (step + 1) * prompts_per_step] for step in range(steps)]


@dataclass(frozen=True)
class Curriculum:
    """Trains on the prompts whose next group is likeliest to hold both right and wrong answers.

    retire_after: a prompt retires once so many of its answers in a row have all scored 0, or all 1.
    revisit_every: one group in so many goes to a stuck prompt, in case it has become learnable.
    rest: steps before a prompt may come again, so that the model does not just learn it by heart.
    hints: what unseen prompts are judged by. A task's first hint counts: its difficulty, or else its length.
    """

    retire_after: int = 16
    revisit_every: int = 20
    rest: int = 2
    hints: Sequence[str] = HINTS

    def __post_init__(self) -> None:
        for name, lowest in (("retire_after", 1), ("revisit_every", 2), ("rest", 0)):
            if type(value := getattr(self, name)) is not int or value < lowest:
                raise InputError(f"{name} must be a whole number, {lowest} or more, not {value!r:.60}.")
        if not isinstance(self.hints, list | tuple) or any(hint not in HINTS for hint in self.hints):
            raise InputError(f"hints is a list of some of {HINTS}, not {self.hints!r:.60}.")


class Pool:
    """A curriculum at work: `observe` each group, and `choose` the next ones."""

    def __init__(self, tasks: Sequence[Task], curriculum: Curriculum, group_size: int, seed: int) -> None:
        self.curriculum, self.group_size, self.seed = curriculum, group_size, seed
        self.tasks = {task.id: task for task in tasks}
        self.band_of = _bands(list(self.tasks.values()), curriculum.hints)
        self.unseen: dict[Any, dict[str, None]] = defaultdict(dict)
        for task_id in Random(seed).sample(list(self.tasks), len(self.tasks)):
            self.unseen[self.band_of[task_id]][task_id] = None
        self.first_groups: dict[Any, tuple[int, float, float]] = dict.fromkeys(self.unseen, (0, 0.0, 0.0))
        """For each band: a step, and the mixed and the flat first groups of its prompts as of that step."""
        self.evidence: dict[str, Evidence] = {}
        self.groups = 0

    def observe(self, step: int, task_id: str, scores: Sequence[float]) -> None:
        before = self.evidence.get(task_id)
        now = self.evidence[task_id] = updated(before, step, scores)
        self.groups += 1
        if before is None:
            band = self.band_of[task_id]
            mixed, flat = self._counts(band, step)
            self.first_groups[band] = step, mixed + bool(now.differing), flat + (not now.differing)
            del self.unseen[band][task_id]

    def retired(self) -> dict[str, Evidence]:
        return {
            key: seen for key, seen in self.evidence.items() if seen.stuck >= self.curriculum.retire_after
        }

    def choose(self, step: int, count: int, taken: Sequence[Task] = ()) -> list[Task]:
        """`count` tasks for `step`, beside those that it has `taken` already."""
        rng, retired = Random(f"{self.seed} {step} {len(taken)}"), self.retired()
        used = dict.fromkeys(task.id for task in taken)
        rested = [key for key, seen in self.evidence.items() if step - seen.step > self.curriculum.rest]
        known = sorted((key for key in rested if key not in retired), key=lambda key: -self._chance(key))
        chosen = []
        for group in range(self.groups + len(taken) + 1, self.groups + len(taken) + count + 1):
            options = [(self._chance(key), key) for key in islice((k for k in known if k not in used), 1)]
            for band, unseen in self.unseen.items():
                # Thompson sampling: a band of which little is known sometimes draws high, and is tried.
                mixed, flat = self._counts(band, step)
                chance = rng.betavariate(0.5 + mixed, 0.5 + flat)
                options += [(chance, key) for key in islice((k for k in unseen if k not in used), 1)]
            turn, since_revisit = divmod(group, self.curriculum.revisit_every)
            stuck = [] if since_revisit else [k for k in rested if self.evidence[k].stuck and k not in used]
            if stuck:
                # By turns, a retired prompt gets another chance and a doubtful one a second look.
                key = min(stuck, key=lambda k: ((k in retired) == turn % 2, self.evidence[k].step))
            elif options:
                key = max(options)[1]
            else:
                break
            used[key] = None
            chosen.append(key)
        if len(chosen) < count:  # A small pool: those that rest, then the retired, then repeats.
            others = [key for key in self.evidence if key not in used]
            others.sort(key=lambda key: (key in retired, self.evidence[key].step))
            chosen += islice(cycle([*others, *used]), count - len(chosen))
        return [self.tasks[key] for key in chosen]

    def _counts(self, band: Any, step: int) -> tuple[float, float]:
        then, mixed, flat = self.first_groups[band]
        return mixed * MEMORY ** (step - then), flat * MEMORY ** (step - then)

    def _chance(self, task_id: str) -> float:
        seen = self.evidence[task_id]
        return chance_of_mixed(seen.agreeing, seen.differing, self.group_size)


@cache
def chance_of_mixed(agreeing: int, differing: int, group_size: int) -> float:
    """That the next group is not flat, by the beta-binomial law."""
    total = agreeing + differing + 2 * PRIOR
    return 1 - sum(
        math.prod((count + PRIOR + i) / (total + i) for i in range(group_size))
        for count in (agreeing, differing)
    )


def _bands(tasks: list[Task], hints: Sequence[str]) -> dict[str, Any]:
    """Sort tasks into a few bands that may be alike in pass rate. Which are in the middle is learned."""
    labels: dict[tuple[str, str, bool], dict[str, Any]] = defaultdict(dict)
    for task in tasks:
        known = {"difficulty": task.difficulty, "length": len(task.text)}
        hint = next((hint for hint in hints if known[hint] is not None), "")
        labels[task.kind, hint, isinstance(known.get(hint), Real)][task.id] = known.get(hint)
    bands = {}
    for (kind, hint, numeric), values in labels.items():
        if numeric and len(set(values.values())) > MOST_BANDS:
            ordered = sorted(values.values())
            values = {key: MOST_BANDS * bisect_left(ordered, v) // len(ordered) for key, v in values.items()}
        bands |= {key: (kind, hint, value) for key, value in values.items()}
    return bands
