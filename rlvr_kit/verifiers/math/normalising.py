"""Reads an answer or a reference into an Answer: a tree and its units, free of how it was written."""

import re
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, lru_cache
from itertools import product
from numbers import Complex, Integral, Rational, Real
from typing import Any

from rlvr_kit.errors import BadReferenceError
from rlvr_kit.verifiers.extract import HEDGE
from rlvr_kit.verifiers.math import prose, words
from rlvr_kit.verifiers.math.evaluate import Calculator
from rlvr_kit.verifiers.math.grammar import Node, number, parse
from rlvr_kit.verifiers.math.notation import NAMES, join_numbers, plain
from rlvr_kit.verifiers.math.units import Units
from rlvr_kit.verifiers.rejection import Rejected

MAX_CHARACTERS, MAX_TOKENS = 25_000, 500
MAX_SYMBOLS = 2_000
"""Characters, with each run of digits counted as one."""
COLLECTIONS = ("list", "set", "tuple", "matrix", "union")

# Most answers are a bare number, which needs no parser and may be of any length.
_BARE_NUMBER = re.compile(r"(?:A: |#### )?(-?)([1-9]\d{0,2}(?:,\d{3})++|\d++)(\.\d++)?\.?", re.ASCII)
_CHOICE = re.compile(r"\(\s*([A-Ha-h])\s*\)|([A-H]|[IVX]{2,4})|\(([A-H])\)\s.*")
_PLACEHOLDER = re.compile(
    r"^(?:None|(?:DIV/0|VALUE|REF|NUM)!|NAME\?)$|(?i:\b(?:s?nan|null|n/a|todo|tbd|see|don't)\b)"
)
_EXCLAMATION = re.compile(
    rf"(\b(?:(?:is|are|equals):?|(?!(?:{'|'.join(NAMES)}) )[A-Za-z]{{3,}}|[A-Za-z]+'s) [-$]?[\d.,]+)!+$"
)
_POINT = re.compile(rf"(?:^|{prose.COPULA.pattern})\s*+[(\[][-\d, ]+[)\]][\s.]*$", re.I)
_AND_A_FRACTION = re.compile(r"(?<=\d)\s+and\s+(?=\d+/\d|frac)")
_NOT_AN_ANSWER = "It should be a number, a formula or a few words, with no sentence around it."
_BASE = re.compile(r"(?<![\w.])(\d+)_(?:\{\s*(\d+)\s*\}|(\d+))")


@dataclass(frozen=True)
class Answer:
    """An answer or a reference, ready to compare."""

    tree: Node
    units: Units = ()
    text: str = field(default="", compare=False, repr=False)
    """How a reference was written, or the part of a sentence that states the answer."""

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(node.text.split("_")[0] for node in self.tree.walk() if node.kind == "name")

    @cached_property
    def has_items(self) -> bool:
        return any(node.kind in COLLECTIONS for node in self.tree.walk())


