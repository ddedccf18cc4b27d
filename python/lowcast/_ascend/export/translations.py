"""Each operator's nodes. A function has its operator's name and parameters."""

import warnings
from typing import Any

import numpy as np
from onnx import TensorProto

from ..dtype_numbers import CODES_PER_WORD, AscendType, plain_name_of
from ..node_schemas import DOMAIN, SCHEMAS, ascend_warning
from .writer import Value, Writer

_LINEAR_OPSETS = {"int8": 13, "uint8": 13, "float8_e4m3fn": 19, "float8_e5m2": 19}
_BYTE_WEIGHTS = [256**index for index in range(4)]
_END = 2**63 - 1


class NoNodeError(Exception):
    """The message says for which arguments."""


# torch.ops.npu


def npu_dynamic_quant(w: Writer, **arguments: Any) -> list[Value]:
    return _npu_dynamic(w, symmetric=True, **arguments)[:2]


def npu_dynamic_quant_asymmetric(w: Writer, **arguments: Any) -> list[Value]:
    return _npu_dynamic(w, symmetric=False, **arguments)


def npu_ifmr(
    w: Writer,
    data: Value,
    data_min: Value,
    data_max: Value,
    cumsum: Value,
    with_offset: bool,
    **search: float,
) -> list[Value]:
    attributes = {name: float(value) for name, value in search.items()}
    inputs = [data, data_min, data_max, cumsum]
    return _npu_node(w, "NPUIfmr", inputs, with_offset=int(with_offset), **attributes)


def npu_quantize(
    w: Writer, self: Value, scales: Value, zero_points: Value, dtype: int, axis: int, div_mode: bool
) -> Value:
    attributes = {"dtype": _npu_type(dtype), "axis": axis, "div_mode": int(div_mode)}
    return _npu_node(w, "NPUQuantize", [self, scales, zero_points], **attributes)[0]


def npu_anti_quant(
    w: Writer, x: Value, scale: Value, offset: Value, dst_dtype: int | None, src_dtype: int | None
) -> Value:
    # src_dtype has been checked against x's type, which says the same.
    stored = w.dtype(x)
    source = _type({"int32": "int4", "uint8": "hifloat8"}.get(stored, stored))
    result = _type("float16") if dst_dtype is None else _npu_type(dst_dtype)
    return _npu_node(w, "NPUAntiQuant", [x, scale, offset], dst_dtype=result, src_dtype=source)[0]


def npu_group_quant(
    w: Writer, x: Value, scale: Value, group_index: Value, offset: Value, dst_dtype: str | None
) -> Value:
    inputs = [x, scale, group_index, offset]
    return _npu_node(w, "NPUGroupQuant", inputs, dst_type=_type(dst_dtype or "int8"))[0]


def _npu_dynamic(
    w: Writer, input: Value, dst_type: int | None, quant_mode: str, **rest: Any
) -> list[Value]:
    number = _type("int8") if dst_type is None else _npu_type(dst_type)
    return _dynamic_node(w, input, number, quant_mode, **rest)


def _npu_type(code: int) -> int:
    return _type(plain_name_of(code))


# torch.ops.lowcast


def dynamic_quant(
    w: Writer, x: Value, format: str, mode: str, symmetric: bool, group_index: Value, **rest: Any
) -> list[Value]:
    _check_words(w, x, format, CODES_PER_WORD)
    codes, scale, *offset = _dynamic_node(
        w, x, _type(format), mode, symmetric=symmetric, group_index=_counts(w, group_index), **rest
    )
    zero_point = w.constant(np.zeros(0, np.float32)) if symmetric else offset[0]
    return [_as_pairs(w, codes, format), scale, zero_point]


def ifmr(
    w: Writer, data_min: Value, data_max: Value, cumsum: Value, bits: int, **rest: Any
) -> list[Value]:
    if cumsum is None or bits != 8:
        raise NoNodeError("without data_min, data_max and cumsum, or for other than 8 bits")
    rest.pop("ascend_epsilon", None)  # The node always has Ascend's rule.
    data_min, data_max = (
        v if w.shape(v) == [1] else w("Reshape", v, [1]) for v in (data_min, data_max)
    )
    return npu_ifmr(w, data_min=data_min, data_max=data_max, cumsum=_counts(w, cumsum), **rest)


