"""The products with packed weights."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from lowcast import _arrays, _core
from lowcast._arrays import Array, TensorLike

from .packed_weight import PackedWeight


def linear(
    x: TensorLike,
    weight: PackedWeight,
    bias: TensorLike | None = None,
    *,
    activations: str | None = None,
    token_scale: TensorLike | None = None,
    dtype: DTypeLike | None = None,
    out: object = None,
) -> Any:
    """Returns ``x @ weight.T + bias`` in the type of ``x``, which is ``[..., K]``.

    It runs on the CPU. A token, which is a row of ``x``, gives NaN if it holds a NaN or an Inf.

    Args:
        weight: ``[N, K]``, from ``pack``.
        bias: ``[N]``.
        activations: None multiplies ``x`` as it is. ``"int8"`` first quantizes each token as
            ``dynamic_quant`` does, and ``"int8-blocks"`` each 32 columns of a token.
        token_scale: For an ``x`` that is int8 codes already, the scale of each token.
        dtype: For such an ``x``, the type of the result. The default is float32.
    """
    op = "linear"
    y = _core.linear(
        _arrays.values(op, "x", x) if token_scale is None else _arrays.codes(op, x, "int8"),
        _bytes_of(op, "weight", weight),
        _arrays.optional_floats(op, "bias", bias, None),
        activations,
        _arrays.optional_floats(op, "token_scale", token_scale, None),
        None if dtype is None else _arrays.result_dtype(op, dtype),
        _arrays.output(op, "out", out),
    )
    return y if out is None else out


def grouped_linear(
    x: TensorLike,
    weights: Sequence[PackedWeight],
    group_index: TensorLike,
    bias: TensorLike | None = None,
    *,
    activations: str | None = None,
    out: object = None,
) -> Any:
    """``linear`` with a weight for each group of tokens, as the experts of a mixture have.

    Args:
        weights: E of them, alike in shape, format and kind of scales.
        group_index: Each group's cumulative end over the flattened rows of ``x``.
        bias: ``[E, N]``.
    """
    op = "grouped_linear"
    check_weights(weights)
    y = _core.grouped_linear(
        _arrays.values(op, "x", x),
        [_bytes_of(op, "each weight", weight) for weight in weights],
        _arrays.counts(op, "group_index", group_index),
        _arrays.optional_floats(op, "bias", bias, None),
        activations,
        _arrays.output(op, "out", out),
    )
    return y if out is None else out


def check_weights(weights: object) -> None:
    if not isinstance(weights, Sequence):
        raise TypeError(f"grouped_linear: weights must be a list, not {type(weights).__name__}")
    if not weights:
        raise ValueError("grouped_linear: weights must not be empty")


def _bytes_of(op: str, name: str, weight: object) -> Array:
    if not isinstance(weight, PackedWeight):
        raise not_packed(op, name, weight, "lowcast.pack")
    return weight._data


def not_packed(op: str, name: str, weight: object, packer: str) -> TypeError:
    """The type's module is named, since NumPy's and torch's packed weights share a name."""
    kind = type(weight)
    return TypeError(
        f"{op}: {name} must be what {packer} returns, not {kind.__module__}.{kind.__name__}"
    )
