"""Reads parts of the hub's files that are not downloaded, such as headers and scales."""

import threading
from collections import OrderedDict
from collections.abc import Callable

_PAGE = 1 << 16
_MOST_AT_ONCE = 64
_MOST_KEPT = 1536

# From a file's name, a start and a stop, to those bytes and the file's size if that is known.
Request = Callable[[str, int, int], tuple[bytes, int | None]]


class RemotePages:
    """A large model has 100,000 small tensors, and most of them lie side by side.

    So the latest pages are kept, and a request grows with the run of pages that leads up to it.
    """

    def __init__(self, request: Request) -> None:
        self.sizes: dict[str, int | None] = {}
        self._request = request
        self._pages: OrderedDict[tuple[str, int], bytes] = OrderedDict()
        self._lock = threading.Lock()

    def read_into(self, file: str, buffer: memoryview, offset: int) -> int:
        """Gives the number of bytes, which is less than the buffer's at the end of the file."""
        done, end = 0, -(-(offset + len(buffer)) // _PAGE)
        while done < len(buffer):
            number, start = divmod(offset + done, _PAGE)
            page = self._page(file, number, end)
            part = memoryview(page)[start : start + len(buffer) - done]
            buffer[done : done + len(part)] = part
            done += len(part)
            if len(page) < _PAGE:
                break
        return done

    def _page(self, file: str, number: int, end: int) -> bytes:
        with self._lock:
            if (file, number) in self._pages:
                self._pages.move_to_end((file, number))
                return self._pages[file, number]
            run = 0
            while run < _MOST_AT_ONCE and (file, number - run - 1) in self._pages:
                run += 1
        count = min(max(end - number, run), _MOST_AT_ONCE)
        data, self.sizes[file] = self._request(file, number * _PAGE, (number + count) * _PAGE)
        with self._lock:
            for index, start in enumerate(range(0, len(data), _PAGE), number):
                self._pages[file, index] = data[start : start + _PAGE]
            while len(self._pages) > _MOST_KEPT:
                self._pages.popitem(last=False)
        return data[:_PAGE]
