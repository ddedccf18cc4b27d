"""NVFP4's second level of scale. Loaders keep one for each fused set, so its layers share it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from lowcast._models import roles


def of_inputs(found: Mapping[str, float | None]) -> dict[str, float]:
    """From each layer's own global scale for its input, which is None if no token reached it.

    Such a layer takes the largest of those that are most like it: the same matrix of its layer's
    other experts, else the layers of its name, else any. Too large a scale clips nothing.
    """

    def kinds(module: str) -> tuple[object, ...]:
        name = roles.last_part(roles.scale_key(module))
        return roles.scale_key(module), (roles.fusion_key(module), name), (name,), None

    largest: dict[object, float] = defaultdict(float)
    for module, scale in found.items():
        for kind in kinds(module):
            largest[kind] = max(largest[kind], scale or 0)
    return {module: _first(largest[kind] for kind in kinds(module)) for module in found}


def _first(scales: Iterable[float]) -> float:
    return next(filter(None, scales), 1.0)
