"""A streaming reader and writer of the safetensors format, FP8 and bfloat16 included.

A file is a little-endian 64-bit length, a JSON header of that length, and the tensors' bytes in
C order, end to end.
"""

import itertools
import json
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lowcast._files import bounded_json, git_lfs
from lowcast._files.atomic_write import atomic_write

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "I8": np.dtype(np.int8),
    "I16": np.dtype(np.int16),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
    "U8": np.dtype(np.uint8),
    "U16": np.dtype(np.uint16),
    "U32": np.dtype(np.uint32),
    "U64": np.dtype(np.uint64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
    "F64": np.dtype(np.float64),
    "C64": np.dtype(np.complex64),
}
# A file packs these tighter than NumPy can, so they are read and written only as bytes.
PACKED_BITS: dict[np.dtype[Any], int] = {
    np.dtype(ml_dtypes.float4_e2m1fn): 4,
    np.dtype(ml_dtypes.float6_e2m3fn): 6,
    np.dtype(ml_dtypes.float6_e3m2fn): 6,
}
_ALL_DTYPES = DTYPES | dict(zip(("F4", "F6_E2M3", "F6_E3M2"), PACKED_BITS, strict=True))
_DTYPE_NAMES = {dtype: name for name, dtype in _ALL_DTYPES.items()}

_METADATA_KEY = "__metadata__"
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 25_000_000  # As on the hub. It is room for about 200,000 tensors.
_MAX_RANK = 32  # NumPy 1's limit.
_ELEMENTS_PER_WRITE = 1 << 20
_BYTES_PER_FLUSH = 1 << 25

# Fills a buffer from an offset in a file, as far as that goes, and gives the number of bytes.
ReadInto = Callable[[memoryview, int], int]


class Spec(NamedTuple):
    """What a header says of a tensor that is yet to be written."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return _bit_count(self.dtype, self.shape) // 8


@dataclass(frozen=True, slots=True)
class Tensor:
    """Where a tensor lies in a file. Its bytes are read only on request."""

    path: Path
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int

    @property
    def nbytes(self) -> int:
        return _bit_count(self.dtype, self.shape) // 8

    def read(self) -> NDArray[Any]:
        return self._read(self.offset, self.shape)

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        """Read `tensor[start:stop]`, and no other byte."""
        if not self.shape or not 0 <= start <= stop <= self.shape[0]:
            raise IndexError(f"tensor {self.name!r} of {self.shape} has no rows {start}:{stop}")
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return self._read(self.offset + start * row_bytes, (stop - start, *self.shape[1:]))

    def read_elements(self, start: int, stop: int) -> NDArray[Any]:
        """Read `tensor.ravel()[start:stop]`, and no other byte."""
        if not 0 <= start <= stop <= math.prod(self.shape):
            raise IndexError(f"tensor {self.name!r} of {self.shape} has no elements {start}:{stop}")
        return self._read(self.offset + start * self.dtype.itemsize, (stop - start,))

    def as_bytes(self) -> "Tensor":
        return replace(self, dtype=DTYPES["U8"], shape=(self.nbytes,))

    def opened(self) -> AbstractContextManager[ReadInto]:
        """Its whole file."""
        return opened(self.path)

    def cut_off(self) -> ValueError:
        return ValueError(f"{self.path}: the file is cut off in tensor {self.name!r}")

    def _read(self, offset: int, shape: tuple[int, ...]) -> NDArray[Any]:
        if self.dtype in PACKED_BITS:
            raise ValueError(f"{self.path}: tensor {self.name!r} is packed {self.dtype.name}")
        array = np.empty(shape, self.dtype)
        with self.opened() as read_into:
            if read_into(array.reshape(-1).view(np.uint8).data, offset) != array.nbytes:
                raise self.cut_off()
        return array


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


@contextmanager
def opened(path: Path) -> Iterator[ReadInto]:
    with path.open("rb", buffering=0) as file:
        yield partial(_read_at, file.fileno())


def read_header(path: str | os.PathLike[str]) -> Header:
    """List a file's tensors in the order of their bytes, having checked that they fill it."""
    path = Path(path)
    with opened(path) as read_into:
        return parse_header(path, read_into, path.stat().st_size)


