"""The checkpoint that is read: its config, its tensors and the files that go with them."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowcast._files.bounded_json import read_object
from lowcast._files.model_files import WEIGHTS_KEY, ModelFiles
from lowcast._files.model_folder import CONFIG_FILE
from lowcast._files.remote_shards import RemoteShards
from lowcast._files.safetensors import PACKED_BITS, Tensor
from lowcast._models.families import family_of
from lowcast._models.roles import HEAD, WEIGHT
from lowcast.checkpoint._formats.detection import find_format, is_codes
from lowcast.checkpoint._formats.format import StoredModel
from lowcast.checkpoint._local_paths import without_local_paths
from lowcast.checkpoint._streamed import (
    MODEL_DTYPES,
    DType,
    PlainTensor,
    StreamedTensor,
    SubByteTensor,
    TransposedStack,
)

# Where a model of several parts keeps its language model's settings.
_TEXT_CONFIGS = ("text_config", "llm_config", "language_config", "thinker_config")
_LEFTOVER_SCALE = re.compile(
    r"(\.([qkv]|kv|prob|input|input_global)_scale|[._]activation_scale|\.qscale_act"
    r"|_proj(_input|\.output)_scale|\.[qkv]_zero_point|\.[kv]_proj\.[kv]_bias)$"
)
# These mean nothing without the codes that they belong to.
_PART_OF_CODES = re.compile(
    r"[._](qzeros|g_idx|weight_scale_2|weight_global_scale|pre_quant_scale)$"
)


@dataclass(frozen=True)
class Source:
    name: str
    # Without any word of quantization, of the weights' files, or of where the model was made.
    config: dict[str, Any]
    # Changes with the config, and with which tensors of which shards count.
    settings_digest: str
    dtype: DType
    tensors: list[StreamedTensor]
    shards: list[Path]
    stored_bytes: int
    # How the source is quantized, if it is.
    quantization: str | None
    dropped_tensors: list[str]
    config_file: Path
    files: Collection[str]
    # Present if its settings say that it is quantized.
    stored: StoredModel | None = None
    # False while only the headers of a hub model are here.
    is_readable: bool = True
    # Present if its shards are fetched from the hub as they are needed.
    remote: RemoteShards | None = None

    @property
    def model_types(self) -> list[str]:
        """The model's, and then those of its language model."""
        return [str(config.get("model_type")) for config in nested_configs(self.config)]

    def setting(self, *keys: str) -> int | None:
        """A size of the language model, under the first of its names that the config has."""
        for config in nested_configs(self.config)[::-1]:
            for key in keys:
                match config.get(key):
                    case int(size) | float(size) if size > 0 and size % 1 == 0:
                        return int(size)
                    case float(number) if not number.is_integer():
                        raise ValueError(
                            f"{self.name}: {key} in {CONFIG_FILE} must be whole, got {number}"
                        )
                    case str(text):
                        raise ValueError(
                            f"{self.name}: {key} in {CONFIG_FILE} must be a number, got {text!r}"
                        )
        return None


