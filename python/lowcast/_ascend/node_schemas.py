"""The inputs, outputs and attributes of the six ONNX nodes."""

from collections.abc import Mapping
from dataclasses import dataclass

from .dtype_numbers import AscendType

DOMAIN = "npu"

_T = AscendType
FLOAT8_TYPES = (_T.hifloat8, _T.float8_e5m2, _T.float8_e4m3fn)
_CODES = (_T.int8, _T.int32, _T.int4, *FLOAT8_TYPES)


@dataclass(frozen=True)
class Attribute:
    kind: type
    default: object = None
    """None for one that is required."""
    choices: tuple[AscendType, ...] = ()


@dataclass(frozen=True)
class Schema:
    required: tuple[str, ...]
    optional: tuple[str, ...]
    outputs: int
    attributes: Mapping[str, Attribute]


_DST_TYPE = {"dst_type": Attribute(int, _T.int8, _CODES)}
_IFMR_FLOATS = ("min_percentile", "max_percentile", "search_start", "search_end", "search_step")

SCHEMAS = {
    "NPUDynamicQuant": Schema(("x",), ("smooth_scales", "group_index"), 2, _DST_TYPE),
    "NPUDynamicQuantV2": Schema(
        ("x",),
        ("smooth_scales", "group_index"),
        3,
        _DST_TYPE
        | {
            "is_symmetrical": Attribute(bool, False),
            "quant_mode": Attribute(str, "pertoken"),
            "dst_type_max": Attribute(float, 0.0),
        },
    ),
    "NPUIfmr": Schema(
        ("data", "data_min", "data_max", "cumsum"),
        (),
        2,
        dict.fromkeys(_IFMR_FLOATS, Attribute(float)) | {"with_offset": Attribute(bool)},
    ),
    "NPUQuantize": Schema(
        ("x", "scales"),
        ("zero_points",),
        1,
        {
            "dtype": Attribute(int, None, (_T.int8, _T.int32, _T.uint8, _T.int4, *FLOAT8_TYPES)),
            "axis": Attribute(int, 1),
            "div_mode": Attribute(bool, True),
        },
    ),
    "NPUAntiQuant": Schema(
        ("x", "scale"),
        ("offset",),
        1,
        {
            "dst_dtype": Attribute(int, _T.float16, (_T.float32, _T.float16, _T.bfloat16)),
            "src_dtype": Attribute(int, _T.int8, _CODES),
        },
    ),
    "NPUGroupQuant": Schema(
        ("x", "scale", "group_index"),
        ("offset",),
        1,
        {"dst_type": Attribute(int, _T.int8, (_T.int8, _T.int32, _T.int4))},
    ),
}


def ascend_warning(op_type: str, attributes: Mapping[str, object]) -> str | None:
    """Ascend's parser ignores the attributes of the two dynamic nodes."""
    if not op_type.startswith("NPUDynamicQuant"):
        return None
    changed = [
        f"{name}={int(value) if isinstance(value, int) else value}"
        for name, value in attributes.items()
        if value != SCHEMAS[op_type].attributes[name].default
    ]
    if not changed:
        return None
    return f"lowcast honours {', '.join(changed)}, but Ascend's parser ignores these attributes"
