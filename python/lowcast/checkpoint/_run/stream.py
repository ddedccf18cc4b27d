"""Writes a shard on several threads, each of which reads, converts and writes its own pieces."""

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import lowcast
from lowcast._files import safetensors
from lowcast.checkpoint._jobs import Job

# For each quantized module, the sums of its squared weights and of their squared errors.
Errors = dict[str, tuple[float, float]]

_Job = TypeVar("_Job", bound=Job)
_Result = TypeVar("_Result")

# The kernels have threads of their own, and few disks keep more than this many busy.
MOST_THREADS = 8
# The most elements that all workers hold at once. One takes up to about 12 bytes on its way.
_MAX_ELEMENTS = 1 << 24
_QUEUED_PER_WORKER = 8


def write_shard(path: Path, jobs: Sequence[Job], advance: Callable[[int], None]) -> Errors:
    """Run the jobs, telling `advance` of each share of the source's bytes that is done."""
    specs = {name: spec for job in jobs for name, spec in job.outputs().items()}
    errors: Errors = {}

    def work(job: Job, start: int, stop: int) -> Mapping[str, tuple[float, float]]:
        piece = job.run(start, stop)
        for name, (position, elements) in piece.parts.items():
            writer.write(name, position, elements)
        return piece.errors

    with (
        safetensors.write_in_pieces(path, specs, {"format": "pt"}) as writer,
        closing(in_pieces(jobs, work)) as results,
    ):
        for job, start, stop, of_piece in results:
            for module, (signal, noise) in of_piece.items():
                before = errors.get(module, (0, 0))
                errors[module] = (before[0] + signal, before[1] + noise)
            size, rows = job.tensor.stored_bytes, job.tensor.rows
            advance(size * stop // rows - size * start // rows)
    return errors


def in_pieces(
    jobs: Sequence[_Job], work: Callable[[_Job, int, int], _Result]
) -> Generator[tuple[_Job, int, int, _Result], None, None]:
    """The result for each span of rows, in order, so that no sum or error depends on threads."""
    sizes = (min(job.piece_rows, job.tensor.rows) * job.tensor.columns for job in jobs)
    largest = max(max(sizes, default=0), 1)
    workers = max(min(lowcast.get_num_threads(), MOST_THREADS, _MAX_ELEMENTS // largest), 1)
    pending: deque[tuple[_Job, int, int, Future[_Result]]] = deque()

    def collect() -> tuple[_Job, int, int, _Result]:
        job, start, stop, future = pending.popleft()
        return job, start, stop, future.result()

    pool = ThreadPoolExecutor(workers)
    try:
        for job in jobs:
            for span in job.spans():
                pending.append((job, *span, pool.submit(work, job, *span)))
                if len(pending) >= _QUEUED_PER_WORKER * workers:
                    yield collect()
        while pending:
            yield collect()
    finally:
        pool.shutdown(cancel_futures=True)
