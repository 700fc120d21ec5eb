"""FormatVerifier: does the completion have the right shape, with something in it? Not whether it is true."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import regex

from rlvr_kit.errors import BadReferenceError, InputError
from rlvr_kit.verifiers.base import Verdict
from rlvr_kit.verifiers.patterns import TIMEOUT, read_pattern, read_schema, schema_fault
from rlvr_kit.verifiers.structured import (
    StructuredVerifier,
    Unusable,
    answer_text,
    check_length,
    check_timeout,
    is_blank,
    parse_json,
    parse_reference,
    reference_json,
)

_FENCED = re.compile(r"```(?:json)?(.*)```", re.I | re.S)
_BETWEEN_TAGS = re.compile(r"<(\w++)>([^<]*+)</\1>")
_FILLERS = "aA1가"


@dataclass(frozen=True, repr=False)
class FormatVerifier(StructuredVerifier):
    """Scores 1 if the whole completion matches a pattern, or its answer is JSON that fits a schema.

    With neither option, each reference holds its own: {"pattern": ...} or {"schema": ...}.
    """

    pattern: str | re.Pattern[str] | None = None
    schema: Mapping[str, Any] | None = None
    allow_empty: bool = False
    """Let the right format score 1 even when its content is blank or a placeholder."""
    timeout: float = TIMEOUT

    instruction = "Reply in that format, with nothing else."

    def __post_init__(self) -> None:
        check_timeout(self.timeout)
        if self.pattern is not None and self.schema is not None:
            raise InputError("Give a pattern or a schema, not both.")
        if self.pattern is not None or self.schema is not None:
            self.read_reference(None)

    def read_reference(self, reference: Any) -> Any:
        pattern, schema = self.pattern, self.schema
        if pattern is None and schema is None:
            own = parse_reference(reference) if isinstance(reference, str) else reference
            pattern, schema = (
                (own.get("pattern"), own.get("schema")) if isinstance(own, Mapping) else (None, None)
            )
            if (pattern is None) == (schema is None):
                raise BadReferenceError(
                    "FormatVerifier needs a pattern or a schema, as its option or as a reference "
                    f'{{"pattern": ...}} or {{"schema": ...}}, not {reference!r:.80}.'
                )
        return read_schema(reference_json(schema)) if pattern is None else read_pattern(pattern)

    def grade(self, completion: str, wanted: Any) -> Verdict:
        check = self._check_pattern if isinstance(wanted, regex.Pattern) else self._check_schema
        try:
            answer, fault, empty, unmarked = check(completion, wanted)
        except TimeoutError:
            raise Unusable(
                "timeout", f"The check took over {self.timeout} s. Look for nested repeats such as (a+)+."
            ) from None
        if fault:
            return Verdict(0.0, answer, "mismatch", fault, unmarked)
        if empty and not self.allow_empty:
            detail = "The format is right, but its content is blank or a placeholder."
            return Verdict(0.0, answer, "empty", detail, unmarked)
        return Verdict(1.0, answer, "correct", "The format is right. The content is not checked.", unmarked)

    def _check_pattern(self, completion: str, pattern: regex.Pattern) -> tuple[str, str, bool, bool]:
        check_length(completion)
        for text in dict.fromkeys([completion.strip(), completion]):
            if match := pattern.fullmatch(text, timeout=self.timeout):
                return text, "", _is_hollow(match, self.timeout), True
        if not completion.strip():
            raise Unusable("no_answer", "The reply is empty.")
        return completion.strip(), f"The whole reply must match {pattern.pattern:.200}", False, True

    def _check_schema(self, completion: str, validator: Any) -> tuple[str, str, bool, bool]:
        text, tagged = answer_text(completion)
        if fenced := _FENCED.fullmatch(text):
            text = fenced[1].strip()
        value = parse_json(text)
        fault = schema_fault(validator, value, self.timeout)
        return text, f"It breaks the schema: {fault}." if fault else "", _all_blank(value), not tagged


def _is_hollow(match: regex.Match, timeout: float) -> bool:
    """Whether a capture is blank. Without captures, whether the text, or that between two tags, is."""
    text = match.string
    spans = {group: span for group in range(1, match.re.groups + 1) if (span := _span(match, group))}
    if not spans:
        return is_blank(text) or any(is_blank(inner) for _, inner in _BETWEEN_TAGS.findall(text))
    if not any(text[start:end].strip() for start, end in spans.values()):
        return True
    # A group such as (\s*) or (-?) is not meant for content. One that is would capture a letter or digit.
    for group, (start, end) in spans.items():
        for filler in _FILLERS if is_blank(text[start:end]) else ():
            filled = text[:start] + filler * max(1, end - start)
            again = match.re.fullmatch(filled + text[end:], timeout=timeout)
            if again and filler in "".join(again.captures(group)):
                return True
    return False


def _span(match: regex.Match, group: int) -> tuple[int, int] | None:
    """A repeated group, as in (.|\\n)*, reaches from its first repeat to its last."""
    starts = match.starts(group)
    return (starts[0], match.end(group)) if starts else None


def _all_blank(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_all_blank, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and is_blank(value))
