"""The numbers by which Ascend's ONNX nodes and torch_npu's calls name a dtype."""

import enum

CODES_PER_WORD = 8
"""Of int4, in an int32."""


class AscendType(enum.IntEnum):
    """The values of the nodes' type attributes. They are not ONNX's numbers."""

    float32 = 0
    float16 = 1
    int8 = 2
    int32 = 3
    uint8 = 4
    bfloat16 = 27
    int4 = 29
    hifloat8 = 34
    float8_e5m2 = 35
    float8_e4m3fn = 36

    @property
    def element(self) -> int:
        """ONNX's type for such a tensor. int4 is packed eight to an int32."""
        from onnx import TensorProto  # The stand-in device needs no onnx.

        names = {"float32": "FLOAT", "int4": "INT32", "hifloat8": "UINT8"}
        return int(getattr(TensorProto, names.get(self.name, self.name.replace("_", "").upper())))


# torch_npu adds 256, to keep clear of torch's own numbers. It has four types that no node takes.
TORCH_NPU_CODES = {kind.name: 256 + kind for kind in AscendType} | {
    "int64": 265,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}

# A torch.dtype that is passed for an `int` arrives as its c10::ScalarType.
_SCALAR_TYPES = {
    "uint8": 0,
    "int8": 1,
    "int16": 2,
    "int32": 3,
    "int64": 4,
    "float16": 5,
    "float32": 6,
    "float64": 7,
    "complex64": 9,
    "complex128": 10,
    "bool": 11,
    "qint8": 12,
    "quint8": 13,
    "qint32": 14,
    "bfloat16": 15,
    "quint4x2": 16,
    "float8_e5m2": 23,
    "float8_e4m3fn": 24,
    "uint16": 27,
    "uint32": 28,
    "uint64": 29,
    "int4": 40,
    "float8_e8m0fnu": 44,
    "float4_e2m1fn_x2": 45,
}
_NAMES = {code: name for table in (_SCALAR_TYPES, TORCH_NPU_CODES) for name, code in table.items()}

_QUANTIZED = {"qint8": "int8", "quint8": "uint8", "qint32": "int32", "quint4x2": "int4"}


def name_of(code: int) -> str:
    """The dtype that an argument of a torch_npu call stands for."""
    return _NAMES.get(code, f"the unknown dtype {code}")


def plain_name_of(code: int) -> str:
    """As `name_of`, but a quantized dtype of torch's is named by its codes."""
    return _QUANTIZED.get(name_of(code), name_of(code))
