"""Gives freed memory back to the system. glibc keeps what lies between tensors that live on."""

import ctypes
import mmap
from pathlib import Path

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
# Memory that is given back costs page faults when it is next needed, so this much may gather.
_SLACK_PAGES = (256 << 20) // mmap.PAGESIZE


class Heap:
    def __init__(self) -> None:
        self._pages = _resident_pages()

    def trim(self) -> None:
        if _malloc_trim:
            _malloc_trim(0)
        self._pages = _resident_pages()

    def trim_if_grown(self) -> None:
        if _resident_pages() > self._pages + _SLACK_PAGES:
            self.trim()


def _resident_pages() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) if _malloc_trim else 0
