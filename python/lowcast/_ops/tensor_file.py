"""The file format of a QuantizedTensor, as docs/reference/file-format.md defines it."""

import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowcast._files import safetensors

# The latest. A tensor is written in the first version that can hold it.
VERSION = 2
_OPTIONAL_TENSORS = {1: ("zero_point",), 2: ("zero_point", "global_scale")}

# The channel axis, by rank. Channels-last codes have it innermost in memory.
_CHANNEL_AXIS = {3: 0, 4: 1, 5: 1}


class SavedTensor(NamedTuple):
    """A QuantizedTensor's fields. With neither `axis` nor `block` it is quantized per tensor."""

    codes: NDArray[Any]
    format: str
    scale: NDArray[Any]
    zero_point: NDArray[Any] | None
    axis: int | None
    block: tuple[int, ...] | None
    global_scale: NDArray[Any] | None = None


def save(path: str | os.PathLike[str], stored: SavedTensor) -> None:
    arrays = {"codes": stored.codes, "scale": stored.scale}
    if stored.zero_point is not None:
        arrays["zero_point"] = stored.zero_point
    if stored.global_scale is not None:
        arrays["global_scale"] = stored.global_scale
    version = 1 if stored.global_scale is None else 2
    metadata = {"lowcast.version": str(version), "lowcast.format": stored.format}
    if stored.axis is not None:
        metadata["lowcast.axis"] = str(stored.axis)
    if stored.block is not None:
        metadata["lowcast.block"] = ",".join(map(str, stored.block))
    if _is_channels_last(stored.codes):
        metadata["lowcast.layout"] = "channels_last"
    safetensors.write(path, arrays, metadata)


def load(path: str | os.PathLike[str]) -> SavedTensor:
    """Read the fields back. Whether they agree with each other is for the caller to check."""
    header = safetensors.read_header(path)
    try:
        return _read(header, _version(header.metadata.get("lowcast.version")))
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None


def _version(text: str | None) -> int:
    if text is None:
        raise ValueError("this safetensors file was not written by QuantizedTensor.save")
    version = _integer("lowcast.version", text)
    if version > VERSION:
        raise ValueError(
            f"the file has format version {version}, and this lowcast reads up to {VERSION}; "
            "upgrade lowcast"
        )
    if version < 1:
        raise ValueError(f"there is no format version {version}")
    return version


def _read(header: safetensors.Header, version: int) -> SavedTensor:
    tensors, metadata = header.tensors, header.metadata
    optional = _OPTIONAL_TENSORS[version]
    if tensors.keys() - optional != {"codes", "scale"}:
        raise ValueError(
            f"expected the tensors codes, scale and perhaps {' and '.join(optional)}, "
            f"got {sorted(tensors)}"
        )
    if "lowcast.format" not in metadata:
        raise ValueError("the metadata lacks lowcast.format")
    axis = block = None
    if (text := metadata.get("lowcast.axis")) is not None:
        axis = _integer("lowcast.axis", text)
    if (text := metadata.get("lowcast.block")) is not None:
        block = tuple(_integer("lowcast.block", part) for part in text.split(",")) if text else ()
    return SavedTensor(
        codes=_in_layout(tensors["codes"].read(), metadata.get("lowcast.layout")),
        format=metadata["lowcast.format"],
        scale=tensors["scale"].read(),
        zero_point=tensors["zero_point"].read() if "zero_point" in tensors else None,
        axis=axis,
        block=block,
        global_scale=tensors["global_scale"].read() if "global_scale" in tensors else None,
    )


def _integer(key: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"{key} holds {text!r}, which is not an integer") from None


def _is_channels_last(codes: NDArray[Any]) -> bool:
    if codes.ndim not in _CHANNEL_AXIS or codes.flags.c_contiguous:
        return False
    return np.moveaxis(codes, _CHANNEL_AXIS[codes.ndim], -1).flags.c_contiguous


def _in_layout(codes: NDArray[Any], layout: str | None) -> NDArray[Any]:
    if layout is None:
        return codes
    if layout != "channels_last" or codes.ndim not in _CHANNEL_AXIS:
        raise ValueError(f"codes of rank {codes.ndim} cannot have the lowcast.layout {layout!r}")
    channels = _CHANNEL_AXIS[codes.ndim]
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(codes, channels, -1)), -1, channels)
