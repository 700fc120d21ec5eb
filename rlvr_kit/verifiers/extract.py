"""Finds where a completion gives its answer: the last tag or box outside <think>, or else the last line.

It knows no mathematics, so any verifier can use it. Its time is linear in the completion's length.
"""

import re
from typing import NamedTuple

MAX_SCANNED = 25_000
"""Tags, boxes and braces inside boxes. A completion with more holds no answer."""
NEARBY = 80
"""How many characters on each side of an answer can hedge or negate it."""

HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|(?:could|might|may|can) (?:also|be))\b"
    r"|또는|혹은|아니면|거나|^\S*나 ",
    re.I,
)
CORRECTION = re.compile(
    r"\b(?:wait|actually|oops|sorry|mistake|wrong|incorrect|correct(?:ed|ion|ing)|instead|rather|i meant?)\b"
    r"|\bno[,.!:]|아니라|정정",
    re.I,
)
_DENIED_BEFORE = re.compile(
    r"(?:(?:not|n't|\b(?:never|no longer|nor|neither|except|other than|anything but|wrong answer(?: is)?"
    r"|ruled? out|differ(?:s|ent) from)|\\neq?|≠|(?<![^ a-z])!=)"
    r"(?: (?:be|equals?|to|exactly|just|simply|really|quite|[a-z] ?=))*"
    r"|(?:not|n't) (?:think|believe|true|the case)\b[a-z' ]*)(?:[\s$*:}]|\\[(\[])*$",
    re.I,
)
_DENIED_AFTER = re.compile(
    r"(?:[\s$*,]|\\[)\]])*(?:(?:which )?(?:is|was|would be)(?: wrong| incorrect| false|(?: not|n't)"
    r"(?:[.!]|$| the (?:\w+ )?(?:answer|result|solution)| correct| right| it\b))"
    r"|(?:cannot|can't) be (?:the answer|correct|right)|[가-힣]{0,3} ?(?:정?답이 ?)?아[니닙님닌녜](?!면)"
    r"|does(?: not|n't) work[.!]?$|[은는이가] (?:오답|틀렸|틀린 답|될 수 없))",
    re.I,
)
_ALTERNATIVE = re.compile(
    r"^[$,; ]*if |\bfailing that\b|\b(?:option|guess|candidate|possibility) (?:two|three|\d)\b"
    r"|\b(?:another|other|second|backup|alternat\w+) (?:\w+ )?(?:option|guess|candidate|possibility|answer)",
    re.I,
)
_ANNOUNCES = re.compile(r"(?:the )?(?:final )?answer(?: is)?[:\s$]*", re.I)
_THINK = re.compile(r"<(/?)think(?:ing)?>", re.I)
# "<answer></answer> tags" quotes the instruction; it is not an answer.
_MARK = r"<answer>\s?(?:\.\.\.)?\s?</answer> tag|</?answer>|\\(?:boxed|fbox) ?\{"
_OUTSIDE_BOX, _INSIDE_BOX = re.compile(_MARK, re.I), re.compile(_MARK + r"|\\[\\{}]|[{}]", re.I)
_WORD = re.compile(r"(?<![\\A-Za-z])(?!and\b|also\b|versus\b)(?:[A-Za-z]{3,}|[Ss]o\b)|[가-힣]{2,}")
_SIMPLE = r"-?\d+(?:[./]\d+)?|[A-H]"
_RIVAL = rf"{_SIMPLE}|-?\\[dt]?frac\{{\d+\}}\{{\d+\}}"
_OR = r"[\s$,(]{1,4}(?:or|또는) (?:maybe |perhaps |possibly )?[$]?"
_RIVAL_BEFORE = re.compile(rf"(?:^|[a-z:] |>|\n)[$]?({_RIVAL}){_OR}$")
_RIVAL_AFTER = re.compile(rf"{_OR}({_RIVAL})[$]?(?:[.,]?(?:$|\n)|[.,] |[)<]| or )")
_CLOSING_LINES = ("$$", "\\]", "```")


class Extraction(NamedTuple):
    """What a completion offers as its answer."""

    answers: tuple[str, ...]
    """None, one, or several that stand side by side."""
    unmarked: bool = False
    """There was no tag or box, so the last line was taken."""
    negated: bool = False
    """The words around the tag or box deny it."""


