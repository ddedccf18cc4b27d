"""Finds and reads the tensors that a model keeps in files beside its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx import TensorProto
from onnx.external_data_helper import ExternalDataInfo

_CHUNK = 2**24


def file_of(tensor: TensorProto, model: Path) -> Path:
    """The real file of a tensor's data.

    ONNX's own reader refuses every link, so that a stranger's model cannot name a private file.
    This follows a link only to where the model's files belong.
    """
    with _naming(tensor, model):
        location = ExternalDataInfo(tensor).location
        file = Path(os.path.realpath(model.parent / location))
        if not _belongs_to(model, file):
            raise ValueError(f"'{location}' leads outside the model's folder, to {file}")
        if not file.is_file():
            raise ValueError(f"there is no file '{location}'")
        return file


def chunks_of(tensor: TensorProto, model: Path) -> Iterator[bytes]:
    path = file_of(tensor, model)
    with _naming(tensor, model), path.open("rb") as file:
        place, size = ExternalDataInfo(tensor), os.fstat(file.fileno()).st_size
        start = place.offset or 0
        end = max(start, size) if place.length is None else start + place.length
        if not 0 <= start <= end <= size:
            raise ValueError(
                f"it is bytes {start} to {end} of '{place.location}', which has {size}"
            )
        file.seek(start)
        for position in range(start, end, _CHUNK):
            wanted = min(_CHUNK, end - position)
            chunk = file.read(wanted)
            if len(chunk) < wanted:
                raise ValueError(f"'{place.location}' was cut short while it was read")
            yield chunk


def _belongs_to(model: Path, file: Path) -> bool:
    folder = model.parent.resolve()
    if file.is_relative_to(folder) or file.parent == model.resolve().parent:
        return True
    # A hub cache links CACHE/models--NAME/snapshots/* to that model's blobs, or to shared ones.
    return any(
        file.is_relative_to((owner / "blobs").resolve())
        for snapshots in folder.parents
        if snapshots.match("*--*/snapshots")
        for owner in (snapshots.parent, snapshots.parent.parent)
    )


@contextmanager
def _naming(tensor: TensorProto, model: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{model}: cannot read the data of '{tensor.name}': {error}") from None
