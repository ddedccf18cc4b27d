"""The device's private layouts. Here they move no value, and are only remembered."""

import enum
import weakref

import torch
from torch import Tensor

from lowcast._ascend.dtype_numbers import name_of

from . import rules
from .casts import KNOWN_DTYPES, Cast
from .registry import operator


class Format(enum.IntEnum):
    """The layouts in which an NPU can store a tensor."""

    UNDEFINED = -1
    NCHW = 0
    NHWC = 1
    ND = 2
    NC1HWC0 = 3
    FRACTAL_Z = 4
    NC1HWC0_C04 = 12
    HWCN = 16
    NDHWC = 27
    FRACTAL_NZ = 29
    NCDHW = 30
    NDC1HWC0 = 32
    FRACTAL_Z_3D = 33
    NC = 35
    NCL = 47
    FRACTAL_NZ_C0_16 = 50
    FRACTAL_NZ_C0_32 = 51
    FRACTAL_NZ_C0_2 = 52
    FRACTAL_NZ_C0_4 = 53
    FRACTAL_NZ_C0_8 = 54


# As on the device, a layout belongs to the memory, so views and `.data = ` keep it.
_LAYOUTS: weakref.WeakKeyDictionary[torch.UntypedStorage, Format] = weakref.WeakKeyDictionary()
_PLAIN_LAYOUTS = {4: Format.NCHW, 5: Format.NCDHW}


@operator(
    "(Tensor self, int acl_format, int? customize_dtype=None, int? input_dtype=None) -> Tensor",
    Cast,
)
def npu_format_cast(
    self: Tensor,
    acl_format: int,
    customize_dtype: int | None = None,
    input_dtype: int | None = None,
) -> Tensor:
    rules.one_of("acl_format", acl_format, [layout.value for layout in Format])
    # These two only steer the device's tiling.
    for name, code in (("customize_dtype", customize_dtype), ("input_dtype", input_dtype)):
        if code is not None:
            rules.one_of(name, name_of(code), KNOWN_DTYPES)
    result = self.clone(memory_format=torch.contiguous_format)
    _LAYOUTS[result.untyped_storage()] = Format(acl_format)
    return result


def get_npu_format(tensor: Tensor) -> Format:
    """The layout that the tensor's memory was cast to, or else the plain one for its rank."""
    if not tensor.is_npu:
        raise RuntimeError(f"get_npu_format: the tensor must be on npu, not on {tensor.device}")
    return _LAYOUTS.get(tensor.untyped_storage(), _PLAIN_LAYOUTS.get(tensor.dim(), Format.ND))


def marked_like(result: Tensor, source: Tensor) -> Tensor:
    if (layout := _LAYOUTS.get(source.untyped_storage())) is not None:
        _LAYOUTS[result.untyped_storage()] = layout
    return result
