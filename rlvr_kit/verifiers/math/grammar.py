"""Parses one formula in plain notation into a tree. Nothing is evaluated here."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from lark import Lark, LarkError, Transformer

from rlvr_kit.verifiers.math.notation import FUNCTIONS, GREEK
from rlvr_kit.verifiers.rejection import Rejected

MAX_DEPTH = 40

_GRAMMAR = rf"""
?start: RELATION? relation -> last
?relation: ratio (RELATION ratio)*
?ratio: union (":" union)*
?union: sum ("∪" sum)*
?sum: product term*
term: SIGN product
?product: signed | product "*" signed -> times | product "/" signed -> quotient | product power -> times
?signed: power | SIGN signed -> term
?power: postfix | postfix "^" signed
?postfix: atom | postfix "!" -> factorial
?atom: leaf | OPEN items CLOSE -> brackets
    | "matrix" OPEN items (";" items)* CLOSE -> matrix
    | "binom" braces braces -> binomial
    | function OPEN relation CLOSE -> call_brackets
    | function argument -> call
?leaf: number | braces | "∞" -> infinity | "∅" -> empty
    | NAME ("_" script)? -> name
    | "frac" script script -> quotient
    | "sqrt" atom -> root | "cbrt" atom -> cube_root
    | "root" relation CLOSE atom -> nth_root
?braces: "{{" items "}}" -> braces
?script: number | braces | NAME -> name
number: NUMBER
function: FUNCTION ("_" script)? ["^" script]
?argument: factor | argument factor -> times
?factor: leaf | leaf "^" signed -> power | leaf "!" -> factorial
items: relation ("," relation)*

FUNCTION.2: /({"|".join(FUNCTIONS)}|abs|floor|ceil)\b/
NAME: /(pi|{"|".join(GREEK)}|[A-Za-z])\b/
NUMBER: /[\d.]+([eE][-+]?\d+)?/
RELATION: /[=<>≤≥≠≈∈]/
SIGN: /[-+±]/
OPEN: /[(\[]/
CLOSE: /[)\]]/
%ignore " "
"""


class Node(NamedTuple):
    """A parsed formula. `text` holds a number's digits, a name, a pair of brackets or a chain's relations."""

    kind: str
    parts: tuple["Node", ...] = ()
    text: str = ""

    def walk(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def __repr__(self) -> str:
        if self.kind in ("number", "name"):
            return self.text
        return f"{self.kind}({', '.join(filter(None, [self.text, *map(repr, self.parts)]))})"


def number(text: str) -> Node:
    return Node("number", text=text)


def _node(kind: str) -> Callable[[Any, list[Node]], Node]:
    return lambda _, parts: Node(kind, tuple(parts))


class _Builder(Transformer[Any, Node]):
    """Turns each rule of the grammar into a Node as soon as it is parsed."""

    ratio, union, sum, quotient = map(_node, ["ratio", "union", "sum", "quotient"])
    factorial, binomial, items = map(_node, ["factorial", "binomial", "list"])
    infinity, empty = _node("infinity"), _node("set")

    def last(self, parts: list[Node]) -> Node:
        if len(parts) == 2 and parts[0] not in ("=", "≈", "∈"):
            raise LarkError("A bound needs a variable.")
        return parts[-1]

    def relation(self, parts: list[Any]) -> Node:
        return Node("relation", tuple(parts[::2]), "".join(parts[1::2]))

    def number(self, parts: list[str]) -> Node:
        return number(str(parts[0]))

    def name(self, parts: list[Any]) -> Node:
        name, *subscript = parts
        _check_depth(Node("list", tuple(subscript)))
        return Node("name", text="_".join([name, *map(repr, subscript)]))

    def term(self, parts: list[Any]) -> Node:
        sign, value = parts
        return value if sign == "+" else Node("negative" if sign == "-" else "plus_minus", (value,))

    def times(self, parts: list[Node]) -> Node:
        left, right = parts
        # Only a small factor is copied into each cell, or a product of matrices would grow exponentially.
        if right.kind == "matrix" and not any(islice(left.walk(), 8, None)):
            rows = (tuple(Node("product", (left, cell)) for cell in row.parts) for row in right.parts)
            return Node("matrix", tuple(Node("list", row) for row in rows))
        return Node("product", (*left.parts, right) if left.kind == "product" else (left, right))

    def power(self, parts: list[Node]) -> Node:
        base, exponent = parts
        if base.kind in ("tuple", "matrix") and exponent == Node("name", text="T"):
            rows = [row.parts for row in base.parts if row.kind in ("tuple", "list")] or [base.parts]
            if len(set(map(len, rows))) == 1 and (rows == [base.parts] or len(rows) == len(base.parts)):
                return Node("matrix", tuple(Node("list", column) for column in zip(*rows, strict=True)))
        return Node("power", (base, exponent))

    def braces(self, parts: list[Node]) -> Node:
        items = parts[0].parts
        return items[0] if len(items) == 1 else Node("set", items)

    def brackets(self, parts: list[Any]) -> Node:
        opening, items, closing = parts
        if len(items.parts) == 1 and opening + closing in ("()", "[]"):
            return items.parts[0]
        return Node("tuple", items.parts, opening + closing)

    def matrix(self, parts: list[Any]) -> Node:
        return Node("matrix", tuple(parts[1:-1]))

    def nth_root(self, parts: list[Node]) -> Node:
        return Node("power", (parts[-1], Node("quotient", (number("1"), parts[0]))))

    def root(self, parts: list[Node]) -> Node:
        return self.nth_root([number("2"), *parts])

    def cube_root(self, parts: list[Node]) -> Node:
        return self.nth_root([number("3"), *parts])

    def function(self, parts: list[Any]) -> list[Any]:
        return parts

    def call(self, parts: list[Any]) -> Node:
        (name, *base, exponent), argument = parts
        name = name.replace("arc", "a").replace("ln", "log")
        if exponent == Node("negative", (number("1"),)) and name in ("sin", "cos", "tan"):
            name, exponent = f"a{name}", None
        value = Node("call", (argument, *base), name)
        return Node("power", (value, exponent)) if exponent else value

    def call_brackets(self, parts: list[Any]) -> Node:
        return self.call([parts[0], parts[2]])


_PARSER = Lark(_GRAMMAR, parser="lalr", lexer="basic", transformer=_Builder())


def parse(tokens: list[str]) -> Node:
    """The tree of one formula. Raises Rejected if it is not well formed, or is nested too deeply."""
    try:
        tree: Any = _PARSER.parse(" ".join(_disambiguated(tokens)).replace("sqrt [", "root"))
    except LarkError:
        raise Rejected("unreadable") from None
    _check_depth(tree)
    return tree


def _check_depth(tree: Node) -> None:
    level = [tree]
    for _ in range(MAX_DEPTH):
        level = [part for node in level for part in node.parts]
    if level:
        raise Rejected("too_complex")


def _disambiguated(tokens: list[str]) -> Iterator[str]:
    """Settle what an LALR grammar cannot: which bars open, and that "1 2" is no product."""
    open_bars, previous, earlier = 0, "(", ""
    for token in tokens:
        if token[-1].isdigit() and previous[-1].isdigit() and earlier not in ("^", "_"):
            raise Rejected("hedged")
        if token == "|":
            closes = open_bars and (previous[-1].isalnum() or previous in ")]}!")
            token, open_bars = (")", open_bars - 1) if closes else ("abs (", open_bars + 1)
        yield token
        previous, earlier = token, previous
