"""What runs in an answer's process. Nothing here is trusted: the answer can rewrite all of it."""

import atexit
import marshal
import os
import sys
from types import ModuleType

from rlvr_kit.verifiers.code.link import CHANNEL, Link


def serve() -> None:
    module = ModuleType("solution")

    def load(programs: bytes, entry_point: str, stdin: str | None) -> None:
        if stdin is not None:
            module.__name__ = "__main__"
            os.pwrite(0, stdin.encode(errors="replace"), 0)
        sys.modules[module.__name__] = module
        prompt, program = marshal.loads(programs)
        if prompt:
            exec(prompt, vars(module))
            vars(module).pop(entry_point, None)
        try:
            exec(program, vars(module))
        except SystemExit as error:
            if stdin is None or error.code:
                raise
        if stdin is not None:
            # What Python does when a script ends. Clearing the names flushes files such as open(1, "w").
            if "threading" in sys.modules:
                sys.modules["threading"]._shutdown()
            atexit._run_exitfuncs()
            link.flush()
            vars(module).clear()

    link = Link(CHANNEL, vars(module).get, {"load": load, "find": lambda name: eval(name, vars(module))})
    link.wait()
