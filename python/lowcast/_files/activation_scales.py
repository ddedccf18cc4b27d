"""The file of activation scales that `lowcast calibrate` writes and `lowcast quantize` reads.

{
  "lowcast_activation_scales": 2,
  "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
  "method": "ifmr",
  "tokens": 4096,
  "layers": {
    "model.layers.0.mlp.up_proj":
      {"symmetric_scale": 0.031, "scale": 0.027, "offset": -12, "per_token": false}
  },
  "weights": {
    "model.layers.0.mlp.up_proj.weight": {"signs": "5c1e07ab", "magnitude": 0.1524}
  }
}

Version 1 has no `per_token` and no `weights`.
"""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from lowcast._files.atomic_write import atomic_write
from lowcast._files.safetensors import unique_keys

VERSION = 2

_VERSION_KEY = "lowcast_activation_scales"
_FLOAT32_MIN, _FLOAT32_MAX = 2.0**-149, (2 - 2.0**-23) * 2.0**127
# Enough for 100,000 layers, and a model's weights are refused without being read.
_MAX_FILE_BYTES = 32 << 20
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class InputScales:
    """Two ways to turn a layer's input into int8.

    The codes are `rint(x / symmetric_scale)`, or `rint(x / scale) + offset`, clamped.
    """

    symmetric_scale: float
    scale: float
    offset: int
    per_token: bool = False
    """Either would ruin the input, so the layer is to find a scale for each token as it runs."""


@dataclass(frozen=True)
class Fingerprint:
    """What tells a tensor from another model's, whichever float type it is stored in."""

    signs: str
    magnitude: float


@dataclass(frozen=True)
class ActivationScales:
    model: str
    method: str
    tokens: int
    # By the Linear module's name in the checkpoint; in version 1, in the loaded model.
    layers: Mapping[str, InputScales]
    # By the tensor's name in the checkpoint.
    weights: Mapping[str, Fingerprint] = field(default_factory=dict)


def write(path: str | os.PathLike[str], scales: ActivationScales) -> None:
    """Write the file, an entry to a line. What `read` would refuse is refused here."""
    layers = {
        name: {
            "symmetric_scale": float(layer.symmetric_scale),
            "scale": float(layer.scale),
            "offset": float(layer.offset),
            "per_token": bool(layer.per_token),
        }
        for name, layer in scales.layers.items()
    }
    weights = {name: vars(fingerprint) for name, fingerprint in scales.weights.items()}
    version = {_VERSION_KEY: VERSION}
    checked = _parse(
        version
        | vars(scales)
        | {"tokens": int(scales.tokens), "layers": layers, "weights": weights}
    )
    entries = [f"  {json.dumps(k)}: {_format(v)}" for k, v in (version | vars(checked)).items()]
    with atomic_write(path) as file:
        file.write(("{\n" + ",\n".join(entries) + "\n}\n").encode())


def _format(value: object) -> str:
    if not isinstance(value, dict) or not value:
        return json.dumps(value)
    rows = [f"    {json.dumps(name)}: {json.dumps(vars(entry))}" for name, entry in value.items()]
    return "{\n" + ",\n".join(rows) + "\n  }"


def read(path: str | os.PathLike[str]) -> ActivationScales:
    with Path(path).open("rb") as file:
        text = file.read(_MAX_FILE_BYTES + 1)
    try:
        if len(text) > _MAX_FILE_BYTES:
            raise ValueError(
                f"over {_MAX_FILE_BYTES >> 20} MiB, so not a file of activation scales"
            )
        return _parse(_parse_json(text))
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def _parse_json(text: bytes) -> object:
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None


def _parse(document: object) -> ActivationScales:
    if not isinstance(document, dict) or _VERSION_KEY not in document:
        raise ValueError("not a file of activation scales, as `lowcast calibrate` writes")
    version = document[_VERSION_KEY]
    if not _is_whole(version) or version < 1:
        raise ValueError(f"there is no format version {version!r}; it must be a number, such as 2")
    if version > VERSION:
        raise ValueError(
            f"the file has format version {version}, and this lowcast reads up to {VERSION}; "
            "upgrade lowcast"
        )
    _, model, method, tokens, layers, weights = _fields(
        "the file",
        {"weights": {}} | document,
        (_VERSION_KEY, "model", "method", "tokens", "layers", "weights"),
    )
    if not isinstance(model, str) or not isinstance(method, str):
        raise ValueError(f"model and method must be strings, got {model!r} and {method!r}")
    if not _is_whole(tokens) or tokens < 0:
        raise ValueError(f"tokens must be a count, got {tokens!r}")
    if not isinstance(layers, dict) or not layers:
        raise ValueError("layers must map one or more module names to their scales")
    if not isinstance(weights, dict):
        raise ValueError("weights must map tensor names to their fingerprints")
    return ActivationScales(
        _without_folders(model),
        method,
        int(tokens),
        {name: _parse_layer(f"layer {name!r}", entry) for name, entry in layers.items()},
        {name: _parse_fingerprint(f"weight {name!r}", entry) for name, entry in weights.items()},
    )


def _without_folders(model: str) -> str:
    """Version 1 has the path as it was typed, and the name goes into reports and model cards."""
    if _HUB_ID.fullmatch(model) or not re.search(r"[/\\]", model):
        return model
    return PureWindowsPath(model).name


def _parse_layer(where: str, entry: object) -> InputScales:
    symmetric_scale, scale, offset, per_token = _fields(
        where,
        {"per_token": False} | entry if isinstance(entry, dict) else entry,
        ("symmetric_scale", "scale", "offset", "per_token"),
    )
    for key, value in (("symmetric_scale", symmetric_scale), ("scale", scale)):
        if type(value) not in (int, float) or not _FLOAT32_MIN <= value <= _FLOAT32_MAX:
            raise ValueError(f"{where}: {key} must be a positive float32 number, got {value!r}")
    if not _is_whole(offset) or not -128 <= offset <= 127:
        raise ValueError(f"{where}: offset must be a whole number in [-128, 127], got {offset!r}")
    if not isinstance(per_token, bool):
        raise ValueError(f"{where}: per_token must be true or false, got {per_token!r}")
    return InputScales(float(symmetric_scale), float(scale), int(offset), per_token)


def _parse_fingerprint(where: str, entry: object) -> Fingerprint:
    signs, magnitude = _fields(where, entry, ("signs", "magnitude"))
    if not isinstance(signs, str) or not re.fullmatch("[0-9a-f]{8}", signs):
        raise ValueError(f"{where}: signs must be 8 hexadecimal digits, got {signs!r}")
    if type(magnitude) not in (int, float) or not 0 <= magnitude <= _FLOAT32_MAX:
        raise ValueError(f"{where}: magnitude must be a number of 0 or more, got {magnitude!r}")
    return Fingerprint(signs, float(magnitude))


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