def read_source(name: str, model: ModelFiles) -> Source:
    folder = model.folder
    if folder is None:
        raise ValueError(f"{name}: this is one file; name the model's folder, with its config.json")
    if CONFIG_FILE not in folder.files and not folder.is_fully_listed:
        raise folder.lack_of(CONFIG_FILE)
    if CONFIG_FILE not in folder.files:
        raise ValueError(f"{name}: no {CONFIG_FILE}, which says how the weights are laid out")
    config = without_local_paths(read_object(folder.fetch(CONFIG_FILE)))
    config.pop(WEIGHTS_KEY, None)  # The output's weights have the usual names.
    if "configuration_files" in config:
        raise ValueError(
            f"{name}: configuration_files in {CONFIG_FILE} makes loaders read another config; "
            f"save the one that counts as {CONFIG_FILE}"
        )
    settings = [part.pop("quantization_config", None) for part in nested_configs(config)]
    tensors = {tensor.name: tensor for tensor in model.tensors if isinstance(tensor, Tensor)}
    format, own_settings = find_format(name, folder, next(filter(None, settings), None), tensors)

    plain = dict(tensors)
    decoded = format.take_weights(name, own_settings, plain) if format else []
    if format and format.transposes_conv1d:
        decoded = _as_in_the_float_model(config, decoded)
    if format and format.writes_zero_biases and model.is_readable:
        _drop_added_biases(config, decoded, plain)
    dropped = [key for key in plain if format and _LEFTOVER_SCALE.search(key)]
    for key in dropped:
        del plain[key]
    streamed: list[StreamedTensor] = [
        SubByteTensor(tensor) if tensor.dtype in PACKED_BITS else PlainTensor(tensor)
        for tensor in plain.values()
    ]
    places = {key: place for place, key in enumerate(tensors)}
    _refuse_stray_codes(plain, is_quantized=format is not None)

    return Source(
        name=name,
        config=config,
        settings_digest=hashlib.sha256(
            ascii(
                (config, settings, own_settings, [(t.name, t.path.name) for t in tensors.values()])
            ).encode()
        ).hexdigest(),
        dtype=_model_dtype(config, plain),
        tensors=sorted([*streamed, *decoded], key=lambda tensor: places[tensor.origin.name]),
        shards=list(dict.fromkeys(tensor.path for tensor in tensors.values())),
        stored_bytes=sum(tensor.nbytes for tensor in tensors.values()),
        quantization=format.title if format and decoded else None,
        dropped_tensors=dropped,
        config_file=folder.fetch(CONFIG_FILE),
        files=frozenset(folder.files),
        stored=StoredModel(name, format, own_settings, decoded, tensors) if format else None,
        is_readable=model.is_readable,
        remote=model.remote,
    )


def nested_configs(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config, and then those of its language model, outermost first."""
    inner = (config.get(key) for key in _TEXT_CONFIGS)
    return [config, *(c for part in inner if isinstance(part, dict) for c in nested_configs(part))]


def _as_in_the_float_model(
    config: dict[str, Any], weights: Sequence[StreamedTensor]
) -> Sequence[StreamedTensor]:
    if not family_of(str(part.get("model_type")) for part in nested_configs(config)).conv1d:
        return weights
    return [
        each
        if HEAD.pattern.match(each.name.removesuffix(WEIGHT))
        else TransposedStack(each.name, each)
        for each in weights
    ]


def _drop_added_biases(
    config: dict[str, Any], weights: Sequence[StreamedTensor], tensors: dict[str, Tensor]
) -> None:
    """A model that has no place for them may not load. No trained bias is all zeros."""
    names = [f"{weight.name.removesuffix(WEIGHT)}.bias" for weight in weights]
    settings = (item for part in nested_configs(config) for item in part.items())
    wants_biases = any("bias" in key and value is True for key, value in settings)
    if wants_biases or not all(name in tensors for name in names):
        return
    for name in names:
        if name.endswith("_proj.bias") and not tensors[name].as_bytes().read().any():
            del tensors[name]


def _refuse_stray_codes(tensors: Mapping[str, Tensor], *, is_quantized: bool) -> None:
    # A packed tensor is copied as it is, and so are its scales.
    packed = {t.name.rpartition(".")[0] for t in tensors.values() if t.dtype in PACKED_BITS}
    for tensor in tensors.values():
        if "scale" in tensor.name and tensor.name.rpartition(".")[0] in packed:
            continue
        if is_codes(tensor):
            raise ValueError(
                f"{tensor.path}: tensor {tensor.name!r} is stored as {tensor.dtype.name}, but "
                "its scale, or the config that says how to decode it, is missing"
            )
    for tensor in tensors.values() if is_quantized else ():
        if _PART_OF_CODES.search(tensor.name):
            raise ValueError(f"{tensor.path}: tensor {tensor.name!r} has no quantized weight")


def _model_dtype(config: dict[str, Any], tensors: Mapping[str, Tensor]) -> DType:
    """The type in which a loader will compute: the config's, or else that of most weights."""
    for part in nested_configs(config):
        if dtype := MODEL_DTYPES.get(str(part.get("dtype") or part.get("torch_dtype"))):
            return dtype
    sizes = Counter({"bfloat16": 0})
    for tensor in tensors.values():
        if tensor.dtype.name in MODEL_DTYPES:
            sizes[tensor.dtype.name] += tensor.nbytes
    return MODEL_DTYPES[sizes.most_common(1)[0][0]]
