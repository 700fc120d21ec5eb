"""Keeps freed memory at hand while a run lasts, and gives it all back afterwards."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# The most that glibc raises its two thresholds to by itself.
MMAP_BYTES, TRIM_BYTES = 32 << 20, 64 << 20


@contextmanager
def reused_memory() -> Iterator[None]:
    """Left alone, glibc returns a step's gigabytes to the system, and the next step faults them in again."""
    glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if glibc:
        glibc.mallopt(M_MMAP_THRESHOLD, MMAP_BYTES)
        glibc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        gc.collect()  # A trainer is full of cycles.
        torch.cuda.empty_cache()
        if glibc:
            glibc.mallopt(M_TRIM_THRESHOLD, TRIM_BYTES)
            glibc.malloc_trim(0)
