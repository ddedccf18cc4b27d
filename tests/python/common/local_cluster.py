"""A real Ray cluster on the loopback interface, which reaches nothing beyond this machine.

Left alone, Ray probes a public address, asks cloud metadata services and reports to its makers.
So a program that uses `local_cluster` must be started by `run_isolated`.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_MARK = "LOWCAST_ISOLATED_FOR_RAY"
_SETTINGS = {
    _MARK: "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # No hub but a test's own.
    "HF_ENDPOINT": "http://127.0.0.1:9",
}
# The second is for a user who is not root.
_NAMESPACES = ["unshare", "--net"], ["unshare", "--net", "--map-root-user"]
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
# Ray takes half a minute to declare a node dead, in case the network is only slow.
_QUICK_HEALTH_CHECKS = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}


def is_isolated() -> bool:
    return _MARK in os.environ


def run_isolated(command: Sequence[object], **options: Any) -> "subprocess.CompletedProcess[Any]":
    """With a home of its own and, where the system allows that, a network of loopback alone."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_", "HF_", "XDG_"))}
    # Ray's sockets lie in it, and the path of a socket must be short.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = inherited | _SETTINGS | {"HOME": home, "RAY_TMPDIR": home}
        whole = [*_own_network(), *map(str, command)]
        return subprocess.run(whole, env=environment, check=False, **options)


@contextmanager
def local_cluster(nodes: int, **options: Any) -> Iterator[Any]:
    """Each node has one CPU, unless the options say otherwise. The first is the head."""
    assert is_isolated(), "start this program with run_isolated"
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        cluster.add_node(include_dashboard=False, _system_config=_QUICK_HEALTH_CHECKS, **options)
        for _ in range(nodes - 1):
            cluster.add_node(**options)
        yield cluster
    finally:
        cluster.shutdown()


def _own_network() -> list[str]:
    for prefix in _NAMESPACES:
        launcher = [*prefix, sys.executable, __file__]
        with suppress(FileNotFoundError):
            if not subprocess.run([*launcher, "true"], capture_output=True, check=False).returncode:
                return launcher
    return []


if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execvp(sys.argv[1], sys.argv[1:])
