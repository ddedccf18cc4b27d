"""Writes a shard on several threads, each of which reads, converts and writes its own pieces."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import lowcast
from lowcast._files import safetensors
from lowcast.checkpoint._jobs import Job, Quantize

# For each quantized module, the sums of its squared weights and of their squared errors.
Errors = dict[str, tuple[float, float]]

# The kernels have threads of their own, and few disks keep more than this many busy.
_MAX_WORKERS = 8
# The most elements that all workers hold at once. One takes up to about 12 bytes on its way.
_MAX_ELEMENTS = 1 << 24
_QUEUED_PER_WORKER = 8


def write_shard(path: Path, jobs: Sequence[Job], advance: Callable[[int], None]) -> Errors:
    """Run the jobs, telling `advance` of each share of the source's bytes that is done."""
    specs = {name: spec for job in jobs for name, spec in job.outputs().items()}
    largest = max(min(job.piece_rows, job.tensor.rows) * job.tensor.columns for job in jobs)
    workers = max(min(lowcast.get_num_threads(), _MAX_WORKERS, _MAX_ELEMENTS // max(largest, 1)), 1)
    errors: Errors = {}
    pending: deque[tuple[Job, int, int, Future[tuple[float, float]]]] = deque()

    def work(job: Job, start: int, stop: int) -> tuple[float, float]:
        piece = job.run(start, stop)
        for name, (position, elements) in piece.parts.items():
            writer.write(name, position, elements)
        return piece.signal, piece.noise

    def collect() -> None:
        # In the order of submission, so that neither sums nor errors depend on the threads.
        job, start, stop, future = pending.popleft()
        signal, noise = future.result()
        if isinstance(job, Quantize):
            before = errors.get(job.module, (0, 0))
            errors[job.module] = (before[0] + signal, before[1] + noise)
        size, rows = job.tensor.stored_bytes, job.tensor.rows
        advance(size * stop // rows - size * start // rows)

    with safetensors.write_in_pieces(path, specs, {"format": "pt"}) as writer:
        pool = ThreadPoolExecutor(workers)
        try:
            for job in jobs:
                for span in job.spans():
                    pending.append((job, *span, pool.submit(work, job, *span)))
                    if len(pending) >= _QUEUED_PER_WORKER * workers:
                        collect()
            while pending:
                collect()
        finally:
            pool.shutdown(cancel_futures=True)
    return errors
