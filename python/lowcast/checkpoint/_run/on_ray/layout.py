"""Divides a cluster's processors among workers of one size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lowcast.checkpoint._run.stream import MOST_THREADS

_LEAST_USE = 0.75


class Node(NamedTuple):
    id: str
    name: str
    cpus: int
    gpus: int


class Layout(NamedTuple):
    """Each worker has `threads` of Ray's CPUs, and `gpus` of its GPUs."""

    threads: int
    gpus: int

    def places_on(self, node: Node) -> int:
        return min(node.cpus // self.threads, node.gpus if self.gpus else node.cpus)

    def places(self, nodes: Sequence[Node]) -> int:
        return sum(map(self.places_on, nodes))

    def options(self) -> dict[str, Any]:
        """For a task. The libraries read their numbers of threads as they are imported."""
        names = "LOWCAST_NUM_THREADS", "OMP_NUM_THREADS"
        environment = {"env_vars": dict.fromkeys(names, str(self.threads))}
        resources = {"num_cpus": self.threads, "num_gpus": self.gpus}
        # Ray would retry a task that is out of memory for ever, so `Tasks` does the counting.
        return resources | {"runtime_env": environment, "max_retries": 0}


def choose_layout(nodes: Sequence[Node], device: str | None) -> Layout | None:
    """None if these have no place for a worker."""
    if device == "cuda":
        shares = [node.cpus // node.gpus for node in nodes if node.gpus]
        return Layout(max(min(shares), 1), 1) if shares else None
    if not nodes:
        return None
    # A team goes at the pace of its slowest, and each worker holds a block. So workers are alike,
    # and as large as they can be without leaving much idle.
    used = {node.cpus: node.cpus * Layout(node.cpus, 0).places(nodes) for node in nodes}
    size = max(size for size, cpus in used.items() if cpus >= _LEAST_USE * max(used.values()))
    return Layout(size if device else size // -(-size // MOST_THREADS), 0)
