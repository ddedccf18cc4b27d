"""Packed weights, and the products with them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import lowcast
from lowcast import QuantizedTensor
from lowcast._ops import packed_weight
from lowcast._ops.linear import check_weights, not_packed

from ._library import library, ops
from ._operators import _dtype, _floats, _whole
from ._schemas import Block, Numbers


class PackedWeight:
    """What ``pack`` returns: ``lowcast.PackedWeight`` with its bytes in a tensor.

    A pickle or a copy holds the tensor that ``unpack`` gives, and packs it again.
    """

    # Pickles name the class by its public path.
    __module__ = "lowcast.torch"

    data: Tensor
    """The bytes, for ``torch.ops.lowcast``. Their layout is private; later releases read it."""
    shape: tuple[int, int]
    """``(N, K)``: the outputs, then the inputs."""
    format: str

    def __init__(self, q: QuantizedTensor) -> None:
        weight = lowcast.pack(q)
        with torch.inference_mode(False):  # A compiled backward pass has to save it.
            self.data = torch.from_numpy(weight._data)
        self.shape, self.format = weight.shape, weight.format

    @classmethod
    def from_data(cls, data: Tensor) -> "PackedWeight":
        """The weight whose ``data`` this is, such as a module's buffer. It makes no copy."""
        weight, described = cls.__new__(cls), packed_weight.from_data(data)
        weight.data, weight.shape, weight.format = data, described.shape, described.format
        return weight

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes)

    def unpack(self) -> QuantizedTensor:
        """Returns a copy of the tensor that was packed."""
        return packed_weight.from_data(self.data).unpack()

    def rows(self, indices: Numbers, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns the values of some rows, and decodes only those: an embedding's lookup."""
        dtype = _dtype("weight_rows", "dtype", dtype)
        return ops.weight_rows.default(self.data, self.shape[1], _whole(indices, self.data), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.unpack(),)

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, format={self.format!r}, nbytes={self.nbytes})"


def pack(
    q: QuantizedTensor | Tensor,
    format: str | None = None,
    scale: Numbers | None = None,
    zero_point: Numbers | None = None,
    *,
    axis: int | None = None,
    block: Block | None = None,
    global_scale: Numbers | None = None,
) -> PackedWeight:
    """Rearranges a weight ``[N, K]`` for ``linear``. See ``lowcast.pack``.

    Args:
        q: A ``lowcast.QuantizedTensor``, alone. Or codes, with the other arguments as for
            ``dequantize``.
    """
    description = (format, scale, zero_point, axis, block, global_scale)
    if isinstance(q, QuantizedTensor) and all(part is None for part in description):
        return PackedWeight(q)
    if not isinstance(q, Tensor) or format is None or scale is None:
        raise TypeError(
            "pack: give a QuantizedTensor alone, or codes with their format and scale, as in "
            "pack(codes, 'int8', scale, axis=0)"
        )
    try:
        q = QuantizedTensor(
            q, format, scale, zero_point, axis=axis, block=block, global_scale=global_scale
        )
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("QuantizedTensor", "pack", 1)) from None
    return PackedWeight(q)


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    token_scale: Numbers | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns ``x @ weight.T + bias`` on the CPU. See ``lowcast.linear``.

    Gradients reach ``x`` and ``bias``, as though ``x`` had not been rounded.
    """
    packed = _bytes_of("linear", "weight", weight)
    if token_scale is None and dtype is None:  # Each argument that torch reads takes time.
        return ops.linear.default(x, packed, weight.shape[0], bias, activations)
    if dtype is not None:
        dtype = _dtype("linear", "dtype", dtype)
    scale = _floats(token_scale, x)
    return ops.linear.default(x, packed, weight.shape[0], bias, activations, scale, dtype)


def grouped_linear(
    x: Tensor,
    weights: Sequence[PackedWeight],
    group_index: Numbers,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
) -> Tensor:
    """``linear`` with a weight for each group of tokens. See ``lowcast.grouped_linear``."""
    check_weights(weights)
    packed = [_bytes_of("grouped_linear", "each weight", weight) for weight in weights]
    ends = _whole(group_index, x)
    return ops.grouped_linear.default(x, packed, weights[0].shape[0], ends, bias, activations)


def _bytes_of(op: str, name: str, weight: object) -> Tensor:
    if not isinstance(weight, PackedWeight):
        raise not_packed(op, name, weight, "lowcast.torch.pack")
    return weight.data


def _autocast(op: Any, x: Tensor, *others: Any) -> Tensor:
    """As for torch's own ``linear``, which leaves float64 alone."""
    if x.is_floating_point() and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype("cpu"))
    with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.AutocastCPU)):
        return op(x, *others)


# A graph is traced with no look at packed bytes, so an operator is told one extent of the weight.
for _schema in (
    "linear(Tensor x, Tensor packed, SymInt out_features, Tensor? bias=None, "
    "str? activations=None, Tensor? token_scale=None, ScalarType? dtype=None)",
    "grouped_linear(Tensor x, Tensor[] packed, SymInt out_features, Tensor group_index, "
    "Tensor? bias=None, str? activations=None)",
    "weight_rows(Tensor packed, SymInt in_features, Tensor indices, ScalarType dtype)",
    # For a few tokens and a plain 16-bit matrix, such as a loaded model's head. Sums are float32.
    "half_linear(Tensor x, Tensor weight, Tensor? bias)",
):
    library.define(f"{_schema} -> Tensor", tags=torch.Tag.pt2_compliant_tag)
for _op in (ops.linear.default, ops.grouped_linear.default):
    library.impl(_op, functools.partial(_autocast, _op), "AutocastCPU")
library.impl("weight_rows", torch.library.fallthrough_kernel, "Autograd")
