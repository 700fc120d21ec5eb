"""The only part of the kit that imports torch, transformers and trl."""

import os

# Both are read once, as torch loads. Threads that spin while they wait starve each other on a busy laptop.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Each step maps gigabytes of fresh memory, which Linux hands over far faster in huge pages.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