def parse_header(path: Path, read_into: ReadInto, file_size: int | None) -> Header:
    """As `read_header`, for a file that lies anywhere. Its size may be unknown."""
    try:
        text = _read_header_text(read_into)
        entries = _parse_json(text)
        metadata = _parse_metadata(entries.pop(_METADATA_KEY, None))
        data_start = _LENGTH_BYTES + len(text)
        tensors = [_parse_tensor(path, name, entry, data_start) for name, entry in entries.items()]
        tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
        _check_end_to_end(tensors, data_start, file_size)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return Header({tensor.name: tensor for tensor in tensors}, metadata)


class PieceWriter:
    """Takes the pieces of a file's tensors in any order, and from any thread.

    `flusher` sends them to the disk meanwhile, which would otherwise idle until the end.
    """

    def __init__(
        self, descriptor: int, specs: Mapping[str, Spec], data_start: int, flusher: Executor
    ) -> None:
        self._descriptor = descriptor
        self._flusher = flusher
        self._flush: Future[None] | None = None
        self._unflushed = 0
        self._specs = specs
        starts = itertools.accumulate((spec.nbytes for spec in specs.values()), initial=data_start)
        self._offsets = dict(zip(specs, starts, strict=False))
        self._missing = {name: spec.nbytes for name, spec in specs.items()}
        self._lock = threading.Lock()

    def write(self, name: str, start: int, piece: NDArray[Any]) -> None:
        """Set `tensor.ravel()[start : start + piece.size]`, or those bytes of a packed tensor."""
        spec = self._specs[name]
        if spec.dtype in PACKED_BITS:
            spec = Spec(DTYPES["U8"], (spec.nbytes,))
        if piece.dtype != spec.dtype or not 0 <= start <= math.prod(spec.shape) - piece.size:
            raise ValueError(
                f"tensor {name!r} of {spec.dtype} {spec.shape} has no place for "
                f"{piece.size} of {piece.dtype} at {start}"
            )
        data = piece.ravel().view(np.uint8)
        _write_at(self._descriptor, data.data, self._offsets[name] + start * piece.itemsize)
        with self._lock:
            self._missing[name] -= piece.nbytes
            self._unflushed += piece.nbytes
            if self._unflushed >= _BYTES_PER_FLUSH and (self._flush is None or self._flush.done()):
                self.wait_for_flush()
                self._flush = self._flusher.submit(os.fsync, self._descriptor)
                self._unflushed = 0

    def wait_for_flush(self) -> None:
        """Raise its error, if it had one: the system tells of a failed write only once."""
        if self._flush is not None:
            self._flush.result()

    def incomplete(self) -> list[str]:
        return [name for name, count in self._missing.items() if count]


@contextmanager
def write_in_pieces(
    path: str | os.PathLike[str],
    specs: Mapping[str, Spec],
    metadata: Mapping[str, str] | None = None,
) -> Iterator[PieceWriter]:
    """Write tensors that are never whole in memory. `path` changes only if all goes well."""
    # Widest elements first, so that every tensor is aligned for a reader that maps the file.
    ordered = dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))
    text = _encode_header(ordered, metadata)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    with atomic_write(path) as file, ThreadPoolExecutor(1) as flusher:
        _write_at(file.fileno(), memoryview(header), 0)
        writer = PieceWriter(file.fileno(), ordered, len(header), flusher)
        yield writer
        writer.wait_for_flush()
        if names := writer.incomplete():
            raise ValueError(f"{os.fspath(path)}: the pieces do not add up to tensor {names[0]!r}")


