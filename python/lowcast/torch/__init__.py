"""lowcast's operators on PyTorch tensors. Importing this registers ``torch.ops.lowcast``.

The first import compiles a small extension against the installed torch, and caches it.
"""

# First, since it explains a missing or old torch. Importing torch may also start the NPU stand-in,
# which needs this package's modules, so none of them may be half run at that point.
from .._torch_base import extensions as _extensions  # noqa: F401

# isort: split
from .._ascend import export as _export
from . import _autograd, _fakes, _fused_gradients, _int_mm_cuda, _product_gradients, _saving_guard  # noqa: F401
from ._conversion import from_torch, to_torch
from ._distributed import merge_across_processes
from ._from_pretrained import from_pretrained
from ._fused import rms_norm, rms_norm_quant, swiglu, swiglu_quant
from ._int_mm import int_mm
from ._operators import (
    adaptive_avg_pool2d,
    adaptive_avg_pool2d_backward,
    block_quant,
    cast,
    decode,
    dequantize,
    dynamic_quant,
    grouped_quant_max,
    grouped_scale_cast,
    ifmr,
    matmul_epilogue,
    mx_quant,
    nvfp4_quant,
    quant_max,
    quantize,
    quantized_adaptive_avg_pool2d,
    scale_cast,
    scale_decode,
    squared_error,
)
from ._packed.embedding import PackedEmbedding
from ._packed.experts import PackedExperts
from ._packed.linear import PackedLinear
from ._products import PackedWeight, grouped_linear, linear, pack
from ._quantize_model import quantize_model
from ._w8a8_linear import W8A8Linear

_export.register("lowcast")

__all__ = [
    "PackedEmbedding",
    "PackedExperts",
    "PackedLinear",
    "PackedWeight",
    "W8A8Linear",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool2d_backward",
    "block_quant",
    "cast",
    "decode",
    "dequantize",
    "dynamic_quant",
    "from_pretrained",
    "from_torch",
    "grouped_linear",
    "grouped_quant_max",
    "grouped_scale_cast",
    "ifmr",
    "int_mm",
    "linear",
    "matmul_epilogue",
    "merge_across_processes",
    "mx_quant",
    "nvfp4_quant",
    "pack",
    "quant_max",
    "quantize",
    "quantize_model",
    "quantized_adaptive_avg_pool2d",
    "rms_norm",
    "rms_norm_quant",
    "scale_cast",
    "scale_decode",
    "squared_error",
    "swiglu",
    "swiglu_quant",
    "to_torch",
]
