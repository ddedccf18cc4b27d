"""Teaches ``torch.onnx.export`` our operators, without importing an exporter before it is used."""

import functools
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from . import dynamo, torchscript

# Each is a function of `translations`. Both exporters refuse any other operator by its name.
_OPERATORS = {
    "lowcast": (
        "dequantize",
        "dynamic_quant",
        "grouped_scale_cast",
        "ifmr",
        "quantize",
        "scale_cast",
        "scale_decode",
    ),
    "npu": (
        "npu_anti_quant",
        "npu_dynamic_quant",
        "npu_dynamic_quant_asymmetric",
        "npu_group_quant",
        "npu_ifmr",
        "npu_quantize",
    ),
}


def register(namespace: str) -> None:
    """For the operators of ``torch.ops.lowcast`` or of ``torch.ops.npu``."""
    packets = getattr(torch.ops, namespace)
    operators = [getattr(packets, name).default for name in _OPERATORS[namespace]]
    for exporter in (dynamo, torchscript):
        _when_imported(exporter.MODULE, functools.partial(exporter.register, operators))


def _when_imported(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport(importlib.abc.MetaPathFinder):
    """Lets the later finders find a module, and acts once it has been run."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_act(module: ModuleType) -> None:
                run(module)
                self._action()

            loader.exec_module = run_and_act
        return spec
