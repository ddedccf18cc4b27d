"""Finds out how a checkpoint is quantized, and refuses by name what lowcast cannot read."""

from collections.abc import Mapping
from typing import Any

from lowcast._files.bounded_json import read_object
from lowcast._files.model_folder import CONFIG_FILE, ModelFolder
from lowcast._files.safetensors import Tensor
from lowcast.checkpoint._formats import READABLE, SETTINGS_FILES
from lowcast.checkpoint._formats.format import Format, listed

_METHOD = "quant_method"
# Weights would be decoded wrongly by the one of two values that is not meant.
_MUST_AGREE = ("bits", "group_size", "checkpoint_format", "version", "quant_algo")
# Settings that give a method away where none is named.
_TELLTALES = {
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "quant_algo": "modelopt",
    "desc_act": "gptq",
    "q_group_size": "awq",
}
_OTHER_NAMES = {"modelopt_fp4": "modelopt", "modelopt_mixed": "modelopt"}
# Methods that keep their settings in a file of their own, which lowcast does not read.
_OTHER_FILES = {"quantization_map.json": "quanto", "qmodel.pt": "hqq"}


def find_format(
    name: str, folder: ModelFolder, in_config: Any, tensors: Mapping[str, Tensor]
) -> tuple[Format | None, Any]:
    """The checkpoint's format, and that format's settings."""
    for file, format in SETTINGS_FILES.items():
        if file in folder.files:
            return format, read_object(folder.fetch(file))
    if in_config is not None and not isinstance(in_config, dict):
        raise ValueError(f"{name}: quantization_config in {CONFIG_FILE} must be an object")
    # A float model may have kept such a file from the model that it was decoded from.
    if in_config is None and not any(map(is_codes, tensors.values())):
        return None, None
    settings = _flat(in_config or {})
    method = _method(settings)
    for format in READABLE:
        if (side_file := format.side_file) and side_file in folder.files:
            beside = _flat(read_object(folder.fetch(side_file)))
            if method in (None, own := _method(beside) or format.quant_method):
                method, settings = own, _merged(name, side_file, beside, settings)
                break
    method = method or next((v for file, v in _OTHER_FILES.items() if file in folder.files), None)
    if method is None and in_config is None:
        return None, None
    for format in READABLE:
        if method and format.quant_method == method:
            return format, settings
    if method is None and {"bits", "group_size"} <= settings.keys():
        method = "mlx"
    how = f"the method {method!r}" if method else f"no {_METHOD} in its settings"
    titles = listed(["float", *(format.title for format in READABLE)])
    raise ValueError(f"{name}: quantized with {how}; lowcast reads {titles} checkpoints")


def is_codes(tensor: Tensor) -> bool:
    ends = (".weight", ".weight_packed", ".qweight", ".weight._data", ".W_q", ".B")
    is_weight = tensor.name.endswith(ends) and tensor.dtype.kind in "iu"
    return is_weight or tensor.dtype.name.startswith("float8")


def _flat(settings: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt's own file has its settings one level down."""
    inner = settings.get("quantization")
    return settings | inner if isinstance(inner, dict) else settings


def _method(settings: Mapping[str, Any]) -> str | None:
    if stated := settings.get(_METHOD):
        return _OTHER_NAMES.get(method := str(stated).lower(), method)
    return next((method for key, method in _TELLTALES.items() if key in settings), None)


def _merged(
    name: str, file: str, beside: dict[str, Any], in_config: dict[str, Any]
) -> dict[str, Any]:
    given = {key: value for key, value in in_config.items() if value is not None}
    for key in _MUST_AGREE:
        values = (given.get(key), beside.get(key))
        if None not in values and len({str(value).lower() for value in values}) > 1:
            raise ValueError(
                f"{name}: {key} is {values[0]!r} in {CONFIG_FILE}, but {values[1]!r} in {file}"
            )
    return beside | given
