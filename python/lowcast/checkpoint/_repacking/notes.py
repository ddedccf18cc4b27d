"""What a plan says of a source that is quantized already."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._source import Source


def of_repacking(source: Source, layers: Sequence[PlannedLayer]) -> Iterator[str]:
    if source.quantization is None:
        return
    start = f"The source is already quantized ({source.quantization})."
    kept = [layer for layer in layers if layer.repacking]
    if len(kept) == len(layers):
        yield f"{start} Its codes and scales are repacked exactly, with no second rounding."
    elif kept:
        yield (
            f"{start} The codes and scales of {len(kept):,} of {len(layers):,} layers are repacked "
            "exactly. Errors are measured against its decoded weights."
        )
    else:
        yield f"{start} Errors are measured against its decoded weights."
    causes = defaultdict(list)
    for layer in layers:
        if layer.obstacle:
            causes[layer.obstacle].append(layer.module)
    for cause, modules in causes.items():
        if len(modules) == 1:
            yield f"The weights of {modules[0]} are rounded a second time: {cause}."
        else:
            which = f"{len(modules):,} layers, such as {modules[0]},"
            yield f"{which} are rounded a second time: {cause}."
