"""Reads and writes ONNX files and their external data."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto
from onnx.external_data_helper import (
    ExternalDataInfo,
    load_external_data_for_tensor,
    uses_external_data,
)

from lowcast._files.atomic_write import atomic_write

from ._graphs import all_tensors

# So that a runtime can map each tensor.
_ALIGNMENT = 4096


def checked_model(model: object) -> ModelProto:
    if not isinstance(model, ModelProto):
        raise TypeError(
            f"model must be an onnx.ModelProto, its bytes or a path, not {type(model).__name__}"
        )
    return model


def load(model: object) -> ModelProto:
    """From a path, with its external data."""
    if isinstance(model, bytes):
        return _parse(model, "model")
    if not isinstance(model, str | os.PathLike):
        return checked_model(model)
    path = Path(model)
    loaded = load_structure(path)
    for tensor in filter(uses_external_data, all_tensors(loaded)):
        _load_data(tensor, path)
    return loaded


def load_structure(path: Path) -> ModelProto:
    """Leaves external data on disk."""
    return _parse(path.read_bytes(), str(path))


def save(model: ModelProto, source: Path, target: Path) -> Path | None:
    """Writes a model that came from `load_structure(source)`, and returns its data file, if any.

    External tensors are copied one at a time, and `model` is pointed at the copies.
    """
    external = list(filter(uses_external_data, all_tensors(model)))
    data_path = target.with_name(f"{target.name}.data")
    _check_not_overwritten(external, source, target, data_path)
    with ExitStack() as files:
        # The model is the last to appear, so it never names data that is not there.
        model_file = files.enter_context(atomic_write(target))
        if external:
            data_file = files.enter_context(atomic_write(data_path))
            for tensor in external:
                _copy_data(tensor, source, data_file, data_path.name)
        model_file.write(model.SerializeToString())
        model_file.flush()
    return data_path if external else None


def _parse(data: bytes, name: str) -> ModelProto:
    try:
        model = ModelProto.FromString(data)
    except DecodeError as error:
        raise ValueError(f"{name}: not an ONNX model ({error})") from None
    if not model.HasField("graph"):
        raise ValueError(f"{name}: not an ONNX model (it has no graph)")
    return model


def _load_data(tensor: TensorProto, source: Path) -> None:
    try:
        length = ExternalDataInfo(tensor).length
        load_external_data_for_tensor(tensor, str(source.parent))
        if length and len(tensor.raw_data) != length:
            raise ValueError("its file is too short")
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(f"{source}: cannot read the data of '{tensor.name}': {error}") from None
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _copy_data(tensor: TensorProto, source: Path, file: BinaryIO, location: str) -> None:
    loaded = TensorProto()
    loaded.CopyFrom(tensor)
    _load_data(loaded, source)
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    length = file.write(loaded.raw_data)
    del tensor.external_data[:]
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def _check_not_overwritten(
    external: list[TensorProto], source: Path, target: Path, data_path: Path
) -> None:
    needed = {
        (source.parent / entry.value).resolve()
        for tensor in external
        for entry in tensor.external_data
        if entry.key == "location"
    }
    # Two files cannot be replaced as one, so an interruption would spoil the source for good.
    for path in (target, data_path):
        if path.resolve() in needed:
            raise ValueError(f"{path}: holds the data of {source}; choose another name to write")
