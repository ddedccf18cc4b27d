"""Fast, exact low-precision tensor operators.

Inputs are NumPy arrays or DLPack tensors, of float32, float16 or bfloat16. float64 arrays and
Python lists count as float32. Results are NumPy arrays, or go into ``out``. A tensor on an NVIDIA
GPU is processed there, on ``stream``, and its results are ``DeviceArray``s.
"""

from . import _core
from ._arrays import DeviceArray
from ._ops.adaptive_avg_pool2d import (
    adaptive_avg_pool2d,
    adaptive_avg_pool2d_backward,
    quantized_adaptive_avg_pool2d,
)
from ._ops.block_quant import block_quant
from ._ops.calibrator import Calibrator
from ._ops.cast import cast, decode
from ._ops.dequantize import dequantize
from ._ops.dynamic_quant import dynamic_quant
from ._ops.formats import FormatInfo, format_info, formats
from ._ops.fused import rms_norm, rms_norm_quant, swiglu, swiglu_quant
from ._ops.gptq_quant import gptq_quant
from ._ops.ifmr import ifmr
from ._ops.int_mm import int_mm
from ._ops.linear import grouped_linear, linear
from ._ops.matmul_epilogue import matmul_epilogue
from ._ops.mx_quant import mx_quant
from ._ops.nvfp4_quant import nvfp4_global_scale, nvfp4_quant
from ._ops.packed_weight import PackedWeight, pack
from ._ops.quant_max import grouped_quant_max, quant_max
from ._ops.quantize import empty_quantized, quantize
from ._ops.quantized_tensor import QuantizedTensor
from ._ops.runtime import (
    CudaStatus,
    active_target,
    backends,
    cmake_prefix_path,
    cuda_status,
    get_num_threads,
    set_num_threads,
    set_target,
    targets,
)
from ._ops.scale_cast import grouped_scale_cast, scale_cast, scale_decode
from ._ops.squared_error import squared_error

__version__: str = _core.version()

__all__ = [
    "Calibrator",
    "CudaStatus",
    "DeviceArray",
    "FormatInfo",
    "PackedWeight",
    "QuantizedTensor",
    "active_target",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool2d_backward",
    "backends",
    "block_quant",
    "cast",
    "cmake_prefix_path",
    "cuda_status",
    "decode",
    "dequantize",
    "dynamic_quant",
    "empty_quantized",
    "format_info",
    "formats",
    "get_num_threads",
    "gptq_quant",
    "grouped_linear",
    "grouped_quant_max",
    "grouped_scale_cast",
    "ifmr",
    "int_mm",
    "linear",
    "matmul_epilogue",
    "mx_quant",
    "nvfp4_global_scale",
    "nvfp4_quant",
    "pack",
    "quant_max",
    "quantize",
    "quantized_adaptive_avg_pool2d",
    "rms_norm",
    "rms_norm_quant",
    "scale_cast",
    "scale_decode",
    "set_num_threads",
    "set_target",
    "squared_error",
    "swiglu",
    "swiglu_quant",
    "targets",
]
