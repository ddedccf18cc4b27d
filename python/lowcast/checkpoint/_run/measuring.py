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


def settle(jobs: Sequence[Job], known: Mapping[str, float]) -> list[Job]:
    """The jobs with their global scales. A set that is not `known` must be whole among them."""
    scales = {**known, **measure({k: v for k, v in fused_sets(jobs).items() if k not in known})}
    return [
        job.with_global_scale(scales[roles.scale_key(job.module)])
        if isinstance(job, Quantize) and job.needs_global_scale
        else job
        for job in jobs
    ]
