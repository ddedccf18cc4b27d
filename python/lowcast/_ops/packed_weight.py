"""A quantized matrix, rearranged for ``linear``."""

from typing import Any, NoReturn

from numpy.typing import DTypeLike

from lowcast import _arrays, _core
from lowcast._arrays import Array, TensorLike

from . import results
from .quantized_tensor import QuantizedTensor, checked


class PackedWeight:
    """What ``pack`` returns. It cannot be changed, and shares no memory with ``q``.

    Its bytes are private. A pickle or a copy holds the tensor that ``unpack`` gives, and packs it
    again.
    """

    __slots__ = ("__weakref__", "_data", "_format", "_shape")
    # Pickles name the class by its public path.
    __module__ = "lowcast"

    def __init__(self, q: QuantizedTensor) -> None:
        if checked("pack", "q", q).device != "cpu":
            raise ValueError(
                f"pack: q is on {q.device}, but packed weights run only on the CPU; use q.to('cpu')"
            )
        self._hold(_core.pack(q._codes, q._quantization))

    def _hold(self, data: Array) -> None:
        self._shape, self._format = _core.describe_packed(data)
        self._data = data

    @property
    def shape(self) -> tuple[int, int]:
        """``(N, K)``: the outputs, then the inputs."""
        return self._shape

    @property
    def format(self) -> str:
        return self._format

    @property
    def nbytes(self) -> int:
        return self._data.nbytes

    def unpack(self) -> QuantizedTensor:
        """Returns a copy of the tensor that was packed."""
        return results.computed(self._format, _core.unpack(self._data), None)

    def rows(self, indices: TensorLike, dtype: DTypeLike = "float32", *, out: object = None) -> Any:
        """Returns ``unpack().dequantize(dtype)[indices]``, and decodes only those rows.

        This is an embedding's lookup. ``indices`` has any shape, and runs from 0 to N - 1.
        """
        op = "weight_rows"
        values = _core.weight_rows(
            self._data,
            _arrays.counts(op, "indices", indices),
            _arrays.result_dtype(op, dtype),
            _arrays.output(op, "out", out),
        )
        return values if out is None else out

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a PackedWeight is not an array; use its .unpack().dequantize()")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.unpack(),)

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, format={self.format!r}, nbytes={self.nbytes})"


def pack(q: QuantizedTensor) -> PackedWeight:
    """Rearranges a weight ``[N, K]`` for ``linear``, in about the bytes of its codes and scales.

    Args:
        q: A matrix of ``int8``, ``int4``, ``float8_e4m3fn``, ``float8_e5m2`` or ``float4_e2m1fn``,
            with a scale for the tensor, for each row, or for each group or block. Only integers
            may have zero points.
    """
    return PackedWeight(q)


def from_data(data: TensorLike) -> PackedWeight:
    """A weight over bytes that ``pack`` made, which the core checks."""
    weight = PackedWeight.__new__(PackedWeight)
    weight._hold(_arrays.values("PackedWeight", "data", data))
    return weight
