"""Reads an answer or a reference into an Answer: a tree and its units, free of how it was written."""

import re
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import product
from numbers import Complex, Integral, Rational, Real
from typing import Any

from rlvr_kit.errors import BadReferenceError
from rlvr_kit.verifiers.extract import HEDGE, is_denied
from rlvr_kit.verifiers.math import prose
from rlvr_kit.verifiers.math.evaluate import Calculator
from rlvr_kit.verifiers.math.grammar import Node, Rejected, number, parse
from rlvr_kit.verifiers.math.notation import join_numbers, plain

MAX_CHARACTERS, MAX_NON_DIGITS, MAX_TOKENS = 25_000, 2_000, 500
COLLECTIONS = ("list", "set", "tuple", "matrix", "union")

# Most answers are a bare number, which needs no parser and may be of any length.
_BARE_NUMBER = re.compile(
    r"(?:A: |#### |The answer is )?(-?)([1-9]\d{0,2}(?:,\d{3})++|\d++)(\.\d++)?\.?", re.ASCII
)
_WORDS = re.compile(r"[^\W\d_]+(?:['-][^\W\d_]{2,})*")
_CHOICE = re.compile(r"\(\s*([A-Ha-h])\s*\)|([A-H])")
_BASE = re.compile(r"(?<![\w.])(\d[\dA-F]*)_(?:\{\s*(\d+)\s*\}|(\d+))")


@dataclass(frozen=True)
class Answer:
    """An answer or a reference, ready to compare."""

    tree: Node
    units: frozenset[str] = frozenset()
    text: str = field(default="", compare=False, repr=False)
    """The part that states the answer, where it was picked out of a sentence or some working."""

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(node.text.partition("_")[0] for node in self.tree.walk() if node.kind == "name") - {
            "pi"
        }

    @cached_property
    def has_items(self) -> bool:
        return any(node.kind in COLLECTIONS for node in self.tree.walk())


def normalise(text: str, reference: Answer | None = None) -> Answer:
    """Read the answer that `text` offers. The reference's shape settles what commas and letters mean.

    Raises Rejected, with a reason, if the text offers no answer that can be compared.
    """
    reference = reference or Answer(number("0"))
    if bare := _bare_number(text, commas=not reference.has_items):
        return bare
    text = prose.without_questions(_plain(text))
    if reference.tree.kind in ("words", "choice"):
        return Answer(_offered_words(text, reference.tree))
    text, base = _without_base(text)
    thousands = _separator(text) if reference.has_items else ", ?"
    formulas = prose.offered(prose.find_formulas(join_numbers(text, thousands), reference.names))
    if not formulas:
        raise Rejected("no_answer", "No number or formula is given as the answer.")
    if any(formula.denied for formula in formulas):
        raise Rejected("negated", "It is denied, or given only as a bound.")
    answer = _parsed(formulas, base)
    if len(formulas) == 1 and (formulas[0].before.strip() or answer.tree.kind == "relation"):
        stated = formulas[0].text
        return replace(answer, text=stated if answer.names else stated.rpartition("=")[2].strip())
    return answer


def read_reference(reference: Any) -> Answer:
    """Read a reference, given as text or as a Python number. Raises BadReferenceError if it cannot."""
    text = reference.strip() if isinstance(reference, str) else _number_text(reference)
    try:
        return _read_reference(text)
    except Rejected as error:
        shown = text if len(text) <= 80 else text[:77] + "..."
        raise BadReferenceError(f"Cannot read the reference '{shown}'. {error}") from None


def _number_text(reference: Any) -> str:
    if isinstance(reference, bool) or not isinstance(reference, Complex | Decimal):
        raise BadReferenceError(f"A math reference is text or a number, not {reference!r:.80}.")
    if isinstance(reference, Integral):
        return str(Decimal(int(reference)))  # str() refuses integers of over 4,300 digits.
    if isinstance(reference, Rational):
        return f"{_number_text(reference.numerator)}/{_number_text(reference.denominator)}"
    if isinstance(reference, Real | Decimal):
        return str(reference)
    return f"{reference.real} + {reference.imag} i"


@lru_cache(maxsize=4096)
def _read_reference(text: str) -> Answer:
    if bare := _bare_number(text, commas=True):
        return bare
    written, text = text, _plain(text)
    if choice := _CHOICE.fullmatch(text):
        return Answer(Node("choice", text=(choice[1] or choice[2]).lower()))
    if re.search(r"\bs?nan\b", text, re.I):
        raise Rejected("unreadable", "It is not a number.")
    text, base = _without_base(text)
    formulas = prose.find_formulas(join_numbers(text, _separator(text)), None)
    if not formulas or (text.isalpha() and len(text) > 1 and "\\text" in written):
        words = _WORDS.findall(text)
        is_phrase = re.fullmatch(r"[\w\s,'-]+", text) and not prose.COPULA.search(text)
        if not (is_phrase and 0 < len(words) <= (6 if "\\text" in written else 3)):
            raise Rejected("unreadable", "It is not a number, a formula or a phrase of a few words.")
        return Answer(_words(text))
    gaps = " ".join(formula.before for formula in formulas)
    labelled = set(_WORDS.findall(gaps)) <= {"and", "or"} and len(formulas[-1].after.split()) <= 3
    if not labelled or re.search(r"[^\w\s.]", formulas[-1].after) or formulas[-1].denied:
        raise Rejected("unreadable", "It is a sentence: give the answer alone.")
    answer = _parsed(formulas, base)
    _check_values(answer.tree, Calculator())
    return answer


