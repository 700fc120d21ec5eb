"""What runs in an answer's process. Nothing here is trusted: the answer can rewrite all of it."""

import atexit
import marshal
import os
import sys
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from rlvr_kit.verifiers.code.link import CHANNEL, Link
from rlvr_kit.verifiers.code.values import Call

# Made before the fork, since each page that a new process writes to must be copied.
_module = ModuleType("solution")
_names = vars(_module)


def _load(programs: bytes, entry_point: str, stdin: str | None) -> None:
    if stdin is not None:
        _module.__name__ = "__main__"
        os.pwrite(0, stdin.encode(errors="replace"), 0)
        if b"/dev/std" in programs:
            _names["open"] = _open
    sys.modules[_module.__name__] = _module
    prompt, program = marshal.loads(programs)
    if prompt:
        exec(prompt, _names)
        _names.pop(entry_point, None)
    try:
        exec(program, _names)
    except SystemExit as error:
        if stdin is None or error.code:
            raise
    if stdin is not None:
        # What Python does when a script ends. Clearing the names flushes files such as open(1, "w").
        if "threading" in sys.modules:
            sys.modules["threading"]._shutdown()
        atexit._run_exitfuncs()
        _link.flush()
        sys.stdout = sys.__stdout__
        _link.flush()
        _names.clear()


def _open(file: Any, *arguments: Any, **options: Any) -> Any:
    """The sandbox has no /dev/stdin or /dev/stdout."""
    streams = {"/dev/stdin": 0, "/dev/stdout": 1, "/dev/stderr": 2}
    return open(os.dup(streams[file]) if file in streams else file, *arguments, **options)  # noqa: PTH123


def _dataclasses(function: str, options: dict[str, Any], *arguments: Any) -> Any:
    return getattr(import_module("dataclasses"), function)(*arguments, **options)


def _find(name: str) -> Any:
    return _names[name] if name.isidentifier() else eval(name, _names)


class _AnswerLink(Link):
    def handle(self, value: Any, call: Call) -> list[Any]:
        # The judge never believes such an object. This also denies it the tests that any true value passes.
        equals_anything = False
        with suppress(Exception):
            equals_anything = (value == object()) is True
        if equals_anything:
            raise TypeError("the result claims to equal everything")
        return super().handle(value, call)


_link = _AnswerLink(CHANNEL, _names.get, {"load": _load, "find": _find, "dataclasses": _dataclasses})
serve = _link.wait
