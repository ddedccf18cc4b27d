"""Joins a Ray cluster that is running. It never starts one."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import ray
from ray._private.services import canonicalize_bootstrap_address

from lowcast.checkpoint._explain import explained

_AUTO = "auto"
_SECONDS_TO_CONNECT = 10


@contextmanager
def joined(address: str) -> Iterator[None]:
    """A connection that the caller made is used, and left open."""
    if ray.is_initialized():
        own = ray.get_runtime_context().gcs_address
        if address != _AUTO and _head(address) != own:
            raise ValueError(f"--ray {address}: this process has joined the cluster at {own}")
        yield
        return
    head = _head(address)
    try:  # Ray itself would try for many minutes.
        place = urlsplit(f"//{head}")
        socket.create_connection((place.hostname, place.port or 0), _SECONDS_TO_CONNECT).close()
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"--ray {address}: no cluster answers at {head} ({error}); start Ray, or omit --ray"
        ) from None
    on_kill = signal.getsignal(signal.SIGTERM)
    try:
        with explained(f"--ray {address}: cannot join the cluster, of which this must be a node"):
            ray.init(head, log_to_driver=False, logging_level=logging.ERROR)
        if on_kill is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_kill)  # Ray's own prints a stack, as for a crash.
        yield
    finally:
        ray.shutdown()


def _head(address: str) -> str:
    """As HOST:PORT."""
    try:
        head = canonicalize_bootstrap_address(address)
    except ConnectionError:
        raise ConnectionError(
            f"--ray {address}: no cluster is running here; start one with `ray start --head`"
        ) from None
    except ValueError:
        head = None
    if head is None or "://" in head:
        advice = "; run this on a node, or submit it as a Ray job" if "://" in address else ""
        raise ValueError(f"--ray takes {_AUTO} or the head's HOST:PORT, not {address!r}{advice}")
    return str(head)