def write(
    path: str | os.PathLike[str],
    arrays: Mapping[str, NDArray[Any]],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write arrays of any strides in small pieces. `path` changes only if all goes well."""
    specs = {name: Spec(x.dtype.newbyteorder("="), x.shape) for name, x in arrays.items()}
    for name, spec in specs.items():
        if spec.dtype in PACKED_BITS:
            raise TypeError(f"tensor {name!r}: an array of {spec.dtype} must be packed first")
    with write_in_pieces(path, specs, metadata) as writer:
        for name, array in arrays.items():
            start = 0
            for piece in _pieces(array):
                writer.write(name, start, piece)
                start += piece.size


def _bit_count(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    return math.prod(shape) * PACKED_BITS.get(dtype, 8 * dtype.itemsize)


def _read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    done = 0
    while done < len(buffer) and (count := os.preadv(descriptor, [buffer[done:]], offset + done)):
        done += count
    return done


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def _read_header_text(read_into: ReadInto) -> bytes:
    def read(offset: int, count: int) -> bytes:
        buffer = memoryview(bytearray(count))
        return bytes(buffer[: read_into(buffer, offset)])

    start = read(0, len(git_lfs.SIGNATURE))
    git_lfs.refuse_pointer(start)
    if len(start) <= _LENGTH_BYTES:
        raise ValueError(f"the file is cut off: it has only {len(start)} bytes")
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if not start[_LENGTH_BYTES:].startswith(b"{"):
        raise ValueError("not a safetensors file")
    if length > _MAX_HEADER_BYTES:
        raise ValueError(
            f"the header of {length:,} bytes is over the limit of {_MAX_HEADER_BYTES // 10**6} MB"
        )
    if len(text := read(_LENGTH_BYTES, length)) < length:
        raise ValueError(f"the file is cut off in its header of {length} bytes")
    return text


def _parse_json(text: bytes) -> dict[str, Any]:
    try:
        entries: dict[str, Any] = bounded_json.parse(text, unique_keys)
    except ValueError as error:
        raise ValueError(f"the header is {error}") from None
    return entries


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for JSON in which a repeated key is an error."""
    entries = {}
    for key, value in pairs:
        if key in entries:
            raise ValueError(f"{key!r} appears twice")
        entries[key] = value
    return entries


def _parse_metadata(entry: object) -> dict[str, str]:
    if entry is None:
        return {}
    if not isinstance(entry, dict) or not all(isinstance(text, str) for text in entry.values()):
        raise ValueError("the metadata must map strings to strings")
    return entry


def _parse_tensor(path: Path, name: str, entry: object, data_start: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            pass
        case _:
            raise ValueError(f"tensor {name!r} lacks a valid dtype, shape or data_offsets")
    if dtype not in _ALL_DTYPES:
        raise ValueError(f"tensor {name!r} has the unsupported dtype {dtype!r}")
    # An extent of 0 would hide the others from the comparison of sizes below.
    span = math.prod(filter(None, shape[:_MAX_RANK])) * _ALL_DTYPES[dtype].itemsize
    if len(shape) > _MAX_RANK or span > sys.maxsize:
        raise ValueError(f"tensor {name!r} has a shape that no array can have")
    tensor = Tensor(path, name, _ALL_DTYPES[dtype], tuple(shape), data_start + begin)
    if _bit_count(tensor.dtype, tensor.shape) % 8:
        raise ValueError(f"tensor {name!r} is {dtype} {shape}, which ends within a byte")
    if end - begin != tensor.nbytes:
        raise ValueError(
            f"tensor {name!r} is {dtype} {shape}, which takes {tensor.nbytes} bytes, "
            f"but the header gives it {end - begin}"
        )
    return tensor


def _check_end_to_end(tensors: list[Tensor], data_start: int, file_size: int | None) -> None:
    position = data_start
    for tensor in tensors:
        if tensor.offset != position:
            fault = "overlaps another" if tensor.offset < position else "follows a gap"
            raise ValueError(f"tensor {tensor.name!r} {fault}")
        position += tensor.nbytes
        if file_size is not None and position > file_size:
            raise ValueError(
                f"the file is cut off: tensor {tensor.name!r} ends at byte {position}, "
                f"but the file has {file_size}"
            )
    if file_size is not None and position < file_size:
        raise ValueError(f"the last {file_size - position} bytes belong to no tensor")


def _encode_header(specs: Mapping[str, Spec], metadata: Mapping[str, str] | None) -> bytes:
    entries: dict[str, object] = {}
    if metadata:
        entries[_METADATA_KEY] = _parse_metadata(dict(metadata))
    position = 0
    for name, spec in specs.items():
        if name == _METADATA_KEY:
            raise ValueError(f"safetensors reserves the name {name!r}")
        if spec.dtype not in _DTYPE_NAMES:
            raise TypeError(f"tensor {name!r}: safetensors cannot hold {spec.dtype}")
        entries[name] = {
            "dtype": _DTYPE_NAMES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": (position, position + spec.nbytes),
        }
        position += spec.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % _LENGTH_BYTES)


def _pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    pieces: Any = np.nditer(
        array,
        flags=["external_loop", "buffered", "zerosize_ok"],
        op_dtypes=[array.dtype.newbyteorder("=")],
        order="C",
        buffersize=_ELEMENTS_PER_WRITE,
    )
    yield from pieces
