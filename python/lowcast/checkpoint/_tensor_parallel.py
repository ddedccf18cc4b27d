"""The numbers of devices over which vLLM can divide a model."""

from collections.abc import Iterator

from lowcast._models import roles
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._loader_limits import expert_columns
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._source import Source

_MAX_DEVICES = 64
_HEADS = ("num_attention_heads", "num_heads", "n_head", "n_heads", "encoder_attention_heads")
_KEY_HEADS = ("num_key_value_heads", "num_kv_heads")
# Other counts that each device gets an equal share of, in any part of the model.
_DIVIDED = (
    *_HEADS,
    *("decoder_attention_heads", "linear_num_key_heads", "linear_num_value_heads"),
    *("mamba_n_heads", "mamba_num_heads", "intermediate_size", "moe_intermediate_size"),
)
_TOWERS = ("vision_config", "audio_config")


def attention_heads(source: Source) -> int | None:
    return source.setting(*_HEADS)


def sizes(source: Source, model: PlannedModel) -> list[int]:
    """Those that divide the heads, and leave whole blocks in every slice of every layer."""
    heads = attention_heads(source)
    key_heads = source.setting(*_KEY_HEADS) or heads
    if source.config.get("multi_query") and not source.config.get("new_decoder_architecture"):
        key_heads = 1
    counts = list(_counts(source))
    layers = {
        (roles.last_part(layer.module), layer.weight.shape, layer.scheme, _least_columns(layer))
        for layer in model.layers
    }

    def fits(name: str, shape: tuple[int, ...], scheme: Scheme, least: int, devices: int) -> bool:
        rows, columns = shape
        if name in roles.SPLIT_BY_COLUMNS:
            return columns % (devices * least) == 0
        # With more devices than heads, heads are copied.
        key_devices = min(devices, key_heads or devices)
        parts = [(rows, devices)] * (name in roles.SPLIT_BY_ROWS)
        if name in roles.KEY_OR_VALUE:
            parts = [(rows, key_devices)]
        elif name in roles.GATE_UP:
            parts = [(rows // 2, devices)]
        elif name in roles.QUERY_KEY_VALUE and heads and key_heads:
            head_rows = rows // (heads + 2 * key_heads)
            parts = [(heads * head_rows, devices), (key_heads * head_rows, key_devices)]
        return all(size % (count * scheme.row_multiple) == 0 for size, count in parts)

    return [
        devices
        for devices in range(1, _MAX_DEVICES + 1)
        if all(count % devices == 0 for count in counts)
        and (key_heads is None or key_heads % devices == 0 or (heads and devices % key_heads == 0))
        and all(fits(*layer, devices) for layer in layers)
    ]


def _least_columns(layer: PlannedLayer) -> int:
    tile = expert_columns(layer.scheme) if roles.ROUTED_EXPERT.match(layer.module) else 1
    return max(tile, layer.scheme.column_multiple)


def _counts(source: Source) -> Iterator[int]:
    yield from filter(None, map(source.setting, _DIVIDED))
    for config in (source.config, source.config.get("thinker_config")):
        towers = map(config.get, _TOWERS) if isinstance(config, dict) else ()
        for tower in towers:
            if isinstance(tower, dict):
                yield from (size for size in map(tower.get, _DIVIDED) if type(size) is int)
