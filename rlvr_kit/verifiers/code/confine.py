"""Asks the Linux kernel to confine a process: namespaces, Landlock, seccomp, capabilities and limits.

The slow parts happen once for a worker, so that `enter` is a few system calls. Any step that fails raises.
"""

# pathlib would make every fork slower.
# ruff: noqa: PTH101, PTH102, PTH103, PTH110, PTH112, PTH120, PTH123
import ctypes
import os
import resource
import struct
import sys
from collections.abc import Callable
from typing import Any

Step = tuple[Any, tuple[Any, ...]]
FILE_BYTES = 32 * 2**20
SCRATCH_BYTES = 64 * 2**20
SCRATCH_FILES = 1024
THREADS = 256
OPEN_FILES = 64
JUDGE_MEMORY = 2**30

_libc = ctypes.CDLL(None, use_errno=True)
_MOUNTS_NETWORK_IPC_HOSTNAME, _USERS = 0x4C020000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _ALL_PRIVATE = 1, 32, 4096, 0x44000
_DEATH_SIGNAL, _DUMPABLE, _SECCOMP, _NO_NEW_PRIVILEGES = 1, 4, 22, 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _READ_FILE, _READ_FOLDER = 2, 4, 8


def _call(name: str, *arguments: Any) -> int:
    if (result := _libc[name](*arguments)) < 0:
        raise OSError(ctypes.get_errno(), f"{name} failed: {os.strerror(ctypes.get_errno())}")
    return result


