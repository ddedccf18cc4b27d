"""Turns a plan's shards into pieces of work that do not depend on each other."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lowcast._files.remote_shards import RemoteShards
from lowcast.checkpoint._jobs import Job, Quantize
from lowcast.checkpoint._plan import Plan
from lowcast.checkpoint._progress import OnProgress, start_progress
from lowcast.checkpoint._run import measuring
from lowcast.checkpoint._run.destination import Destination
from lowcast.checkpoint._run.runner import Runner
from lowcast.checkpoint._run.stream import Errors, in_pieces, write_shard
from lowcast.checkpoint._worker import Worker


@dataclass(frozen=True)
class _Task:
    # By name. They all come from one shard of the source.
    shards: Mapping[str, Sequence[Job]]
    # Those of the fused sets that reach into other shards.
    global_scales: Mapping[str, float]
    remote: RemoteShards | None
    # That shard of the source, and then any whose download is to go on meanwhile.
    needed: Sequence[Path]

    def write(self, folder: Path, worker: Worker) -> dict[str, Errors]:
        return {x: write_shard(folder / x, jobs, worker.advance) for x, jobs in self._ready()}

    def rehearse(self, worker: Worker) -> None:
        for _, jobs in self._ready():
            for _ in in_pieces(jobs, lambda job, start, stop: job.run(start, stop).errors):
                pass

    def _ready(self) -> Iterator[tuple[str, list[Job]]]:
        if self.remote:
            self.remote.keep(self.needed)
            # Wait for it here, where Ctrl-C is heard, and not in the threads of the pieces.
            with self.remote.opened(self.needed[0]):
                pass
        for name, jobs in self.shards.items():
            yield name, measuring.settle(jobs, self.global_scales)


def write_shards(
    plan: Plan,
    destination: Destination,
    fingerprint: str,
    finished: Mapping[str, Errors],
    runner: Runner,
    on_progress: OnProgress | None,
) -> Errors:
    """Writes those that are not finished, and records each."""
    sizes = {x: sum(job.tensor.stored_bytes for job in jobs) for x, jobs in plan.shards.items()}
    advance = start_progress(on_progress, sum(sizes.values()), sum(sizes[x] for x in finished))
    wanted = [shard for shard in plan.shards if shard not in finished]
    folder = destination.expect(wanted)
    works = (partial(task.write, folder) for task in _tasks(plan, wanted, runner))
    errors = dict(finished)
    for _, written in runner.each(works, lambda amount, _: advance(amount)):
        for shard, of_shard in written.items():
            destination.take(shard, fingerprint, of_shard)
        errors |= written
    return {module: sums for shard in plan.shards for module, sums in errors[shard].items()}


def rehearse(plan: Plan, runner: Runner) -> None:
    """Converts without data and keeps nothing, so that a bad weight is found now, not in hours."""
    works = (task.rehearse for task in _tasks(plan, plan.shards, runner))
    for _ in runner.each(works, lambda *_: None):
        pass


def _tasks(plan: Plan, wanted: Collection[str], runner: Runner) -> list[_Task]:
    remote, scales = plan.source.remote, _scales_across_shards(plan, wanted, runner)
    origins = {shard: plan.shards[shard][0].tensor.path for shard in wanted}
    order = list(dict.fromkeys(origins.values()))
    following = {path: order[place + 1 : place + 2] for place, path in enumerate(order)}
    # On a cluster, two tasks would each download the shard that they share.
    groups: dict[object, list[str]] = defaultdict(list)
    for shard, path in origins.items():
        groups[path if remote and not runner.is_local else shard].append(shard)

    def task(names: list[str]) -> _Task:
        shards, path = {name: plan.shards[name] for name in names}, origins[names[0]]
        keys = (key for jobs in shards.values() for key in measuring.fused_sets(jobs))
        own = {key: scales[key] for key in keys if key in scales}
        return _Task(shards, own, remote, [path, *(following[path] if runner.is_local else ())])

    return list(map(task, groups.values()))


def _scales_across_shards(plan: Plan, wanted: Collection[str], runner: Runner) -> dict[str, float]:
    """A set that lies in one shard is left to that shard's task, which then has it in cache."""
    whole = dict(measuring.fused_sets(plan.jobs()))
    groups: list[dict[str, Sequence[Quantize]]] = []
    for shard in wanted:
        parts = measuring.fused_sets(plan.shards[shard]).items()
        keys = [key for key, part in parts if len(part) < len(whole.get(key, ()))]
        groups.append({key: whole.pop(key) for key in keys})
    works = (partial(_measure, sets) for sets in groups if sets)
    found = runner.each(works, lambda *_: None)
    return {key: scale for _, scales in found for key, scale in scales.items()}


def _measure(sets: measuring.FusedSets, worker: Worker) -> dict[str, float]:
    return measuring.measure(sets)
