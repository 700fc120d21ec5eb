"""Applies a verifier to tasks, for training, evaluation and regrading alike. Knows nothing of rewards."""

from collections.abc import Iterable, Sequence
from typing import Any

from rlvr_kit.errors import BadReferenceError, VerifierError
from rlvr_kit.tasks.task import Task
from rlvr_kit.verifiers.base import Verdict, Verifier

TRUNCATED = Verdict(
    0.0,
    reason="truncated",
    detail="The completion hit the length limit before it marked an answer; max_new_tokens may be too low.",
)
REFERENCES_SHOWN = 5


def check_references(verifier: Verifier, tasks: Iterable[Task]) -> None:
    """Raise one error that covers every reference that the verifier cannot read."""
    problems = []
    for task in {repr(task.reference): task for task in tasks}.values():
        try:
            verifier.check_reference(task.reference)
        except BadReferenceError as error:
            problems.append(f"{_name(task)}: {error}")
        except Exception as error:
            raise VerifierError(
                f"{verifier!r} failed when tried on {_name(task)} with the reference "
                f"{task.reference!r:.200}: {type(error).__name__}: {error}"
            ) from error
    if problems:
        shown = problems[:REFERENCES_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"... and {len(problems) - len(shown):,} more")
        raise BadReferenceError("\n  ".join([f"{verifier!r} cannot read these references:", *shown]))


def grade(
    verifier: Verifier, tasks: Sequence[Task], completions: Sequence[str], truncated: Sequence[bool]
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


def _verdicts(verifier: Verifier, tasks: Sequence[Task], completions: Sequence[str]) -> list[Verdict]:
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
