"""The runner that gives the work to Ray."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import cloudpickle
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from lowcast._files.hub_requests import Access
from lowcast._files.remote_shards import RemoteShards
from lowcast.checkpoint._report import Cluster
from lowcast.checkpoint._run.on_ray import admission, post
from lowcast.checkpoint._run.on_ray.connection import joined
from lowcast.checkpoint._run.on_ray.layout import Layout, Node, choose_layout, living_nodes
from lowcast.checkpoint._run.on_ray.task import LostPeerError, Order
from lowcast.checkpoint._run.on_ray.tasks import DeadWorkerError, Tally, Tasks, fetched
from lowcast.checkpoint._run.runner import Result, Runner, Work, remote_shards
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._worker import OnAdvance, Worker

cloudpickle.register_pickle_by_value(admission)
cloudpickle.register_pickle_by_value(post)

_log = logging.getLogger("lowcast")

# A task that dies more often than this is likely the cause, as one that is out of memory is.
_RETRIES = 3
# An autoscaler may need this long to replace a node.
_SECONDS_WITHOUT_NODES = 600
_SECONDS_IN_SILENCE = 30
_SECONDS_TO_CLEAR_UP = 10
_MOST_WAITING_CALLS = 100_000


@contextmanager
def open_ray_runner(address: str, device: str | None) -> Iterator[Runner]:
    if device and device.startswith("cuda:"):
        raise ValueError(f"Ray gives each worker its GPU, so --device is cuda, not {device}")
    with joined(address):
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"max_concurrency": _MOST_WAITING_CALLS, "scheduling_strategy": here}
        office = ray.remote(num_cpus=0, max_restarts=-1, **options)(post.Post).remote()
        try:
            yield RayRunner(device, office)
        finally:
            ray.kill(office)


class RayRunner(Runner):
    is_local = False

    def __init__(self, device: str | None, office: Any) -> None:
        super().__init__(device)
        self._post = office
        self._function = ray.remote(admission.if_admitted)
        libraries = ["lowcast", *(["torch", "transformers"] if device else [])]
        self._needs = admission.Needs(admission.versions(libraries), {})
        self._models: list[RemoteShards] = []
        nodes = living_nodes()
        self._layout = choose_layout(nodes, device)
        used = [node for node in nodes if self._layout.places_on(node)]
        self._cluster = Cluster(len(used), self._layout.places(used), self._layout.threads)

    def as_seen_by_workers(self, source: str) -> str:
        return str(Path(source).absolute()) if source and Path(source).exists() else source

    def check(self, sources: Sequence[Source]) -> None:
        paths = (str(path) for source in sources if not source.remote for path in source.shards)
        self._needs = self._needs._replace(files={path: admission.stamp(path) for path in paths})
        self._admit()

    def cluster(self) -> Cluster:
        return self._cluster

    @contextmanager
    def working(self, sources: Sequence[Source], folder: Path | None) -> Iterator[None]:
        self._models = remote_shards(sources)
        if folder:
            self._needs = self._needs._replace(folder=str(folder))
            self._admit()
        try:
            yield
        finally:
            tasks = list(self._on_each_node(self._needs._replace(files={}, folder=None)).values())
            ray.wait(tasks, num_returns=len(tasks), timeout=_SECONDS_TO_CLEAR_UP)

    def each(
        self, works: Iterable[Work[Result]], on_advance: OnAdvance
    ) -> Iterator[tuple[int, Result]]:
        layout = self._layout._replace(gpus=0)
        with self._tasks(Tally(on_advance)) as tasks, _giving_up():
            for number, work in enumerate(works):
                options = layout.options() | {"max_retries": _RETRIES}
                tasks.add(self._order(tasks, number), self._pickled(work), options)
            yield from tasks.results(partial(_wait_for_a_node, layout))

    def count_shares(self, most: int) -> int:
        return min(_wait_for_a_node(self._layout), most)

    def in_shares(self, work: Work[Result], count: int, on_advance: OnAdvance) -> list[Result]:
        pickled, options = ray.put(self._pickled(work)), self._layout.options()
        with self._tasks(Tally(on_advance)) as tasks, _giving_up():
            for rank in range(count):
                order = self._order(tasks, rank)._replace(rank=rank, size=count, rereads=True)
                tasks.add(order, pickled, options | {"max_retries": _RETRIES})
            results = dict(tasks.results(partial(_wait_for_a_node, self._layout)))
        return [results[rank] for rank in range(count)]

    def as_team(self, work: Work[None], most: int, on_advance: OnAdvance) -> None:
        pickled, tally = ray.put(self._pickled(partial(_to_the_end, work))), Tally(on_advance)
        failures = 0
        with _giving_up():
            while True:
                before = tally.told.total()
                try:
                    return self._run_team(pickled, most, tally)
                except (DeadWorkerError, LostPeerError):
                    failures = 1 if tally.told.total() > before else failures + 1
                    if failures > _RETRIES:
                        raise
                    _log.warning("A worker died. The unfinished block is begun again.")

    def _run_team(self, pickled_work: Any, most: int, tally: Tally) -> None:
        with self._reserved(most) as group, self._tasks(tally) as tasks:
            count = group.bundle_count
            for rank in range(count):
                place = PlacementGroupSchedulingStrategy(group, rank)
                options = self._layout.options() | {"max_retries": 0, "scheduling_strategy": place}
                order = self._order(tasks, rank)._replace(rank=rank, size=count, rereads=True)
                tasks.add(order, pickled_work, options)
            for _ in tasks.results(partial(_refuse_broken, group)):
                pass
        moved = self._cluster.exchanged_bytes + tasks.sent_bytes
        self._cluster = replace(self._cluster, exchanged_bytes=moved)

    @contextmanager
    def _reserved(self, most: int) -> Iterator[Any]:
        """The places of a whole team at once, since a part of one could only wait for the rest."""
        bundle = {"CPU": self._layout.threads} | ({"GPU": 1} if self._layout.gpus else {})
        while True:
            count = self.count_shares(most)
            group = placement_group([bundle] * count)
            try:
                if _wait_for(group, lambda count=count: self.count_shares(most) == count):  # type: ignore[misc]
                    yield group
                    return
            finally:
                remove_placement_group(group)

    def _admit(self) -> None:
        for node, task in self._on_each_node(self._needs).items():
            with suppress(DeadWorkerError):  # If it lives, each task checks it again.
                if objection := fetched(task)[0]:
                    raise ValueError(f"the Ray node {node.name} {objection}")

    def _on_each_node(self, needs: admission.Needs) -> dict[Node, Any]:
        """Checks each, and removes what killed tasks have left there."""
        options = self._layout.options() | {"num_cpus": 0, "num_gpus": 0}
        return {
            node: self._function.options(
                **options, scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)
            ).remote(needs, "remove_abandoned")
            for node in living_nodes()
            if node.cpus >= self._layout.threads
        }

    def _tasks(self, tally: Tally) -> Tasks:
        return Tasks(self._function, self._post, self._needs, tally)

    def _order(self, tasks: Tasks, number: int) -> Order:
        """The token goes out only if there is something to download."""
        return Order(tasks.run, number, access=Access.of_this_process() if self._models else None)

    def _pickled(self, work: Work[Any]) -> bytes:
        """With the hub's models, so that the task knows the very ones which its tensors read."""
        pickled: bytes = cloudpickle.dumps((self._models, work))
        return pickled


