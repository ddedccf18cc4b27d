"""What a cluster has to give, as nodes come and go and other work takes its share."""

import logging
import time
from collections.abc import Mapping
from typing import Any

import ray
from ray._private.state import available_resources_per_node

from lowcast.checkpoint._run.on_ray.layout import Layout, Node, choose_layout

_log = logging.getLogger("lowcast")

# Ray's count lags behind the end of a task, and the workers must not depend on that.
_SECONDS_TO_SETTLE = 10
# An autoscaler may need this long to replace a node.
_SECONDS_WITHOUT_NODES = 600


def living_nodes() -> list[Node]:
    """Those that take work. The head of a large cluster usually takes none."""
    return _nodes(None)


class Capacity:
    def __init__(self, device: str | None) -> None:
        self._device = device
        # The CPUs and GPUs that other work was last found to hold.
        self._taken = 0

    def whole(self) -> tuple[Layout, list[Node]]:
        """With no other work. It refuses a cluster that could do none of this."""
        if layout := choose_layout(nodes := living_nodes(), self._device):
            return layout, nodes
        if self._device == "cuda":
            raise ValueError("--device cuda: no node of the Ray cluster has a GPU")
        raise ValueError("no node of the Ray cluster has a CPU for tasks")

    def free(self) -> tuple[Layout, int]:
        """How to divide what is free, and into how many workers. It waits for room for one."""
        settled, has_told = time.monotonic() + _SECONDS_TO_SETTLE, False
        while True:
            nodes, free = living_nodes(), _nodes(available_resources_per_node())
            taken = _count(nodes) - _count(free)
            layout, is_late = choose_layout(free, self._device), time.monotonic() > settled
            if layout and (taken <= self._taken or is_late):
                count = layout.places(free)
                if taken > self._taken:
                    _log.warning("Other work holds a part of the cluster. Workers: %d.", count)
                self._taken = taken
                return layout, count
            if not choose_layout(nodes, self._device):
                wait_for_a_node(Layout(1, int(self._device == "cuda")))
            elif is_late and not has_told:
                has_told = True
                _log.warning("Other work holds the whole cluster. Waiting for it.")
            time.sleep(1 if is_late else 0.1)


def wait_for_a_node(layout: Layout) -> None:
    deadline = time.monotonic() + _SECONDS_WITHOUT_NODES
    if not layout.places(living_nodes()):
        _log.warning("The cluster has no node left for this work. Waiting for one.")
    while not layout.places(living_nodes()):
        if time.monotonic() > deadline:
            raise ConnectionError("the Ray cluster has no node left for this work")
        time.sleep(1)


def _nodes(free: Mapping[str, Mapping[str, float]] | None) -> list[Node]:
    def node(entry: Mapping[str, Any]) -> Node:
        name = f"{entry['NodeManagerAddress']} ({entry['NodeID'][:8]})"
        resources = entry["Resources"] if free is None else free.get(entry["NodeID"], {})
        return Node(entry["NodeID"], name, *(int(resources.get(x, 0)) for x in ("CPU", "GPU")))

    nodes = (node(entry) for entry in ray.nodes() if entry["Alive"])
    return [each for each in nodes if each.cpus]


def _count(nodes: list[Node]) -> int:
    return sum(node.cpus + node.gpus for node in nodes)
