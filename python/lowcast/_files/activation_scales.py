"""The file of activation scales that `lowcast calibrate` writes and `lowcast quantize` reads.

{
  "lowcast_activation_scales": 1,
  "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
  "method": "ifmr",
  "tokens": 4096,
  "layers": {
    "model.layers.0.mlp.up_proj": {"symmetric_scale": 0.031, "scale": 0.027, "offset": -12}
  }
}
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowcast._files.atomic_write import atomic_write
from lowcast._files.safetensors import unique_keys

VERSION = 1

_VERSION_KEY = "lowcast_activation_scales"
_FLOAT32_MIN, _FLOAT32_MAX = 2.0**-149, (2 - 2.0**-23) * 2.0**127


@dataclass(frozen=True)
class InputScales:
    """Two ways to turn a layer's input into int8.

    The codes are `rint(x / symmetric_scale)`, or `rint(x / scale) + offset`, clamped.
    """

    symmetric_scale: float
    scale: float
    offset: int


@dataclass(frozen=True)
class ActivationScales:
    model: str
    method: str
    tokens: int
    # By the Linear module's name in the loaded model, as `named_modules()` gives it.
    layers: Mapping[str, InputScales]


def write(path: str | os.PathLike[str], scales: ActivationScales) -> None:
    """Write the file, a layer to a line. What `read` would refuse is refused here."""
    head = {
        _VERSION_KEY: VERSION,
        "model": scales.model,
        "method": scales.method,
        "tokens": int(scales.tokens),
    }
    layers = {
        name: {
            "symmetric_scale": float(layer.symmetric_scale),
            "scale": float(layer.scale),
            "offset": float(layer.offset),
        }
        for name, layer in scales.layers.items()
    }
    checked = _parse(head | {"layers": layers})
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in head.items()]
    rows = [f"    {json.dumps(name)}: {json.dumps(vars(v))}" for name, v in checked.layers.items()]
    text = "\n".join(["{", *lines, '  "layers": {', ",\n".join(rows), "  }", "}", ""])
    with atomic_write(path) as file:
        file.write(text.encode())


def read(path: str | os.PathLike[str]) -> ActivationScales:
    try:
        document = json.loads(Path(path).read_bytes(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)}: not valid JSON: {error}") from None
    try:
        return _parse(document)
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def _parse(document: object) -> ActivationScales:
    if not isinstance(document, dict) or _VERSION_KEY not in document:
        raise ValueError("not a file of activation scales, as `lowcast calibrate` writes")
    version = document[_VERSION_KEY]
    if not _is_whole(version) or version < 1:
        raise ValueError(f"there is no format version {version!r}")
    if version > VERSION:
        raise ValueError(
            f"the file has format version {version}, and this lowcast reads up to {VERSION}; "
            "upgrade lowcast"
        )
    _, model, method, tokens, layers = _fields(
        "the file", document, (_VERSION_KEY, "model", "method", "tokens", "layers")
    )
    if not isinstance(model, str) or not isinstance(method, str):
        raise ValueError(f"model and method must be strings, got {model!r} and {method!r}")
    if not _is_whole(tokens) or tokens < 0:
        raise ValueError(f"tokens must be a count, got {tokens!r}")
    if not isinstance(layers, dict) or not layers:
        raise ValueError("layers must map one or more module names to their scales")
    parsed = {name: _parse_layer(f"layer {name!r}", entry) for name, entry in layers.items()}
    return ActivationScales(model, method, int(tokens), parsed)


def _parse_layer(where: str, entry: object) -> InputScales:
    symmetric_scale, scale, offset = _fields(where, entry, ("symmetric_scale", "scale", "offset"))
    for key, value in (("symmetric_scale", symmetric_scale), ("scale", scale)):
        if type(value) not in (int, float) or not _FLOAT32_MIN <= value <= _FLOAT32_MAX:
            raise ValueError(f"{where}: {key} must be a positive float32 number, got {value!r}")
    if not _is_whole(offset) or not -128 <= offset <= 127:
        raise ValueError(f"{where}: offset must be a whole number in [-128, 127], got {offset!r}")
    return InputScales(float(symmetric_scale), float(scale), int(offset))


def _fields(where: str, entry: object, keys: Sequence[str]) -> list[Any]:
    if not isinstance(entry, dict):
        raise ValueError(f"{where} must be an object with {', '.join(keys)}")
    if unknown := [key for key in entry if key not in keys]:
        raise ValueError(f"{where} has the unknown key {unknown[0]!r}; expected {', '.join(keys)}")
    if missing := [key for key in keys if key not in entry]:
        raise ValueError(f"{where} lacks {missing[0]!r}")
    return [entry[key] for key in keys]


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())
