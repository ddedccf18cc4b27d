"""Chooses where a command's work runs. Without a cluster, Ray is never imported."""

from contextlib import AbstractContextManager, nullcontext

from lowcast.checkpoint._explain import needing_the_extra
from lowcast.checkpoint._run.runner import Runner


def open_runner(ray: str | None, device: str | None) -> AbstractContextManager[Runner]:
    if ray is None:
        return nullcontext(Runner(device))
    with needing_the_extra("--ray", "ray"):
        from lowcast.checkpoint._run.on_ray.runner import open_ray_runner

    return open_ray_runner(ray, device)
