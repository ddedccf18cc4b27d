"""Device memory that knows which streams use it, and outlives the work queued on them."""

import contextlib
import functools
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from lowcast import _core

from . import streams
from .streams import Stream

# Each lets go of some memory if that is safe by now, and says whether it did.
_postponed: deque[Callable[[], bool]] = deque()
os.register_at_fork(after_in_child=_postponed.clear)


class Memory:
    def __init__(self, device: int) -> None:
        self.device = device
        self._users: set[Stream] = set()
        self._writers: set[Stream] = set()

    def wait_for_owner(self, stream: Stream) -> None:
        """Puts the work about to be queued on ``stream`` after any that another library queued."""

    def use(self, stream: Stream, *, writes: bool) -> None:
        """Puts the work about to be queued on ``stream`` after that which it could race with."""
        for other in list(self._users if writes else self._writers):
            stream.wait_for(other)
        self._users.add(stream)
        if writes:
            self._writers.add(stream)

    def _when_dropped(self, release: Callable[..., bool], *arguments: object) -> None:
        attempt = functools.partial(release, *arguments)
        weakref.finalize(self, _release_or_postpone, os.getpid(), attempt).atexit = False


class Allocation(Memory):
    """lowcast's own."""

    def __init__(self, stream: Stream, size: int) -> None:
        super().__init__(stream.device)
        self.address = _core.cuda_allocate(stream, size)
        self.use(stream, writes=True)
        self._when_dropped(_free, self.address, stream, self._users, stream.is_capturing())


class Loan(Memory):
    """Another library's tensor. ``owner`` is what it exported to ``stream``."""

    def __init__(self, tensor: object, owner: object, stream: Stream) -> None:
        super().__init__(stream.device)
        self._tensor = tensor
        self._unknown_to_lender: set[Stream] = set()
        self._when_dropped(_hand_back, (tensor, owner), self._unknown_to_lender, [])

    def wait_for_owner(self, stream: Stream) -> None:
        capsule_of(self._tensor, stream)

    def use(self, stream: Stream, *, writes: bool) -> None:
        if stream != streams.current_for("DLPack", self.device, self._tensor):
            self._unknown_to_lender.add(stream)
        super().use(stream, writes=writes)


def capsule_of(tensor: Any, stream: Stream) -> object:
    """Asks the tensor's library to export it, and to make ``stream`` wait until it is ready."""
    # -1 asks for no wait, which the library's own stream does not need.
    is_own = stream == streams.current_for("DLPack", stream.device, tensor)
    handle = -1 if is_own else stream.handle
    torch = sys.modules.get("torch")
    # torch exports from its current device alone.
    is_torch = torch is not None and isinstance(tensor, torch.Tensor)
    with torch.cuda.device(stream.device) if torch and is_torch else contextlib.nullcontext():
        try:
            return tensor.__dlpack__(stream=handle, max_version=(1, 1))
        except TypeError:  # It predates DLPack 1.0.
            return tensor.__dlpack__(stream=handle)


def release_postponed() -> None:
    """Oldest first. It stops at the first that must wait, so its cost does not grow with them."""
    while True:
        try:
            attempt = _postponed.popleft()
        except IndexError:
            return
        if not attempt():
            _postponed.appendleft(attempt)
            return


def _release_or_postpone(process: int, attempt: Callable[[], bool]) -> None:
    # CUDA does not survive a fork().
    if process == os.getpid() and not attempt():
        _postponed.append(attempt)


def _free(address: int, home: Stream, users: set[Stream], of_a_graph: bool) -> bool:
    # A graph can free only what it allocated.
    if not of_a_graph and any(stream.is_capturing() for stream in users):
        return False
    for stream in users:
        home.wait_for(stream)
    _core.cuda_free(home, address)
    return True


def _hand_back(_held: object, users: set[Stream], events: list[_core.CudaEvent]) -> bool:
    """The lender would reuse the memory with no regard to these streams."""
    if any(stream.is_capturing() for stream in users):
        return False
    while users:
        events.append(_core.CudaEvent(users.pop()))
    return all(event.done() for event in events)
