"""The pass over the weights that finds each fused set's global scale, before any is rounded."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import lowcast
from lowcast._models import roles
from lowcast.checkpoint._jobs import Job, Quantize
from lowcast.checkpoint._run.stream import in_pieces

# The jobs that wait for each global scale, by the key of their set.
FusedSets = Mapping[str, Sequence[Quantize]]


def fused_sets(jobs: Iterable[Job]) -> FusedSets:
    sets = defaultdict(list)
    for job in jobs:
        if isinstance(job, Quantize) and job.needs_global_scale:
            sets[roles.scale_key(job.module)].append(job)
    return dict(sets)


def measure(sets: FusedSets) -> dict[str, float]:
    """A set's scale depends on its own weights alone, whoever measures it and when."""
    largest = dict.fromkeys(sets, 0.0)
    jobs = [job for members in sets.values() for job in members]
    for job, _, _, magnitude in in_pieces(jobs, Quantize.largest_magnitude):
        key = roles.scale_key(job.module)
        largest[key] = max(largest[key], magnitude)
    return {key: lowcast.nvfp4_global_scale(magnitude) for key, magnitude in largest.items()}


def with_global_scales(jobs: Iterable[Job], scales: Mapping[str, float]) -> list[Job]:
    return [
        job.with_global_scale(scales[roles.scale_key(job.module)])
        if isinstance(job, Quantize) and job.needs_global_scale
        else job
        for job in jobs
    ]


class GlobalScales:
    """Measures a shard's sets just before it is written, which then finds the weights in cache."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._sets = fused_sets(jobs)
        self._scales: dict[str, float] = {}

    def settle(self, jobs: Sequence[Job]) -> list[Job]:
        missing = {key: self._sets[key] for key in fused_sets(jobs) if key not in self._scales}
        self._scales |= measure(missing)
        return with_global_scales(jobs, self._scales)
