"""Finds the formulas in a sentence, and decides which of them it offers as its answer."""

import re
from dataclasses import dataclass, field
from string import ascii_lowercase

from rlvr_kit.verifiers.extract import CORRECTION, HEDGE, is_denied
from rlvr_kit.verifiers.math import units
from rlvr_kit.verifiers.math.notation import FUNCTIONS, NAMES, TEXT_SPACE

_TOKEN = re.compile(
    r"(?P<number>(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d+)?)"
    r"|(?P<letters>[A-Za-z]+(?:'[a-z]+|(?<=[a-z]{3})-[a-z]{3,})?)"
    r"|(?P<prose>[가-힣]+|[.?。']|(?<!\d):(?! ?\d+:)|:(?! ?\d)|(?<![\w)}!])!)|\\[A-Za-z]+|\S"
)
_NAME = re.compile("|".join([*NAMES, "[A-Za-z]"]))
_SHORT_WORDS = frozenset(
    "am an as at be by do go he hi if in is it me my no of oh ok on or so to up us we".split()
)
_OPERATORS = frozenset("+-*/^_=<>≤≥≠≈±")
_NAMED_ANSWER = re.compile(r"(?:\banswer(?: is| would be| will be)?|답[은:]?|^A:)[\s:=$]*$", re.I)
COPULA = re.compile(r"\b(?:is|are|was|were|be|equals?(?: to)?|gets?|gives|makes|it's)\b|[:=]|[은는] ", re.I)
_ASSERTS = re.compile(rf"(?:{COPULA.pattern})(?:[\s$]|about|approximately|exactly)*$", re.I)
_CONCLUDES = re.compile(r"\b(?:so|therefore|thus|hence)\b|따라서|그러므로", re.I)
_GIVES_REASON = re.compile(r"\b(?:because|since|when|where)\b|^\s*is the\b", re.I)
_QUALIFIES = re.compile(r"\b(?:for|in|of|after|per|from|on|at|with|over|by)\b[^.,;]*$", re.I)
_QUESTION = re.compile(
    r"\?|(?<!we )(?<!to )(?<!I )\b(?:calculate|compute|find|determine|evaluate|simplify|solve|how m\w+|what)"
    r"\b(?:[^.=:?]|\.\d){0,300}+(?:\.|$)",
    re.I,
)
_CUT_OFF = re.compile(r"\b(?:an|the|of|for|to|and|or|is|by|with|but)\s*$")


@dataclass
class Formula:
    """A run of mathematics inside a text."""

    before: str
    """The words between the previous formula and this one."""
    text: str = ""
    after: str = ""
    tokens: list[str] = field(default_factory=list)
    units: frozenset[str] = frozenset()

    @property
    def weight(self) -> int:
        """2 if the text names it as the answer, 1 if it is stated as a result, 0 if it is only mentioned."""
        if _NAMED_ANSWER.search(self.before):
            return 2
        return int(
            bool("=" in self.tokens or _ASSERTS.search(self.before) or self.after.startswith(" is the"))
        )

    @property
    def denied(self) -> bool:
        return is_denied(self.before, self.after)


def without_questions(text: str) -> str:
    """What follows the last question or order, which may only echo the prompt."""
    return _QUESTION.split(text)[-1]


def find_formulas(text: str, variables: frozenset[str] | None) -> list[Formula]:
    """Split plain notation into formulas. `variables` are the reference's, or None when reading it."""
    formulas: list[Formula] = []
    current, position, depth, words_from = Formula(""), 0, 0, 0
    while found := _TOKEN.search(text, position):
        token, start, position = found[0], found.start(), found.end()
        if not found["number"] and (unit := _unit_at(text, start, current.tokens, variables)):
            current.units |= units.canonical(unit[0])
            position = unit.end()
            if current.tokens:
                current.text, words_from = current.text + text[words_from:position], position
            continue
        tokens = _names(found, variables or frozenset()) if found["letters"] else [token]
        if found["number"] and "e" in token and "e" in (variables or ()):
            tokens = list(filter(None, re.split("([-+e])", token)))  # 2e-1 is then not 0.2
        if depth > 0 and token in ("or", "and"):
            tokens = [","]
        if found["prose"] or not tokens or (token in ",;" and depth <= 0):
            current, depth = Formula(""), 0
            continue
        if not current.tokens:
            if token in ")]}":
                continue
            current.before, words_from = text[words_from:start], start
            formulas.append(current)
        if token == "=":
            current.units = frozenset()  # In "120 min = 2 h" only the last side counts.
        depth += (token in "([{") - (token in ")]}")
        current.tokens += tokens
        current.text, words_from = current.text + text[words_from:position], position
    return _tidy(formulas, text[words_from:])


