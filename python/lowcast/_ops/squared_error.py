"""How far a quantized tensor is from the values that it was made of."""

from lowcast import _arrays, _core
from lowcast._arrays import TensorLike, cuda

from .quantized_tensor import QuantizedTensor, checked


def squared_error(
    x: TensorLike, q: QuantizedTensor, *, stream: object = None
) -> tuple[float, float]:
    """Returns ``(signal, noise)``: the sums of ``x**2`` and of ``(x - q.dequantize())**2``.

    They are taken in float64, in one pass and with no temporary array. On a GPU, this waits for
    them.
    """
    op = "squared_error"
    q = checked(op, "q", q)
    gpu = cuda.call_for(op, x, stream)
    cuda.check_device(op, "q", q._codes, gpu)
    return _core.squared_error(_arrays.values(op, "x", x, gpu), q._codes, q._quantization, gpu)
