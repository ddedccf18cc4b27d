"""Reads and writes ONNX files and their external data."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, TensorProto
from onnx.external_data_helper import uses_external_data

from lowcast._files.atomic_write import atomic_write

from ._external_data import chunks_of, file_of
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
        tensor.raw_data = b"".join(chunks_of(tensor, path))
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]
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
    inputs = {source, *(file_of(tensor, source) for tensor in external)}
    for output in [target, data_path] if external else [target]:
        _check_is_no_input(output, inputs, source)
    with ExitStack() as files:
        # The model is the last to appear, so it never names data that is not there.
        model_file = files.enter_context(_write(target, inputs))
        if external:
            data_file = files.enter_context(_write(data_path, inputs))
            for tensor in external:
                _copy_data(tensor, source, data_file, data_path.name)
        model_file.write(model.SerializeToString())
        model_file.flush()
    return data_path if external else None


def _check_is_no_input(output: Path, inputs: set[Path], source: Path) -> None:
    if output.exists() and any(map(output.samefile, inputs)):
        role = "is the model to lower" if output.samefile(source) else f"holds the data of {source}"
        raise ValueError(f"{output}: {role}; choose another name to write")


@contextmanager
def _write(path: Path, inputs: set[Path]) -> Iterator[BinaryIO]:
    """The file has no permission that one of the inputs lacks."""
    with atomic_write(path) as file:
        mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
        for source in inputs:
            mode &= source.stat().st_mode
        os.fchmod(file.fileno(), mode)
        yield file


def _parse(data: bytes, name: str) -> ModelProto:
    try:
        model = ModelProto.FromString(data)
    except DecodeError as error:
        raise ValueError(f"{name}: not an ONNX model ({error})") from None
    if not model.HasField("graph"):
        raise ValueError(f"{name}: not an ONNX model (it has no graph)")
    return model


def _copy_data(tensor: TensorProto, source: Path, file: BinaryIO, location: str) -> None:
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    length = sum(map(file.write, chunks_of(tensor, source)))
    del tensor.external_data[:]
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))
