"""Divides a cluster's processors among workers of one size."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray

from lowcast.checkpoint._run.stream import MOST_THREADS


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
        return {"num_cpus": self.threads, "num_gpus": self.gpus, "runtime_env": environment}


def living_nodes() -> list[Node]:
    """Those that take work. The head of a large cluster usually takes none."""
    nodes = (_node(entry) for entry in ray.nodes() if entry["Alive"])
    return [node for node in nodes if node.cpus]


def choose_layout(nodes: Sequence[Node], device: str | None) -> Layout:
    if device == "cuda":
        if not any(node.gpus for node in nodes):
            raise ValueError("--device cuda: no node of the Ray cluster has a GPU")
        return Layout(max(min(node.cpus // node.gpus for node in nodes if node.gpus), 1), 1)
    if not nodes:
        raise ValueError("no node of the Ray cluster has a CPU for tasks")
    # A team goes at the pace of its slowest, so nodes that are smaller than most are left out.
    sizes = sorted(node.cpus for node in nodes for _ in range(node.cpus))
    size = sizes[(len(sizes) - 1) // 2]
    # A model's block is in each worker's memory, so a node is not divided for that.
    return Layout(size if device else size // -(-size // MOST_THREADS), 0)


def _node(entry: Mapping[str, Any]) -> Node:
    name = f"{entry['NodeManagerAddress']} ({entry['NodeID'][:8]})"
    cpus, gpus = (int(entry["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
    return Node(entry["NodeID"], name, cpus, gpus)
