"""What every verifier shares: the Verdict, the base class, and the adapter for plain functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from inspect import signature
from typing import Any, SupportsFloat

from rlvr_kit.errors import InputError, VerifierError


@dataclass(frozen=True, slots=True)
class Verdict:
    """A verifier's judgement of one completion."""

    score: float
    """Task progress from 0.0 to 1.0, never a bonus."""
    answer: str | None = None
    """What was extracted."""
    reason: str = ""
    """A short, stable code: "correct", "no_answer", "mismatch", ..."""
    detail: str = ""
    """One sentence that a person can act on."""
    unmarked: bool = False
    """The answer came from the last line, not from a tag or box, so it counts only if the model finished."""

    def __post_init__(self) -> None:
        if not 0 <= self.score <= 1:
            raise VerifierError(f"A score must lie between 0 and 1, not {self.score!r}.")
        if not self.reason:
            reason = "correct" if self.correct else "partial" if self.score else "mismatch"
            object.__setattr__(self, "reason", reason)

    @property
    def correct(self) -> bool:
        """Whether the task is fully solved."""
        return self.score == 1


def paired(completions: Iterable[str], references: Iterable[Any]) -> tuple[list[str], list[Any]]:
    """A batch as two lists of equal length."""
    completions, references = list(completions), list(references)
    if len(completions) != len(references):
        raise InputError(f"Got {len(completions)} completions for {len(references)} references.")
    return completions, references


class Verifier(ABC):
    """Judges completions against references. A bad answer is a verdict; a bad reference is an error."""

    instruction: str = ""
    """Added to bare questions, to tell the model how to give its answer."""

    @abstractmethod
    def __call__(self, completion: str, reference: Any) -> Verdict: ...

    def check_reference(self, reference: Any) -> None:
        """Raise BadReferenceError if nothing can be graded against `reference`."""
        self("", reference)

    def batch(self, completions: Iterable[str], references: Iterable[Any]) -> list[Verdict]:
        """Grade each completion against its reference, in order."""
        return list(map(self, *paired(completions, references)))

    def __repr__(self) -> str:
        """Shows the constructor's arguments, where they are kept under their own names. Runs record this."""
        names = [name for name in signature(type(self)).parameters if hasattr(self, name)]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


VerifierLike = Verifier | Callable[[str, Any], bool | float | Verdict]


class FunctionVerifier(Verifier):
    """A plain function `(completion, reference) -> bool | float | Verdict`, as a Verifier."""

    def __init__(self, function: Callable[[str, Any], bool | float | Verdict]) -> None:
        self.function = function

    def __call__(self, completion: str, reference: Any) -> Verdict:
        result = self.function(completion, reference)
        if isinstance(result, Verdict):
            return result
        if not isinstance(result, SupportsFloat):
            raise VerifierError(
                f"{self!r} returned {result!r}, not a bool, a score from 0 to 1 or a Verdict."
            )
        return Verdict(float(result))

    def check_reference(self, reference: Any) -> None:
        # On an empty completion, a function may return before it looks at the reference.
        self(str(reference), reference)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def as_verifier(verifier: VerifierLike) -> Verifier:
    """Let a plain function serve wherever a verifier does."""
    if isinstance(verifier, Verifier):
        return verifier
    if isinstance(verifier, type):
        raise InputError(f"The verifier is a class. Pass an instance: {verifier.__name__}().")
    if not callable(verifier):
        raise InputError(f"A verifier is a Verifier or a function (completion, reference), not {verifier!r}.")
    return FunctionVerifier(verifier)
