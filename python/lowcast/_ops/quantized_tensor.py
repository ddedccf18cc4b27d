"""The quantized tensor."""

import os
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from lowcast import _arrays, _core
from lowcast._arrays import Array, CpuOrGpuArray, TensorLike, cuda
from lowcast._arrays.cuda import Call, DeviceArray

from . import indexing, tensor_file
from .quantization import PER_BLOCK, BlockLike, Quantization, read_quantization, unscaled


class QuantizedTensor:
    """Codes, with one scale and zero point for each block of elements.

    ``value = (decode(code) - zero_point) * scale``. With neither ``axis`` nor ``block`` there is
    one scale. The arrays are kept, not copied, where they already have the right type. If
    the codes are on a GPU, the scales and zero points are put there too.

    ``len``, indexing and iteration work on rows, the first axis, as they do for a NumPy array:
    ``q[i].dequantize()`` is exactly ``q.dequantize()[i]``.

    Args:
        codes: As ``cast`` returns them. An 8-bit float format's may also be uint8.
        scale: Not negative: one value, one per index of ``axis``, or one per block.
        zero_point: Integers that fit the format, or float offsets as ``dynamic_quant`` gives them.
        block: The block's extents. Missing leading ones are 1, and edge blocks may be partial.
        global_scale: One finite, positive number that multiplies every scale, as in NVFP4.
    """

    __slots__ = ("__weakref__", "_codes", "_quantization")
    # Pickles name the class by its public path.
    __module__ = "lowcast"

    _codes: CpuOrGpuArray
    _quantization: Quantization

    def __init__(
        self,
        codes: TensorLike,
        format: str,
        scale: TensorLike,
        zero_point: TensorLike | None = None,
        *,
        axis: int | None = None,
        block: BlockLike | None = None,
        global_scale: TensorLike | None = None,
        stream: object = None,
    ) -> None:
        op = "QuantizedTensor"
        gpu = cuda.call_for(op, codes, stream)
        array = _arrays.codes(op, codes, format, gpu)
        shape, _ = _core.geometry(array, unscaled(format))
        quantization = read_quantization(
            op,
            shape,
            format,
            scale,
            zero_point,
            axis,
            block,
            gpu,
            global_scale=global_scale,
            float_offsets=True,
        )
        _core.validate(array, quantization)
        dtype = _core.format_info(format)[-1]
        if gpu is not None:
            quantization = quantization.map(
                lambda name, part: (
                    part if isinstance(part, DeviceArray) else gpu.duplicate(name, part)
                )
            )
        self._codes = array.view(dtype) if array.dtype.isnative else array.astype(dtype)
        self._quantization = quantization

    @property
    def codes(self) -> CpuOrGpuArray:
        """The stored codes: what PyTorch calls ``int_repr()``."""
        return self._codes

    @property
    def scale(self) -> CpuOrGpuArray:
        """One for each block: float32, or float8_e8m0fnu where it was given as that.

        Under a global scale, float8_e4m3fn is kept too.
        """
        return self._quantization.scale

    @property
    def zero_point(self) -> CpuOrGpuArray | None:
        """In the scale's shape: int32, or float32 from ``dynamic_quant``. None if symmetric."""
        return self._quantization.zero_point

    @property
    def global_scale(self) -> CpuOrGpuArray | None:
        """The float32, with no axes, that multiplies every scale. None if there is none."""
        return self._quantization.global_scale

    @property
    def format(self) -> str:
        return self._quantization.format

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values, with a 4-bit format's last axis unpacked."""
        return _core.geometry(self._codes, self._quantization)[0]

    @property
    def block(self) -> tuple[int, ...]:
        """The extent, along each axis, of the elements that share a scale."""
        return _core.geometry(self._codes, self._quantization)[1]

    @property
    def qscheme(self) -> str:
        """``per_tensor_affine``, ``per_channel_affine`` or ``per_block_affine``."""
        if self._quantization.axis is not None:
            return "per_channel_affine"
        return "per_tensor_affine" if self._quantization.block is None else "per_block_affine"

    @property
    def axis(self) -> int | None:
        """The channel axis, counted from the front. None unless the scheme is per channel."""
        return self._quantization.axis

    @property
    def device(self) -> str:
        """``cpu``, or such as ``cuda:0``."""
        return self._codes.device

    @property
    def nbytes(self) -> int:
        """The size of the codes, scales and zero points together."""
        arrays = (self.codes, self.scale, self.zero_point, self.global_scale)
        return sum(array.nbytes for array in arrays if array is not None)

    def dequantize(
        self, dtype: DTypeLike = "float32", *, out: object = None, stream: object = None
    ) -> CpuOrGpuArray:
        """Returns the values: computed in float32, then rounded to float16 or bfloat16 if asked."""
        op = "dequantize"
        gpu = cuda.call_for(op, self._codes, stream, out)
        values = _core.dequantize(
            self._codes,
            self._quantization,
            _arrays.result_dtype(op, dtype),
            _arrays.output(op, "out", out, gpu),
            gpu,
        )
        return values if out is None else out

    def to(self, device: object, *, stream: object = None) -> "QuantizedTensor":
        """A copy on ``cpu``, ``cuda`` or such as ``cuda:1``; or this tensor, if it is there.

        Copying from a GPU waits for it. Between two GPUs, ``stream`` is of the second.
        """
        op = "to"
        number = cuda.parse_device(op, device)
        if number == cuda.device_of(self._codes):
            return self
        target = None if number is None else Call(op, number, stream)
        source = cuda.call_for(op, self._codes, stream if target is None else None)

        def moved(name: str, array: Any) -> CpuOrGpuArray:
            on_host = array if source is None else source.to_host(name, array)
            return on_host if target is None else target.duplicate(name, on_host)

        return wrap(moved("codes", self._codes), self._quantization.map(moved))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file, which appears under its name only when it is complete."""
        on_host = self.to("cpu")
        tensor_file.save(path, tensor_file.SavedTensor(on_host._codes, *on_host._quantization))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "QuantizedTensor":
        """Reads a file that ``save`` wrote, to the CPU."""
        stored = tensor_file.load(path)
        tensor = cls.__new__(cls)
        try:
            tensor._restore(**stored._asdict())
        except (TypeError, ValueError) as error:
            raise ValueError(f"{os.fspath(path)}: {error}") from None
        return tensor

    def __len__(self) -> int:
        if self._codes.ndim == 0:
            raise TypeError("QuantizedTensor: a tensor with no axes has no length")
        return self.shape[0]

    def __getitem__(self, index: object) -> "QuantizedTensor":
        """Rows, by an integer, a slice, an array of integers or a mask.

        An integer or a slice gives a view of the codes. Where other rows use the same scales,
        the view's are read-only, so that it cannot change those rows as an ``out``.
        """
        return wrap(*indexing.select(self._codes, self._quantization, index))

    def __iter__(self) -> Iterator["QuantizedTensor"]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        """Always true. Otherwise ``len`` would decide, and fail for a tensor with no axes."""
        return True

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """Otherwise NumPy would take it for nested sequences, and make an object of each value."""
        raise TypeError("a QuantizedTensor is not an array; use its .dequantize() or its .codes")

    def __getstate__(self) -> dict[str, Any]:
        if self.device != "cpu":
            return {**self.to("cpu").__getstate__(), "device": self.device}
        # Before protocol 5, NumPy pickles channels-last codes as row-major ones.
        axes = sorted(range(self._codes.ndim), key=lambda axis: -abs(self._codes.strides[axis]))
        return {"codes": self._codes.transpose(axes), "axes": axes, **self._quantization._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = {name: state.get(name) for name in Quantization._fields}
        self._restore(state["codes"].transpose(np.argsort(state["axes"]).tolist()), **fields)
        moved = self.to(state.get("device", "cpu"))
        self._codes, self._quantization = moved._codes, moved._quantization

    def _restore(self, codes: Array, **fields: Any) -> None:
        QuantizedTensor.__init__(self, codes, **fields)
        if np.ndim(fields["scale"]) == 0 and self.qscheme == "per_tensor_affine":
            # dynamic_quant gives a vector one scale with no axes.
            self._quantization = self._quantization.map(lambda _, part: part.reshape(()), PER_BLOCK)

    def __repr__(self) -> str:
        granularity = ""
        if self.axis is not None:
            granularity = f", axis={self.axis}"
        elif self._quantization.block is not None:
            granularity = f", block={self.block}"
        if (global_scale := self.global_scale) is not None:
            # To read a GPU's would be to wait for it.
            granularity += (
                f", global_scale={global_scale[()]!s}"
                if self.device == "cpu"
                else ", global_scale=..."
            )
        device = "" if self.device == "cpu" else f", device={self.device!r}"
        return (
            f"QuantizedTensor(shape={self.shape}, format={self.format!r}, "
            f"qscheme={self.qscheme!r}{granularity}{device})"
        )


def wrap(codes: CpuOrGpuArray, quantization: Quantization) -> QuantizedTensor:
    """A tensor from what the core has already checked."""
    tensor = QuantizedTensor.__new__(QuantizedTensor)
    tensor._codes = codes
    tensor._quantization = quantization
    return tensor


def checked(op: str, name: str, tensor: object) -> QuantizedTensor:
    if not isinstance(tensor, QuantizedTensor):
        raise TypeError(f"{op}: {name} must be a QuantizedTensor, not {type(tensor).__name__}")
    return tensor
