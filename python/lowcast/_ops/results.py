"""Gives an operator's codes and scales to a new QuantizedTensor or to ``out``."""

from lowcast import _arrays, _core
from lowcast._arrays import Array, CpuOrGpuArray, cuda
from lowcast._arrays.cuda import Call

from .quantization import ARRAYS, Quantization
from .quantized_tensor import QuantizedTensor, checked, wrap


def checked_out(op: str, out: object, format: str, gpu: Call | None) -> QuantizedTensor:
    tensor = checked(op, "out", out)
    if tensor.format != format:
        raise ValueError(f"{op}: out must have the format {format}, not {tensor.format}")
    cuda.check_device(op, "out", tensor._codes, gpu)
    return tensor


def arrays_to_fill(
    op: str, out: object, format: str, gpu: Call | None = None
) -> tuple[CpuOrGpuArray | None, ...] | None:
    """``out`` as the core takes it, for an operator that computes its own scales."""
    if out is None:
        return None
    tensor = checked_out(op, out, format, gpu)
    return tensor.codes, tensor.scale, tensor.zero_point, tensor.global_scale


def computed(format: str, result: "_core._Scaled", out: QuantizedTensor | None) -> QuantizedTensor:
    """The result of such an operator."""
    quantization = Quantization(format, *result[1:])
    if out is None:
        return wrap(result[0], quantization)
    out._quantization = quantization
    return out


def codes_to_fill(
    op: str,
    out: object,
    quantization: Quantization,
    inputs: tuple[CpuOrGpuArray, ...],
    gpu: Call | None = None,
) -> CpuOrGpuArray | None:
    """The codes of ``out``, once it is known that ``finish`` can give it these scales."""
    if out is None:
        return None
    tensor = checked_out(op, out, quantization.format, gpu)
    for name in ARRAYS:
        held, given = getattr(tensor, name), getattr(quantization, name)
        if held is given:
            continue
        if held is None or given is None or (held.dtype, held.shape) != (given.dtype, given.shape):
            raise ValueError(
                f"{op}: out.{name} must be {_described(given)}, not {_described(held)}"
            )
        if not _arrays.is_writable(held):
            raise ValueError(f"{op}: out.{name} is read-only")
        if any(_arrays.overlap(held, other) for other in (*inputs, tensor.codes)):
            raise ValueError(f"{op}: out.{name} overlaps an input or out.codes in memory")
    return tensor.codes


def finish(
    codes: CpuOrGpuArray,
    quantization: Quantization,
    out: QuantizedTensor | None,
    gpu: Call | None = None,
) -> QuantizedTensor:
    """The result of an operator whose scales were given. It never shares them with the caller."""
    if out is None:
        return wrap(codes, quantization.map(_copy if gpu is None else gpu.duplicate))
    if gpu is None:
        _store_on_host(quantization, out)
    else:
        _store_on_gpu(quantization, out, gpu)
    out._quantization = quantization.map(lambda name, _: getattr(out, name))
    return out


def _copy(_name: str, array: Array) -> Array:
    return array.copy()


def _store_on_host(quantization: Quantization, out: QuantizedTensor) -> None:
    quantization = quantization.map(_copy)  # They may lie in the arrays that they are to fill.
    for name in ARRAYS:
        held, given = getattr(out, name), getattr(quantization, name)
        if held is not None and held.flags.writeable:
            held[...] = given


def _store_on_gpu(quantization: Quantization, out: QuantizedTensor, gpu: Call) -> None:
    def set_aside(name: str, given: CpuOrGpuArray) -> CpuOrGpuArray:
        is_in_the_way = given is not getattr(out, name) and any(
            held is not None and _arrays.overlap(held, given)
            for held in (out.scale, out.zero_point, out.global_scale)
        )
        return gpu.duplicate(name, given) if is_in_the_way else given

    quantization = quantization.map(set_aside)
    for name in ARRAYS:
        held, given = getattr(out, name), getattr(quantization, name)
        if held is not given:
            gpu.copy(name, given, held)


def _described(array: CpuOrGpuArray | None) -> str:
    return "None" if array is None else f"{array.dtype.name} of shape {list(array.shape)}"
