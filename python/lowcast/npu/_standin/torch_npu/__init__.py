"""lowcast's stand-in for Ascend's torch_npu. It runs on the CPU."""

# ruff: noqa: E402


def _autoload() -> None:
    """torch imports this module and calls this, perhaps from the ``import torch`` below."""


from typing import Any

import torch

import lowcast
from lowcast.npu import _backend, _lacking

from . import _C, npu, profiler  # noqa: F401

__all__ = ["npu", "profiler"]
__version__: str = f"{torch.__version__.partition('+')[0]}+lowcast.{lowcast.__version__}"

_backend.register(npu)

from lowcast.npu import _calls

_exports = _calls.exports()
globals().update(_exports)
__all__ += list(_exports)


def __getattr__(name: str) -> Any:
    # Libraries import operators that they may never call, and tests patch them.
    if name.startswith(("npu_", "_npu_")):
        return _lacking.lacking_function(f"torch_npu.{name}")
    return _lacking.lacking_attributes(__name__)(name)