class _Mark(NamedTuple):
    start: int
    end: int
    content: slice


def extract(completion: str) -> Extraction:
    """The last tag or box outside <think>, with any beside it; with neither, the last non-empty line."""
    text = without_thinking(completion)
    marks, unclosed = _find_marks(text)
    if not marks:
        line = "" if unclosed else last_line(text)
        return Extraction((line,) if line else (), unmarked=not unclosed)
    last = marks[-1]
    if not text[last.content].strip():
        return Extraction(())
    first = len(marks) - 1
    while first and _offers_both(text, marks[first - 1], marks[first]):
        first -= 1
    start = marks[first].start
    before, after = text[max(0, start - NEARBY) : start], text[last.end : last.end + NEARBY]
    answers = [text[mark.content].strip() for mark in marks[first:]]
    rivals = [rival[1] for rival in (_RIVAL_BEFORE.search(before), _RIVAL_AFTER.match(after)) if rival]
    # An exact form may be followed by its rounded value.
    answers += [rival for rival in rivals if "." not in rival or re.fullmatch(_SIMPLE, answers[-1])]
    return Extraction(tuple(dict.fromkeys(filter(None, answers))), negated=is_denied(before, after))


def without_thinking(completion: str) -> str:
    """The text outside <think> blocks. An unclosed block runs to the end."""
    first, *rest = _THINK.split(completion)
    visible, thinking = [first], False
    for closes, text in zip(rest[::2], rest[1::2], strict=True):
        if closes and not thinking:
            visible.clear()  # Some chat templates open the block in the prompt.
        if closes:
            visible.append(text)
        thinking = not closes
    return "\n".join(visible)


def last_line(text: str) -> str:
    """The last line that holds more than the end of a formula or code block."""
    text = text.rstrip()
    rest, _, line = text.rpartition("\n")
    return (rest.rstrip().rpartition("\n")[2] if line.strip() in _CLOSING_LINES else line).strip()


def is_denied(before: str, after: str) -> bool:
    """Whether the words around an answer deny it, as in "not 21" or "21 is wrong"."""
    return bool(_DENIED_BEFORE.search(before[-NEARBY:]) or _DENIED_AFTER.match(after[:NEARBY]))


def side_by_side(gap: str) -> bool:
    """Whether the text between two marks offers both, rather than moving on from the first."""
    gap = " ".join(gap.split())
    if len(gap) > NEARBY or CORRECTION.search(gap):
        return False
    return not _WORD.search(gap) or bool(HEDGE.search(gap) or _ALTERNATIVE.search(gap))


def _offers_both(text: str, first: _Mark, second: _Mark) -> bool:
    gap = text[first.end : second.start]
    again = _ANNOUNCES.fullmatch(gap.lstrip("$. \n"))  # "The answer is 4. The answer is 5."
    lead = text[max(0, first.start - NEARBY) : first.start]
    return side_by_side(gap) or bool(again and lead.endswith(again[0]))


def _find_marks(text: str) -> tuple[list[_Mark], bool]:
    """The closed tags and boxes in order, and whether any was left open."""
    marks: list[_Mark] = []
    braces: list[re.Match[str]] = []
    tag, position = None, 0
    for _ in range(MAX_SCANNED):
        found = (_INSIDE_BOX if braces else _OUTSIDE_BOX).search(text, position)
        if not found:
            return marks, bool(tag or braces)
        token, position, opening = found[0].lower(), found.end(), None
        if token == "<answer>":
            tag = found
        elif token == "</answer>":
            opening, tag = tag, None
        elif token == "}":
            opening = braces.pop()
        elif token.endswith("{") and token != "\\{":
            braces.append(found)
        if opening and opening[0] != "{":
            inner = len(marks)
            while inner and marks[inner - 1].start > opening.start():
                inner -= 1
            # A box that ends some working inside a tag is the answer; otherwise the outer mark is.
            if inner == len(marks) or not _WORD.search(text, opening.end(), marks[inner].start):
                marks[inner:] = [_Mark(opening.start(), position, slice(opening.end(), found.start()))]
    return [], True
