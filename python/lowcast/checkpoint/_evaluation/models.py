"""Builds the source and the checkpoints, and makes sure that they are forms of one model."""

from collections.abc import Callable, Iterator, Sequence

from lowcast.checkpoint import _kv_cache
from lowcast.checkpoint._activations import InputRounding
from lowcast.checkpoint._evaluation.checkpoints import Checkpoint
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._source import Source


def load_models(
    checkpoints: Sequence[Checkpoint], build: Callable[[Source], BlockModel]
) -> list[BlockModel]:
    """The first is the source. Nothing is downloaded until all the others are known to match it."""
    original, *others = checkpoints
    models = [build(each.source) for each in checkpoints]
    expected = list(_outline(original, models[0]))
    for other, model in zip(others, models[1:], strict=True):
        for (what, found), (_, wanted) in zip(_outline(other, model), expected, strict=True):
            if found != wanted:
                raise ValueError(
                    f"{other.source.name}: not the same model as {original.source.name}: "
                    f"{what} is {found}, and the source's is {wanted}"
                )
    for index, checkpoint in enumerate(checkpoints):
        if checkpoint.folder.remote:
            checkpoint.make_readable()
            models[index] = build(checkpoint.source)
    return models


def layer_roundings(checkpoint: Checkpoint, model: BlockModel) -> dict[str, InputRounding]:
    """For each layer that text runs through, if its input is rounded."""
    by_codes = checkpoint.input_roundings()
    codes = {name: layer.stored.origin.name for name, layer in model.layers.items()}
    return {name: by_codes[codes[name]] for name in codes if codes[name] in by_codes}


def cache_scales(checkpoint: Checkpoint, model: BlockModel) -> _kv_cache.Caches:
    """For each attention that fills a cache, if that is quantized. The model then shows them."""
    stored = checkpoint.source.stored
    if stored is None or not _kv_cache.is_quantized(stored):
        return {}
    writers, found = dict.fromkeys(model.watch_caches().values()), _kv_cache.stored_scales(stored)
    if found and (missing := [name for name in writers if name not in found]):
        raise ValueError(f"{stored.name}: tensor '{missing[0]}.k_scale' is missing")
    # With no scales at all, loaders cast keys and values as they are.
    return {name: found.get(name, _kv_cache.CacheScales()) for name in writers}


def _outline(checkpoint: Checkpoint, model: BlockModel) -> Iterator[tuple[str, object]]:
    """Layers count by their order, since two files may have other names for them."""
    layers = model.layers
    yield "its type", checkpoint.source.model_types[0]
    yield "its vocabulary's size", checkpoint.source.setting("vocab_size")
    yield "its number of blocks", model.block_count
    yield "its hidden size", model.hidden_size
    yield "its output", "hidden states" if model.is_encoder else "logits"
    yield "its number of linear layers", len(layers)
    for name, layer in layers.items():
        yield f"the shape of {name}", list(layer.shape)
