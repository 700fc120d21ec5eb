"""Compiles an answer, which is either a whole program or the rest of the task's prompt. Runs nothing."""

import ast
import marshal
import re
from contextlib import suppress
from functools import lru_cache
from textwrap import dedent, indent
from types import CodeType

UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
_DEFINED = re.compile(r"^(?:async +)?(?:def +|class +|(?=\w+ *=))(\w+)", re.M)


def compile_answer(code: str, prompt: str, entry_point: str) -> str:
    """The prompt's code, if the answer does not include it, and the answer's, marshalled, in hex."""
    indented = code.lstrip("\n").startswith((" ", "\t"))
    whole = dedent(code) if indented else code
    readings = [(whole, "" if code.startswith(prompt.strip()) else prompt)]
    if prompt and entry_point.partition("(")[0] not in _DEFINED.findall(whole):
        continued = [(prompt + code, ""), (f"{prompt}\n{code}", "")]
        # A chat model may drop the indentation of its first line, or of every line.
        mended = [
            (f"{prompt.rstrip()}\n{body}", "") for body in (indent(whole, "    "), f"    {code.lstrip()}")
        ]
        readings = (continued + readings if indented else readings + continued) + mended
    errors = []
    for source, before in readings:
        try:
            return marshal.dumps((compile_prompt(before), compile(source, "<answer>", "exec"))).hex()
        except UNREADABLE as error:
            errors.append(error)
    raise errors[0]


@lru_cache(256)
def compile_prompt(prompt: str, finished_only: bool = False) -> CodeType | None:
    """The prompt as code, or None if it is not code."""
    for ending in ("", "\n    pass", "\n        pass") if prompt else ():
        with suppress(*UNREADABLE):
            tree = ast.parse(prompt + ending)
            tree.body = [node for node in tree.body if not (finished_only and _is_stub(node))]
            return compile(tree, "<prompt>", "exec")
    return None


def _is_stub(node: ast.stmt) -> bool:
    """Whether this is a definition that is left for the answer to finish."""
    if isinstance(node, ast.ClassDef):
        return any(map(_is_stub, node.body))
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and all(
        re.match(r"pass$|\.\.\.$|['\"]|raise NotImplementedError", ast.unparse(line)) for line in node.body
    )