def _read(path: str) -> str:
    with open(path, encoding="utf-8") as file:
        return file.read()


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _installing(program: Any) -> tuple[Any, ...]:
    return _SECCOMP, 2, ctypes.byref(_Filter(len(program) // 8, ctypes.cast(program, ctypes.c_char_p))), 0, 0


class Cell:
    """A prepared sandbox, which each child of this process can `enter`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        # A private mount can cover any folder that is not needed, which leaves nothing to clean up.
        level, folder = settings["level"], settings["folder"] or "/sys"
        self.scratch = f"{folder}/scratch"
        self.in_memory = "namespaces" in level
        self.root = folder if self.in_memory or level == "chroot" else None
        os.environ["TMPDIR"] = os.environ["HOME"] = self.home = "/scratch" if self.root else self.scratch
        try:
            # The kernel lets root pass the limit on threads, but it judges that by the real user id alone.
            os.setresuid(2**30 + os.getpid(), -1, -1)
            other_threads = 0
        except OSError:
            # The user's other threads count too, outside a user namespace, and they come and go.
            other_threads = (
                0 if self.in_memory else 1024 + int(_read("/proc/loadavg").split()[3].split("/")[1])
            )
        if self.in_memory:
            _build_root(folder, settings["readable"])
        else:
            os.mkdir(self.scratch, 0o700)
            if self.root:
                os.chmod(folder, 0o500)
        # Through a read-only mount, even its owner cannot change the device's mode.
        self.null = os.open(folder * self.in_memory + os.devnull, os.O_RDWR)
        # Entering costs time for each rule, and a private root holds nothing but what may be read.
        readable = [folder] if self.in_memory else settings["readable"]
        self.ruleset = _landlock(readable, self.scratch) if "landlock" in level else None
        self.memory = (
            settings["memory_mb"] * 2**20 + int(_read("/proc/self/statm").split()[0]) * resource.getpagesize()
        )
        self.threads = _within_limit(resource.RLIMIT_NPROC, THREADS + other_threads)
        for kind, size in ((resource.RLIMIT_FSIZE, FILE_BYTES), (resource.RLIMIT_NOFILE, OPEN_FILES)):
            resource.setrlimit(kind, _within_limit(kind, size))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
        worker_filter, child_filter = map(bytes.fromhex, settings["filters"])
        self.filter = ctypes.create_string_buffer(child_filter)
        self.words = memoryview(self.filter).cast("B")[:-1].cast("I")
        self.pid_places = [n for n, word in enumerate(self.words) if word == settings["own_pid"]]
        _call("prctl", *_installing(worker_filter))
        getattr(_libc, "malloc_trim", int)(0)  # With glibc, give back the pages that every fork would copy.

    def steps(self, *, judge: bool) -> list[Step]:
        """The calls that confine a process for good. They are listed once, to spare each child the work."""
        memory = _within_limit(resource.RLIMIT_AS, self.memory + JUDGE_MEMORY * judge)
        steps = [
            (_libc.prctl, (_DEATH_SIGNAL, 9, 0, 0, 0)),
            not judge and (_libc.prctl, (_DUMPABLE, 0, 0, 0, 0)),  # A crash must not start a crash reporter.
            self.root and (_libc.chroot, (os.fsencode(self.root),)),
            (_libc.chdir, (os.fsencode(self.home),)),
            (_libc.capset, (ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24))),
            self.ruleset is not None and (_libc.syscall, (_RESTRICT_SELF, self.ruleset, 0)),
            (os.closerange, (4, OPEN_FILES)),  # All but the standard streams and the channel.
            (resource.setrlimit, (resource.RLIMIT_NPROC, self.threads)),
            (resource.setrlimit, (resource.RLIMIT_AS, memory)),
            (_libc.prctl, _installing(self.filter)),
        ]
        return [step for step in steps if isinstance(step, tuple)]

    def enter(self, descriptors: tuple[int, ...], steps: list[Step], then: Callable[[], object]) -> None:
        """Confine this process, leaving it only four descriptors, renumbered from 0, and call `then`."""
        for target, source in enumerate(descriptors):
            os.dup2(source, target)
        for place in self.pid_places:
            self.words[place] = os.getpid()
        for function, arguments in steps:
            if function(*arguments):
                raise OSError(code := ctypes.get_errno(), f"{function.__name__} failed: {os.strerror(code)}")
        then()


def _within_limit(kind: int, size: int) -> tuple[int, int]:
    ceiling = resource.getrlimit(kind)[1]
    size = size if ceiling == resource.RLIM_INFINITY else min(size, ceiling)
    return size, size


def _build_root(folder: str, readable: list[str]) -> None:
    """Leave the host's network, and fill `folder` with read-only views of `readable` and a scratch folder."""
    user, group = os.geteuid(), os.getegid()
    if _libc.unshare(_MOUNTS_NETWORK_IPC_HOSTNAME) < 0:
        _call("unshare", _MOUNTS_NETWORK_IPC_HOSTNAME | _USERS)
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            with open(f"/proc/self/{name}", "w", encoding="utf-8") as file:
                file.write(text)

    def mount(source: str, target: str, flags: int, options: str = "") -> None:
        _call("mount", os.fsencode(source), os.fsencode(target), b"tmpfs", flags, options.encode())

    def seal(target: str) -> None:
        # A user namespace may not clear the host's nosuid, nodev and noexec flags.
        mount("", target, _REMOUNT | _BIND | _READ_ONLY | os.statvfs(target).f_flag & 0b1110)

    mount("", "/", _ALL_PRIVATE)
    mount("root", folder, 0, "mode=755")
    os.mkdir(f"{folder}/scratch")
    mount("scratch", f"{folder}/scratch", 0, f"size={SCRATCH_BYTES},nr_inodes={SCRATCH_FILES},mode=700")
    for path in readable:
        os.makedirs(folder + (path if os.path.isdir(path) else os.path.dirname(path)), exist_ok=True)
        if not os.path.exists(folder + path):
            os.mknod(folder + path)
        mount(path, folder + path, _BIND)
        seal(folder + path)
    seal(folder)


def _landlock(readable: list[str], scratch: str) -> int:
    """A ruleset that allows reading `readable` and using `scratch`, and denies all else that it can."""
    version = _call("syscall", _CREATE_RULESET, None, 0, 1)
    everything = (1 << {1: 13, 2: 14}.get(version, 15)) - 1
    # Files; TCP from version 4; signals and abstract sockets from version 6.
    handled = struct.pack("QQQ", everything, 3 * (version >= 4), 3 * (version >= 6))
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    rules = [(path, _READ_FILE | _READ_FOLDER * os.path.isdir(path)) for path in readable]
    rules += [(path, _READ_FOLDER) for path in sys.path if os.path.isdir(path)]
    rules += [(os.devnull, _READ_FILE | _WRITE_FILE), (scratch, everything)]
    for path, rights in rules:
        descriptor = os.open(path, os.O_PATH)
        _call("syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    return ruleset
