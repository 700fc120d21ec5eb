"""Finds the code in a completion, and brings each form of reference to one shape. Runs nothing."""

import json
import re
from collections.abc import Mapping
from typing import Any

from rlvr_kit.errors import BadReferenceError
from rlvr_kit.verifiers.extract import without_thinking

_OPENING = re.compile(r"(?:([ \t]*)|.*[:.>] ?)(`{3,}|~{3,})[ \t]*([\w+#-]*)[^`~]*")
_PYTHON = re.compile(r"(?:i?python|py)[\d.]*|", re.I)
_STARTS_AS_CODE = re.compile(r"\s*(?:def|class|import|from|async) ")
_HAS_CODE = re.compile(r"^[ \t]*(?:def|class|import|return|raise|yield|pass|while)\b|\w\(|=", re.M)
_FORMS = """Give {"tests": ["assert ...", ...]}, {"tests": [{"stdin": ..., "stdout": ...}, ...]} \
or {"test": "def check(candidate): ...", "entry_point": ...}."""


def find_code(completion: str) -> tuple[str | None, bool]:
    """The last block of Python, or else the bare text. Also whether it lacks a closing fence."""
    text = re.sub(r"\A\s*<answer>|</answer>\s*\Z", "", without_thinking(completion)).replace("\r\n", "\n")
    # In bare code, an indented fence is part of a docstring.
    bare = _STARTS_AS_CODE.match(text)
    lines: list[str] = []
    closed, fence, depth, is_python, first = None, "", 0, True, True
    for line in text.split("\n"):
        if fence:
            body = line.rstrip().rstrip(fence[0])
            if line.rstrip().endswith(fence) and (body.strip() or len(body) < depth + 4):
                closed = "\n".join([*lines, body]) if is_python else closed
                lines, fence = [], ""
                continue
        elif (
            ("```" in line or "~~~" in line)
            and (opening := _OPENING.fullmatch(line[-500:]))
            and not (bare and line[:1].isspace())
        ):
            before = "\n".join(lines)
            if (
                first
                and not opening[3]
                and (bare or before.lstrip("\n")[:1].isspace())
                and _HAS_CODE.search(before)
            ):
                closed, lines, first = before, [], False  # The prompt opened this block.
                continue
            fence, depth, is_python = opening[2], len(opening[1] or ""), bool(_PYTHON.fullmatch(opening[3]))
            lines, first = [], False
            continue
        lines.append(line)
    rest = "\n".join(lines)
    # After a finished block, an unfinished one counts only if it starts the answer anew.
    if fence and is_python and (closed is None or re.search(r"^(?:def|class) ", rest, re.M)):
        code, unmarked = rest, True
    elif first:
        code, unmarked = rest if _HAS_CODE.search(rest) else "", True
    else:
        code, unmarked = closed or "", closed is None
    return (code.strip("\n").rstrip() if code.strip() else None), unmarked


def read_reference(reference: Any) -> tuple[str, list[list[str]]]:
    """The asserts as JSON, or the stdin and stdout pairs."""
    if isinstance(reference, list | tuple):
        reference = {"tests": reference}
    if not isinstance(reference, Mapping):
        raise BadReferenceError(f"{reference!r:.80} is not a reference for code. {_FORMS}")
    texts = {name: reference.get(name) or "" for name in ("test", "entry_point", "prompt", "setup")}
    tests = reference.get("tests")
    if tests is None and isinstance(inputs := reference.get("inputs"), list):
        if not isinstance(outputs := reference.get("outputs"), list) or len(inputs) != len(outputs):
            raise BadReferenceError("The reference needs one of its outputs for each of its inputs.")
        tests = list(zip(inputs, outputs, strict=True))
    tests = [] if tests is None else tests.tolist() if hasattr(tests, "tolist") else tests
    if not (isinstance(tests, list | tuple) and all(isinstance(text, str) for text in texts.values())):
        raise BadReferenceError(f"In a reference, tests is a list and the rest is text. {_FORMS}")
    if not (tests or texts["test"]):
        raise BadReferenceError(f"The reference has no tests. {_FORMS}")
    if all(isinstance(test, str) for test in tests):
        return json.dumps({**texts, "tests": [test.strip() for test in tests]}), []
    return "", list(map(_pair, tests))


def _pair(test: Any) -> list[str]:
    pair = test
    if isinstance(test, Mapping):
        pair = test.get("stdin", test.get("input", "")), test.get("stdout", test.get("output"))
    if not (
        isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(text, str) for text in pair)
    ):
        raise BadReferenceError(f"{test!r:.80} is not a pair of texts for stdin and stdout. {_FORMS}")
    return list(pair)
