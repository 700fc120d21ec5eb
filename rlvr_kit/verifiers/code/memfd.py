"""Files that live in memory, for the sandbox's side and the host's alike."""

import ctypes
import os


def _memfd_from_libc(name: str) -> int:
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), 1)) < 0:  # MFD_CLOEXEC
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


# conda-forge builds Python without it.
memfd_create = getattr(os, "memfd_create", _memfd_from_libc)
