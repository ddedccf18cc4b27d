"""Joins a Ray cluster that is running. It never starts one."""

import logging
import socket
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
    with explained(f"--ray {address}: no cluster answers at {head}"):
        # Ray itself would try for many minutes.
        place = urlsplit(f"//{head}")
        socket.create_connection((place.hostname, place.port or 0), _SECONDS_TO_CONNECT).close()
    try:
        with explained(f"--ray {address}: cannot join the cluster from this machine"):
            ray.init(head, log_to_driver=False, logging_level=logging.ERROR)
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
        raise ValueError(
            f"--ray takes {_AUTO} or the head's HOST:PORT, not {address!r}; run this command on a "
            "node of the cluster, or submit it as a Ray job"
        )
    return str(head)
