"""Starts workers, hands them jobs, and replaces those that die. Runs in the caller's process.

Workers are fresh interpreters, never forks, so they share no memory, threads or CUDA state with the caller.
"""

import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlvr_kit.errors import VerifierError
from rlvr_kit.verifiers.code import syscalls
from rlvr_kit.verifiers.code.link import TESTS_TIMED_OUT, receive, send

Job = tuple[str | None, str, Any, float]
"""The code, the asserts as JSON, the stdin and stdout pairs, and the seconds allowed."""
Result = Sequence[Any]
"""The score, reason and detail."""

# The stand-in package lets a worker import its few modules without the rest of the kit.
_BOOT = f"""import sys
sys.modules["rlvr_kit"] = sys.modules[{__package__!r}] = package = type(sys)({__package__!r})
package.__path__ = [sys.argv.pop()]
from {__package__}.link import receive
from {__package__}.supervisor import main
main(receive(0))"""
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    # Each thread and heap reserves address space, which counts as memory.
    **dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX"), "1"),
}
_SYSTEM_FILES = ("/dev/null", "/dev/urandom", "/etc/ld.so.cache", "/usr/share/zoneinfo")
_FOR_TESTS = ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py")


def _readable(packages: Sequence[str]) -> tuple[list[str], list[str]]:
    """What code may read, and the folders that hold its packages. Other packages could hold test data."""
    specs = filter(None, map(find_spec, packages))
    homes = [Path((spec.submodule_search_locations or [spec.origin or ""])[0]) for spec in specs]
    libraries = {
        Path(top, name)
        for top in ("/", "/usr", sys.base_prefix, sys.base_exec_prefix)
        for name in ("lib", "lib64")
    }
    hidden = [found.resolve() for folder in libraries for found in folder.glob("python*/*-packages")]

    def without_hidden(path: Path) -> list[Path]:
        if not any(folder.is_relative_to(path.resolve()) for folder in hidden):
            return [path]
        return (
            [] if path.resolve() in hidden else [p for child in path.iterdir() for p in without_hidden(child)]
        )

    paths = [path for folder in libraries for path in without_hidden(folder)]
    paths += [*map(Path, _SYSTEM_FILES), *homes, *(home.with_suffix(".libs") for home in homes)]
    return sorted({str(path) for path in paths if path.exists()}), sorted(
        {str(home.parent) for home in homes}
    )


class WorkerDied(Exception):
    def __init__(self, timed_out: bool, message: str) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Worker:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.folder = None if "namespaces" in settings["level"] else tempfile.mkdtemp(prefix="rlvr-kit-")
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-SsP", "-Xutf8", "-c", _BOOT, str(Path(__file__).parent)],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd="/",
                env=_ENVIRONMENT | {name: os.environ[name] for name in {"LD_LIBRARY_PATH"} & set(os.environ)},
                start_new_session=True,
            )
        self.settings: dict[str, Any] | None = settings | {"folder": self.folder}

    def ask(self, job: Job) -> Result:
        # The supervisor keeps the time. This backstop is for a worker that is itself stuck.
        backstop = struct.pack("ll", int(min(60 + 50 * job[3], 2**30)), 0)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, backstop)
        try:
            if self.settings:
                send(self.socket.fileno(), self.settings)
                receive(self.socket.fileno())
                self.settings = None
            send(self.socket.fileno(), job)
            return receive(self.socket.fileno())
        except (OSError, EOFError) as error:
            message = self.close()
            stuck = isinstance(error, BlockingIOError) and not self.settings
            raise WorkerDied(stuck or self.process.returncode == TESTS_TIMED_OUT, message) from None

    def hang_up(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> str:
        """End the worker and all that it started, and give its last words."""
        self.hang_up()
        self.socket.close()
        try:
            output = self.process.communicate(timeout=10)[0]
        except subprocess.TimeoutExpired:
            self.process.kill()
            output = self.process.communicate()[0]
        if self.folder:
            with suppress(RecursionError):
                shutil.rmtree(self.folder, ignore_errors=True)
        return output.decode(errors="replace").strip().rpartition("\n")[2] or "the worker died"


class Pool:
    """Up to `size` workers, started as they are needed. Any thread may use it."""

    def __init__(self, level: str, size: int, memory_mb: int, packages: Sequence[str]) -> None:
        readable, folders = _readable([*packages, *_FOR_TESTS])
        self.size = size
        self.settings = {
            "level": level,
            "memory_mb": memory_mb,
            "packages": packages,
            "package_folders": folders,
            "readable": readable,
            "filters": syscalls.filters(level),
            "own_pid": syscalls.OWN_PID,
        }
        self._reset()

    def _reset(self) -> None:
        self.owner = os.getpid()
        self.idle: list[Worker] = []
        self.slots = threading.Semaphore(self.size)

    def run(self, jobs: Sequence[Job]) -> list[Result]:
        if self.owner != os.getpid():  # After a fork, the workers are still the parent's.
            self._reset()
        results: list[Result] = [()] * len(jobs)
        waiting = deque(enumerate(jobs))
        busy: set[Worker] = set()
        abandoned = threading.Event()

        def work() -> None:
            with self.slots, suppress(IndexError):
                while True:
                    number, job = waiting.popleft()
                    results[number] = self._run(job, busy, abandoned)

        if (count := min(self.size, len(jobs))) <= 1:
            work()
            return results
        with ThreadPoolExecutor(count) as threads:
            try:
                for future in [threads.submit(work) for _ in range(count)]:
                    future.result()
            finally:  # On an error or Ctrl-C, do not wait for the rest.
                abandoned.set()
                waiting.clear()
                for worker in list(busy):
                    worker.hang_up()
        return results

    def _run(self, job: Job, busy: set[Worker], abandoned: threading.Event) -> Result:
        deaths = 0
        while not abandoned.is_set():
            try:
                worker = self.idle.pop()
            except IndexError:
                worker = Worker(self.settings)
            fresh = bool(worker.settings)
            busy.add(worker)
            try:
                result = worker.ask(job)
            except WorkerDied as death:
                if death.timed_out:
                    return 0.0, "timeout", "The tests ran over the time limit."
                if (deaths := deaths + fresh) < 2:
                    continue
                if worker.settings:
                    raise VerifierError(f"The sandbox cannot start: {death}") from None
                return 0.0, "exception", "It crashed the process that runs the tests, twice."
            except BaseException:
                worker.close()
                raise
            finally:
                busy.discard(worker)
            self.idle.append(worker)
            return result
        return ()

    def close(self) -> None:
        while self.idle and self.owner == os.getpid():
            self.idle.pop().close()
