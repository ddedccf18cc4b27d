"""The runner that gives the work to Ray."""

import logging
import secrets
from collections.abc import Iterable, Iterator, Sequence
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
from lowcast.checkpoint._run.on_ray.capacity import Capacity, living_nodes, wait_for_a_node
from lowcast.checkpoint._run.on_ray.connection import joined
from lowcast.checkpoint._run.on_ray.layout import Layout, Node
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
_SECONDS_TO_RESERVE = 10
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
        self._on_a_cpu = ray.remote(admission.if_admitted)
        # A process keeps the GPU that it first used, and that GPU's memory.
        self._on_a_gpu = ray.remote(max_calls=1)(admission.if_admitted)
        libraries = ["lowcast", *(["torch", "transformers"] if device else [])]
        self._needs = admission.Needs(secrets.token_hex(8), admission.versions(libraries), {})
        self._models: list[RemoteShards] = []
        self._capacity = Capacity(device)
        self._layout, nodes = self._capacity.whole()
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
        if not (works := list(works)):
            return
        layout = self._capacity.free()[0]._replace(gpus=0)
        with self._tasks(Tally(on_advance)) as tasks, _giving_up():
            function = self._function(layout)
            for number, work in enumerate(works):
                tasks.add(function, self._order(tasks, number), self._pickled(work), _RETRIES)
            yield from tasks.results(partial(wait_for_a_node, layout))

    def count_shares(self, most: int) -> int:
        self._layout, places = self._capacity.free()
        return min(places, most)

    def in_shares(self, work: Work[Result], count: int, on_advance: OnAdvance) -> list[Result]:
        pickled, function = ray.put(self._pickled(work)), self._function(self._layout)
        with self._tasks(Tally(on_advance)) as tasks, _giving_up():
            for rank in range(count):
                order = self._order(tasks, rank)._replace(rank=rank, size=count, rereads=True)
                tasks.add(function, order, pickled, _RETRIES)
            results = dict(tasks.results(partial(wait_for_a_node, self._layout)))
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
                function = self._function(self._layout, scheduling_strategy=place)
                order = self._order(tasks, rank)._replace(rank=rank, size=count, rereads=True)
                tasks.add(function, order, pickled_work, retries=0)
            for _ in tasks.results(partial(_refuse_broken, group)):
                pass
        moved = self._cluster.exchanged_bytes + tasks.sent_bytes
        self._cluster = replace(self._cluster, exchanged_bytes=moved)

    @contextmanager
    def _reserved(self, most: int) -> Iterator[Any]:
        """The places of a whole team at once, since a part of one could only wait for the rest."""
        while True:
            count = self.count_shares(most)
            bundle = {"CPU": self._layout.threads} | ({"GPU": 1} if self._layout.gpus else {})
            group = placement_group([bundle] * count)
            try:
                if any(group.wait(1) for _ in range(_SECONDS_TO_RESERVE)):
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
        layout, tasks = self._layout._replace(gpus=0), {}
        for node in living_nodes():
            there = NodeAffinitySchedulingStrategy(node.id, soft=False)
            function = self._function(layout, num_cpus=0, scheduling_strategy=there)
            tasks[node] = function.remote(needs, "remove_abandoned")
        return tasks

    def _function(self, layout: Layout, **options: Any) -> Any:
        function = self._on_a_gpu if layout.gpus else self._on_a_cpu
        return function.options(**layout.options() | options, name="lowcast_task")

    def _tasks(self, tally: Tally) -> Tasks:
        return Tasks(self._post, self._needs, tally)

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