def normalise(text: str, reference: Answer | None = None) -> Answer:
    """Read the answer that `text` offers. The reference's shape settles what commas and letters mean.

    Raises Rejected, with a reason, if the text offers no answer that can be compared.
    """
    reference = reference or Answer(number("0"))
    if text and text == reference.text:
        return reference
    if bare := _bare_number(text, commas=not reference.has_items):
        return bare
    text = prose.without_questions(_plain(text))
    if reference.tree.kind == "words":
        return Answer(words.offered_words(text, reference.tree))
    text, base = _without_base(text)
    if not any(node.kind == "factorial" for node in reference.tree.walk()):
        text = _EXCLAMATION.sub(r"\1", text)
    if not reference.has_items:
        text = _AND_A_FRACTION.sub(" ", text)
    has_items = reference.has_items or _POINT.search(text)  # (4, 500) is not 4500.
    text = join_numbers(text, _separator(text, listed=True) if has_items else ", ?")
    formulas = prose.offered(prose.find_formulas(text, reference.names - {"pi"}))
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
        raise BadReferenceError(f"Cannot read the reference '{shown}'. {error.detail}") from None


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
def _read_reference(written: str) -> Answer:
    if bare := _bare_number(written, commas=True):
        return bare
    text, base = _without_base(_plain(written))
    if _PLACEHOLDER.search(text):
        raise Rejected("unreadable", "It stands for a missing value.")
    if choice := _CHOICE.fullmatch(text):
        return Answer(words.phrase("".join(choice.groups(""))), text=written)
    formulas = prose.find_formulas(join_numbers(text, _separator(text)), None)
    is_text = bool(re.fullmatch(r"\\text\w*\{[^{}]*\}", written))
    if not formulas or (is_text and re.match(r"[A-Za-z]{2,}(?: |$)", text)):
        is_phrase = re.fullmatch(r"\w[\w\s,'-]*", text) and not prose.COPULA.search(text)
        if not is_phrase or len(text.split()) > (6 if is_text else 3):
            raise Rejected("unreadable", _NOT_AN_ANSWER)
        return Answer(words.phrase(text), text=written)
    listed = all(re.fullmatch(r"(?:[\s,;$€£₩¥₹]|and|or|USD)*", formula.before) for formula in formulas)
    label = formulas[-1].after
    if not listed or not re.fullmatch(r"\s*(?:\w+\b\s*){0,3}\.?", label) or prose.COPULA.search(label):
        raise Rejected("unreadable", _NOT_AN_ANSWER)
    answer = _parsed(prose.offered(formulas), base)
    _check_values(answer.tree, Calculator())
    return replace(answer, text=written)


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
    return _short(plain(_short(text)))  # Unicode can grow as it is rewritten.


def _short(text: str) -> str:
    if len(text) > MAX_CHARACTERS or len(re.sub(r"\d+", "0", text)) > MAX_SYMBOLS:
        raise Rejected("too_complex")
    return text


def _separator(text: str, listed: bool = False) -> str:
    """A comma if it can only separate thousands, as in `58,500` or `(1,000, 2)` but not `(3,250)`."""
    joined = join_numbers(text, ",")
    if listed and not re.search(r"[,;]|\b(?:and|or)\b", joined):
        return ""
    return "" if re.search(r",\S|(?:[(\[]|^\{)[\d.-]+[)\]}]", joined) else ","


def _without_base(text: str) -> tuple[str, Units]:
    """A base is kept like a unit: the digits of 52_8 are the answer, not their value in base ten."""
    bases = {f"base {braced or bare}" for _, braced, bare in _BASE.findall(text)} - {"base 10"}
    return _BASE.sub(r"\1", text), tuple(sorted(bases))


def _parsed(formulas: list[prose.Formula], base: Units) -> Answer:
    tokens = [token for formula in formulas for token in formula.tokens]
    if len(tokens) > MAX_TOKENS or tokens.count("±") > 4:
        raise Rejected("too_complex")
    if len({"%" in formula.units for formula in formulas}) > 1:  # "50% or 0.5" is one answer.
        formulas = [
            replace(f, tokens=[*f.tokens, "/", "100"], units=()) if "%" in f.units else f for f in formulas
        ]
    items = [item for formula in formulas for item in _both_signs(parse(formula.tokens))]
    joined_by = "or" if any(HEDGE.search(formula.before) for formula in formulas[1:]) else ""
    tree = items[0] if len(items) == 1 else Node("list", tuple(items), joined_by)
    return Answer(tree, base + tuple(dict.fromkeys(unit for formula in formulas for unit in formula.units)))


def _both_signs(node: Node) -> list[Node]:
    """Every formula that the ± signs stand for."""
    if node.kind == "set":
        return [Node("set", tuple(item for part in node.parts for item in _both_signs(part)))]
    if node.kind == "plus_minus":
        return [item for value in _both_signs(node.parts[0]) for item in (value, Node("negative", (value,)))]
    return [Node(node.kind, parts, node.text) for parts in product(*map(_both_signs, node.parts))]
