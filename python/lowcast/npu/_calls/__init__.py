"""The calls of the stand-in ``torch_npu``. Importing this package registers ``torch.ops.npu.*``.

The arithmetic is ``lowcast.torch``'s. These modules add the device's rules and its packing.
"""

from typing import NoReturn

from lowcast._ascend import export
from lowcast._ascend.dtype_numbers import TORCH_NPU_CODES

from . import casts, dynamic, matmul, microscaling, static  # noqa: F401 (they register)
from .registry import OPERATORS

export.register("npu")


def npu_fusion_attention(*args: object, **kwargs: object) -> NoReturn:
    """Exists because transformers imports it wherever it finds an NPU."""
    raise NotImplementedError("lowcast's stand-in for torch_npu lacks npu_fusion_attention")


def exports() -> dict[str, object]:
    """The public names that ``torch_npu`` takes from here."""
    return {
        **TORCH_NPU_CODES,
        **OPERATORS,
        "Format": casts.Format,
        "npu_fusion_attention": npu_fusion_attention,
    }