def _to_the_end(work: Work[None], worker: Worker) -> None:
    """A worker's messages go when it does, so it waits until the others have read them."""
    work(worker)
    worker.gather(None)


def _wait_for_a_node(layout: Layout) -> int:
    """The number of places for workers, once there is any."""
    deadline = time.monotonic() + _SECONDS_WITHOUT_NODES
    if not layout.places(living_nodes()):
        _log.warning("The cluster has no node left for this work. Waiting for one.")
    while not (places := layout.places(living_nodes())):
        if time.monotonic() > deadline:
            raise ConnectionError("the Ray cluster has no node left; the same command goes on")
        time.sleep(1)
    return places


def _wait_for(group: Any, still_fits: Callable[[], bool]) -> bool:
    seconds = 0
    while not group.wait(1):
        if not still_fits():
            return False
        if (seconds := seconds + 1) == _SECONDS_IN_SILENCE:
            _log.warning("Waiting for other work to leave the cluster's processors.")
    return True


def _refuse_broken(group: Any) -> None:
    """A task whose node died before it began would wait for another for ever."""
    if placement_group_table(group)["state"] != "CREATED":
        raise DeadWorkerError("its node is gone")


@contextmanager
def _giving_up() -> Iterator[None]:
    try:
        yield
    except (DeadWorkerError, LostPeerError) as error:
        raise ConnectionError(
            f"a worker died {_RETRIES + 1} times at the same work, as one without enough memory "
            f"does ({error})"
        ) from None