def scale_cast(
    w: Writer, x: Value, format: str, scale: Value, offset: Value, axis: int, divide: bool
) -> Value:
    _check_words(w, x, format, CODES_PER_WORD)
    if all(set(w.shape(value)) <= {1} for value in (scale, offset) if value is not None):
        axis = -1
    if not divide:
        axis = axis if axis < 0 else axis - len(w.shape(x))
        if axis < -2 or format == "int32":
            raise NoNodeError(
                "that multiplies to give int32, or along other than the last two axes"
            )
    attributes = {"dtype": _type(format), "axis": axis, "div_mode": int(divide)}
    return _as_pairs(w, _npu_node(w, "NPUQuantize", [x, scale, offset], **attributes)[0], format)


def grouped_scale_cast(
    w: Writer, x: Value, format: str, scale: Value, group_index: Value, offset: Value
) -> Value:
    if format not in ("int8", "int4"):
        raise NoNodeError(f"for the format {format}")
    _check_words(w, x, format, CODES_PER_WORD)
    return _as_pairs(
        w, npu_group_quant(w, x, scale, _counts(w, group_index), offset, format), format
    )


def scale_decode(
    w: Writer, codes: Value, format: str, scale: Value, offset: Value, dtype: str | None
) -> Value:
    if format in ("uint8", "int32"):  # To the node, those types mean hifloat8 and int4.
        raise NoNodeError(f"for the format {format}")
    _check_words(w, codes, format, CODES_PER_WORD // 2)
    attributes = {"dst_dtype": _type(dtype or "float32"), "src_dtype": _type(format)}
    inputs = [_as_words(w, codes) if format == "int4" else _typed(w, codes, format), scale, offset]
    return _npu_node(w, "NPUAntiQuant", inputs, **attributes)[0]


def quantize(w: Writer, x: Value, format: str, **quantization: Any) -> Value:
    """Not NPUQuantize, which adds the zero point before it rounds."""
    scale, zero_point, axis = _linear_parameters(w, format, **quantization)
    return w("QuantizeLinear", _float32(w, x), scale, zero_point, **axis)


def dequantize(
    w: Writer, codes: Value, format: str, dtype: str | None, **quantization: Any
) -> Value:
    scale, zero_point, axis = _linear_parameters(w, format, **quantization)
    codes = _typed(w, codes, format)
    offset = quantization["zero_point"]
    if offset is not None and w.dtype(offset).startswith("float"):
        # Such as dynamic_quant's, which is no whole number and so no code.
        rank = len(w.shape(codes))
        shape = [-1] + [1] * (rank - 1 - axis["axis"] % rank) if axis else []
        offset, scale = (w("Reshape", value, shape) for value in (_float32(w, offset), scale))
        values = w("Mul", w("Sub", _float32(w, codes), offset), scale)
    else:
        values = w("DequantizeLinear", codes, scale, zero_point, **axis)
    return values if dtype in (None, "float32") else w("Cast", values, to=AscendType[dtype].element)


def _linear_parameters(
    w: Writer,
    format: str,
    scale: Value,
    zero_point: Value,
    axis: int | None,
    block: object,
    global_scale: Value,
) -> tuple[Value, Value, dict[str, int]]:
    if format not in _LINEAR_OPSETS or block is not None:
        raise NoNodeError("for blocks" if block is not None else f"for the format {format}")
    if w.opset < _LINEAR_OPSETS[format]:
        raise NoNodeError(f"for {format} before opset_version={_LINEAR_OPSETS[format]}")
    scale = w("Reshape", _float32(w, scale), [] if axis is None else [-1])
    if global_scale is not None:
        scale = w("Mul", scale, w("Reshape", _float32(w, global_scale), []))
    if zero_point is None:
        zero_point = w.constant(np.zeros((), np.float32))
    else:
        zero_point = w("Reshape", _float32(w, zero_point), [] if axis is None else [-1])
    zero_point = w(
        "Cast", w("Expand", zero_point, w("Shape", scale)), to=AscendType[format].element
    )
    return scale, zero_point, {} if axis is None else {"axis": axis}


# Shared


def _npu_node(w: Writer, op_type: str, inputs: list[Value], **attributes: Any) -> list[Value]:
    if warning := ascend_warning(op_type, attributes):
        warnings.warn(f"{op_type}: {warning}", stacklevel=1)
    present = [value for value in inputs if value is not None]  # Only the last can be absent.
    return w.node(DOMAIN, op_type, present, SCHEMAS[op_type].outputs, attributes)


def _dynamic_node(
    w: Writer,
    x: Value,
    dst_type: int,
    mode: str,
    symmetric: bool,
    smooth_scales: Value,
    group_index: Value,
    dst_type_max: float,
) -> list[Value]:
    if group_index is not None and smooth_scales is None:
        raise NoNodeError("for group_index without smooth_scales")
    inputs = [x, smooth_scales, group_index]
    # On these two nodes, Ascend names packed int4 by the int32 that holds it.
    dst_type = _type("int32") if dst_type == AscendType.int4 else dst_type
    if symmetric and mode == "pertoken" and not dst_type_max:
        return _npu_node(w, "NPUDynamicQuant", inputs, dst_type=dst_type)
    return _npu_node(
        w,
        "NPUDynamicQuantV2",
        inputs,
        dst_type=dst_type,
        is_symmetrical=int(symmetric),
        quant_mode=mode,
        dst_type_max=float(dst_type_max),
    )


def _type(name: str) -> int:
    if name not in AscendType.__members__:
        raise NoNodeError(f"for the format {name}")
    return AscendType[name].value


def _float32(w: Writer, value: Value) -> Value:
    return value if w.dtype(value) == "float32" else w("Cast", value, to=TensorProto.FLOAT)


def _counts(w: Writer, value: Value) -> Value:
    """lowcast.torch passes a Python list of counts as float64."""
    if value is None or w.dtype(value) in ("int32", "int64"):
        return value
    return w("Cast", value, to=TensorProto.INT64)


def _typed(w: Writer, codes: Value, format: str) -> Value:
    if format.startswith("float8") and w.dtype(codes) != format:
        raise NoNodeError(f"for {format} codes held as {w.dtype(codes)}")
    return codes


def _check_words(w: Writer, x: Value, format: str, multiple: int) -> None:
    if format == "int4" and (w.shape(x)[-1] or 0) % multiple:
        raise NoNodeError("for int4 rows that do not fill whole int32 words")


def _as_pairs(w: Writer, codes: Value, format: str) -> Value:
    """The nodes hold int4 eight to an int32, and lowcast.torch two to a byte."""
    if format != "int4":
        return codes
    shape = w("Shape", codes)
    column = w("Reshape", w("Cast", codes, to=TensorProto.INT64), [-1, 1])
    pairs = w("Mod", w("Div", w("Add", column, [2**32]), _BYTE_WEIGHTS), [256])
    return _with_width(w, w("Cast", pairs, to=TensorProto.UINT8), shape, "Mul")


def _as_words(w: Writer, pairs: Value) -> Value:
    wide = w("Reshape", w("Cast", pairs, to=TensorProto.INT64), [-1, len(_BYTE_WEIGHTS)])
    unsigned = w("MatMul", wide, _BYTE_WEIGHTS)
    signed = w("Sub", w("Mod", w("Add", unsigned, [2**31]), [2**32]), [2**31])
    return _with_width(w, w("Cast", signed, to=TensorProto.INT32), w("Shape", pairs), "Div")


def _with_width(w: Writer, value: Value, shape: Value, change: str) -> Value:
    width = w(change, w("Slice", shape, [-1], [_END]), [len(_BYTE_WEIGHTS)])
    return w("Reshape", value, w("Concat", w("Slice", shape, [0], [-1]), width, axis=0))