def offered(formulas: list[Formula]) -> list[Formula]:
    """The formulas given as the answer: one, or several side by side. Working and reasons are left out."""
    if formulas and _CUT_OFF.search(formulas[-1].after):
        return []
    formulas = _from_last(CORRECTION, formulas)
    formulas = formulas[:1] + [f for f in formulas[1:] if f.before.strip(" ,(") not in ("not", "and not")]
    if len(formulas) < 2:
        return formulas
    contenders = [f for f in formulas if f.weight == 2] or _from_last(_CONCLUDES, formulas)
    best = max(contenders, key=lambda formula: formula.weight)
    first = at = next(i for i, formula in enumerate(formulas) if formula is best)
    while first and (HEDGE.search(gap := formulas[first].before) or gap.strip() in (",", ";")):
        first -= 1
    chosen, explaining = formulas[first : at + 1], False
    for formula in formulas[at + 1 :]:
        explaining = explaining or bool(_GIVES_REASON.search(formula.before))
        aside = explaining or (formula.weight == 0 and _QUALIFIES.search(formula.before))
        if not (aside and best.weight) or formula.weight == 2 or HEDGE.search(formula.before):
            chosen.append(formula)
    return chosen


def _from_last(cue: re.Pattern[str], formulas: list[Formula]) -> list[Formula]:
    return formulas[max((i for i, f in enumerate(formulas) if cue.search(f.before)), default=0) :]


def _unit_at(
    text: str, start: int, tokens: list[str], variables: frozenset[str] | None
) -> re.Match[str] | None:
    unit = units.UNIT.match(text, start)
    if not unit or not text[start].isalpha():
        return unit
    if not tokens or tokens[-1] in _OPERATORS or tokens[-1] in (*FUNCTIONS, "(", "{", ","):
        return None
    letters = re.findall("[A-Za-z가-힣]+", unit[0])
    if len(letters[0]) > 1 or not letters[0].isascii():
        return None if variables and set(letters[0]) <= variables else unit
    if letters[0] in (variables or ()):
        return None
    if text[start - 1] == TEXT_SPACE:
        return unit
    # A lone letter is a unit only at the end of a simple quantity: "5 m", but not "2 + 5 m" or "5 m + 2".
    in_algebra = variables or {"+", "-"} & set(tokens[1:]) or text[unit.end() :].lstrip()[:1] in _OPERATORS
    spaced = text[start - 1] == " " or (variables is not None and letters[0] in "mgL")
    return unit if spaced and not in_algebra else None


def _names(found: re.Match[str], variables: frozenset[str]) -> list[str]:
    """The functions and variables in a run of letters, or none if it is a word."""
    letters, before, after = found[0], found.string[: found.start()], found.string[found.end() :]
    names, glued = _NAME.findall(letters), before[-1:].isdigit()
    if letters in ("a", "A", "I") and not glued and before.rstrip()[-1:] not in _OPERATORS:
        next_word = re.match(r" +(?!or\b|and\b|is\b)([A-Za-z]{2,})|:", after)
        return [] if next_word and next_word[1] not in NAMES else names
    if not letters.isalpha() or (
        letters.lower() in _SHORT_WORDS and not glued and not set(names) <= variables
    ):
        return []
    if len(letters) <= 2 or len(names) == 1 or set(names) <= variables or letters in ascii_lowercase:
        return names
    in_formula = glued or before[-1:] in _OPERATORS or after[:1] in _OPERATORS
    return names if (len(names) <= 3 and in_formula) or (len(names) == 2 and names[1] == "x") else []


def _tidy(formulas: list[Formula], ending: str) -> list[Formula]:
    """Give stray punctuation back to the words, and tell each formula what follows it."""
    kept: list[Formula] = []
    words = ""
    for formula in formulas:
        formula.before, words = words + formula.before, ""
        if formula.tokens[-1] == "(":  # "83 (a prime)"
            words = formula.tokens.pop()
        if any(token[-1].isalnum() or token in "∞∅" for token in formula.tokens):
            kept.append(formula)
        else:
            words = formula.before + "".join(formula.tokens) + words
    for formula, after in zip(kept, [*(f.before for f in kept[1:]), words + ending], strict=False):
        formula.after = after
    return kept
