"""Applies a verifier to tasks, for training, evaluation and regrading alike. Knows nothing of rewards."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlvr_kit.errors import BadReferenceError, InputError, VerifierError
from rlvr_kit.tasks.task import Task
from rlvr_kit.verifiers.base import Verdict, Verifier, VerifierLike, as_verifier

# One verifier for all tasks, or one for each `Task.kind`.
Verifiers = Verifier | dict[str, Verifier]

TRUNCATED = Verdict(
    0.0,
    reason="truncated",
    detail="The completion hit the length limit before it marked an answer; max_new_tokens may be too low.",
)
REFERENCES_SHOWN = 5


def as_verifiers(verifier: VerifierLike | Mapping[str, VerifierLike]) -> Verifiers:
    if isinstance(verifier, Mapping):
        return {kind: as_verifier(each) for kind, each in verifier.items()}
    return as_verifier(verifier)


def verifier_for(verifiers: Verifiers, task: Task) -> Verifier:
    if isinstance(verifiers, dict) and task.kind not in verifiers:
        raise InputError(
            f"There is no verifier for {_name(task)}, of kind {task.kind!r}, only for {list(verifiers)}."
        )
    return verifiers[task.kind] if isinstance(verifiers, dict) else verifiers


def check_references(verifiers: Verifiers, tasks: Iterable[Task], names: Sequence[str] = ()) -> None:
    """Raise one error that covers every reference that the verifier cannot read."""
    problems, seen = [], set()
    for index, task in enumerate(tasks):
        if (key := (task.kind, repr(task.reference))) in seen:
            continue
        seen.add(key)
        verifier = verifier_for(verifiers, task)
        try:
            verifier.check_reference(task.reference)
        except BadReferenceError as error:
            problems.append(f"{names[index] if names else _name(task)}: {error}")
        except Exception as error:
            raise VerifierError(
                f"{verifier!r} failed when tried on {_name(task)} with the reference "
                f"{task.reference!r:.200}: {type(error).__name__}: {error}"
            ) from error
    if problems:
        shown = problems[:REFERENCES_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"... and {len(problems) - len(shown):,} more")
        raise BadReferenceError("\n  ".join([f"{verifiers!r} cannot read these references:", *shown]))


def grade(
    verifier: Verifiers, tasks: Sequence[Task], completions: Sequence[str], truncated: Sequence[bool]
) -> list[dict[str, Any]]:
    """A record row for each completion. One that was `truncated` counts only if it marked its answer."""
    rows = []
    for task, completion, cut_off, verdict in zip(
        tasks, completions, truncated, _verdicts(verifier, tasks, completions), strict=True
    ):
        if cut_off and (verdict.unmarked or verdict.reason == "no_answer"):
            verdict = TRUNCATED
        rows.append(
            {
                "task_id": task.id,
                "completion": completion,
                "answer": None if verdict.answer is None else str(verdict.answer),
                "score": float(verdict.score),
                "correct": bool(verdict.correct),
                "reason": verdict.reason,
                "detail": verdict.detail,
                "truncated": bool(cut_off),
            }
        )
    return rows


def _verdicts(verifier: Verifiers, tasks: Sequence[Task], completions: Sequence[str]) -> list[Verdict]:
    if isinstance(verifier, dict):
        verdicts_at: dict[int, Verdict] = {}
        for kind in dict.fromkeys(task.kind for task in tasks):
            rows = [row for row, task in enumerate(tasks) if task.kind == kind]
            own = verifier_for(verifier, tasks[rows[0]])
            found = _verdicts(own, [tasks[row] for row in rows], [completions[row] for row in rows])
            verdicts_at |= zip(rows, found, strict=True)
        return [verdicts_at[row] for row in range(len(tasks))]
    try:
        verdicts = verifier.batch(completions, [task.reference for task in tasks])
        if all(isinstance(verdict, Verdict) for verdict in verdicts):
            return verdicts
        raise VerifierError("It returned something that is not a Verdict.")
    except Exception as error:
        # A batch does not say which row failed, so find it.
        culprit = next(
            (pair for pair in zip(tasks, completions, strict=True) if _fails(verifier, *pair)), None
        )
        where = f"{_name(culprit[0])} with the completion {culprit[1][:500]!r}" if culprit else "a batch"
        raise VerifierError(f"{verifier!r} failed on {where}: {type(error).__name__}: {error}") from error


def _fails(verifier: Verifier, task: Task, completion: str) -> bool:
    try:
        return not isinstance(verifier(completion, task.reference), Verdict)
    except Exception:
        return True


def _name(task: Task) -> str:
    return f"task {task.id} ({task.text[:60]!r})"
