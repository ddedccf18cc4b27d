"""The calls of the stand-in ``torch_npu``. Importing this package registers ``torch.ops.npu.*``.

The arithmetic is ``lowcast.torch``'s. These modules add the device's rules and its packing.
"""

from typing import NoReturn

import torch

from lowcast._ascend import export
from lowcast._ascend.dtype_numbers import TORCH_NPU_CODES
from lowcast.npu._lacking import name_lacking_operators

from . import (  # noqa: F401 (they register)
    activations,
    casts,
    dynamic,
    gating,
    grouped,
    grouped_swiglu,
    kronecker,
    layouts,
    matmul,
    microscaling,
    norms,
    rotary,
    routing,
    static,
    weights,
)
from .registry import OPERATORS

export.register("npu")
name_lacking_operators(torch.ops.npu)


def npu_fusion_attention(*args: object, **kwargs: object) -> NoReturn:
    """Exists because transformers imports it wherever it finds an NPU."""
    raise NotImplementedError("lowcast's stand-in for torch_npu lacks npu_fusion_attention")


def exports() -> dict[str, object]:
    """The public names that ``torch_npu`` takes from here."""
    return {
        **TORCH_NPU_CODES,
        **OPERATORS,
        "Format": layouts.Format,
        "get_npu_format": layouts.get_npu_format,
        "npu_fusion_attention": npu_fusion_attention,
    }
