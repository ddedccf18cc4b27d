"""Registers the device with torch."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lowcast._torch_base import extensions

from . import _composites, _pooling, _quantized
from ._lacking import lacking_function

# Its kernels last as long as it does.
_KERNELS = torch.library.Library("aten", "IMPL")


def register(device_module: ModuleType) -> None:
    if not hasattr(extensions, "load"):
        # That module's own `import torch` has brought us here, so it is only half run.
        importlib.reload(extensions)
    importlib.import_module("lowcast.torch")
    torch.utils.rename_privateuse1_backend("npu")
    extensions.load("npu")
    torch._register_device_module("npu", device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _composites.register(_KERNELS)
    _pooling.register(_KERNELS)
    if hasattr(torch, "quantize_per_tensor"):
        _quantized.register(_KERNELS)
    # Autograd makes its device threads at the first backward pass, which may have been before now.
    # The calling thread serves as well, and has the CPU's thread pool warm.
    torch.autograd.set_multithreading_enabled(False)
    refuse_process_groups("hccl")
    _compile_without_inductor()


def _compile_without_inductor() -> None:
    """Inductor has no code generator for the device, so graphs that touch it are only traced."""
    wrapper = torch._TorchCompileInductorWrapper
    original: Callable[..., Any] = wrapper.__call__

    @functools.wraps(original)
    def compile_graph(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        values = tree_leaves([inputs, *(n.meta.get("example_value") for n in graph.graph.nodes)])
        if any(isinstance(value, torch.Tensor) and value.is_npu for value in values):
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return original(self, graph, inputs, **options)

    wrapper.__call__ = compile_graph


def refuse_process_groups(refused: str) -> None:
    if not torch.distributed.is_available():
        return
    original: Callable[..., Any] = torch.distributed.init_process_group

    @functools.wraps(original)
    def init_process_group(backend: str | None = None, *args: Any, **kwargs: Any) -> Any:
        if refused in str(backend).lower():
            lacking_function(f"HCCL (backend={backend!r})")()
        return original(backend, *args, **kwargs)

    torch.distributed.init_process_group = init_process_group