def _check_values(node: Node, calculator: Calculator) -> None:
    if node.kind in (*COLLECTIONS, "relation", "ratio"):
        for part in node.parts:
            _check_values(part, calculator)
    else:
        calculator.values(node)


def _bare_number(text: str, commas: bool) -> Answer | None:
    found = _BARE_NUMBER.fullmatch(text)
    if not found or ("," in text and not commas):
        return None
    value = number(found[2].replace(",", "") + (found[3] or ""))
    return Answer(Node("negative", (value,)) if found[1] else value, text=text[found.start(1) :].rstrip("."))


def _plain(text: str) -> str:
    if len(text) > MAX_CHARACTERS or len(re.sub(r"\d+", "", text)) > MAX_NON_DIGITS:
        raise Rejected("too_complex", "It is too long to be an answer.")
    return plain(text)


def _separator(text: str) -> str:
    """A comma if it can only separate thousands, as in `58,500` or `(1,000, 2)` but not `(3,250)`."""
    joined = join_numbers(text, ",")
    splits_items = re.search(r",\S", joined) or re.search(r"(?:[(\[]|^\{)[\d.-]+[)\]}]", joined)
    return "" if splits_items else ","


def _without_base(text: str) -> tuple[str, frozenset[str]]:
    """A base is kept like a unit: the digits of 52_8 are the answer, not their value in base ten."""
    found = _BASE.search(text)
    bases = {f"base {found[2] or found[3]}"} - {"base 10"} if found else set()
    return _BASE.sub(r"\1", text), frozenset(bases)


def _parsed(formulas: list[prose.Formula], base: frozenset[str]) -> Answer:
    tokens = [token for formula in formulas for token in formula.tokens]
    if len(tokens) > MAX_TOKENS or tokens.count("±") > 4:
        raise Rejected("too_complex", "It has too many parts to be an answer.")
    items = [item for formula in formulas for item in _both_signs(parse(formula.tokens))]
    joined_by = "or" if any(HEDGE.search(formula.before) for formula in formulas[1:]) else ""
    tree = items[0] if len(items) == 1 else Node("list", tuple(items), joined_by)
    return Answer(tree, base.union(*(formula.units for formula in formulas)))


def _both_signs(node: Node) -> list[Node]:
    """Every formula that the ± signs stand for."""
    if node.kind == "set":
        return [Node("set", tuple(item for part in node.parts for item in _both_signs(part)))]
    if node.kind == "plus_minus":
        return [item for value in _both_signs(node.parts[0]) for item in (value, Node("negative", (value,)))]
    return [Node(node.kind, parts, node.text) for parts in product(*map(_both_signs, node.parts))]


def _words(text: str) -> Node:
    """A phrase, or an unordered list of them, without case or articles."""
    items = re.split(r",|\band\b", re.sub(r"\b(?:an?|the)\s+(?=\w)", "", text.casefold()))
    return Node("words", text=", ".join(sorted(" ".join(re.findall(r"\w+", item)) for item in items)))


def _offered_words(text: str, reference: Node) -> Node:
    *lead, phrase = prose.COPULA.split(text)
    if HEDGE.search(text) and not HEDGE.search(reference.text):
        raise Rejected("hedged", "It offers alternatives.")
    if is_denied(" is ".join(lead), ""):
        raise Rejected("negated", "It is denied.")
    if not re.search(r"\w", phrase):
        raise Rejected("no_answer", "No word is given as the answer.")
    if reference.kind == "words":
        return _words(re.sub(r"(?:입니다|이에요|예요|이다)\W*$", "", phrase))
    # A choice may carry its text, as in "(B) 12", but no other letter may be named.
    choice = re.match(r"[\s({]*(?:(?:option|choice)[\s(]+)?([a-h])\s*(?:[).}]|$|번|입니다)", phrase, re.I)
    if choice and set(re.findall(r"\b[A-H]\b(?!:)", text, re.A)) - {choice[1].upper()}:
        raise Rejected("hedged", "It names more than one choice.")
    denied = choice and is_denied("", phrase[choice.end() :])
    return Node("choice", text=choice[1].lower()) if choice and not denied else _words(phrase)
