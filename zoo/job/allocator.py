"""Keeps a CPU job from faulting its activations in again on every step."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_POOLED = 32 << 20  # glibc's own limit.


def keep_freed_memory() -> None:
    """glibc hands freed memory back to the system after each backward pass. This lasts for the whole process."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_POOLED)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
