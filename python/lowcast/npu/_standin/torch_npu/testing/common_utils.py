"""Test data, and the choice of device."""

import os
import unittest
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

Test = TypeVar("Test", bound=Callable[..., Any])


def get_npu_device() -> str:
    """The device that tests use: the one numbered by ``SET_NPU_DEVICE``, or ``"npu:0"``."""
    return f"npu:{os.environ.get('SET_NPU_DEVICE', '0')}"


def set_npu_device() -> str:
    """Makes that device the current one, and returns it."""
    device = get_npu_device()
    torch.npu.set_device(device)
    return device


def create_common_tensor(
    item: Sequence[Any],
    minValue: float,  # noqa: N803
    maxValue: float,  # noqa: N803
    device: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the same uniform random values on the CPU and on the device.

    ``item`` starts with a NumPy dtype, a ``torch_npu.Format`` (-1 for any) and a shape.
    """
    dtype, layout, shape = item[:3]
    # The global generator, because tests seed it with np.random.seed.
    values = np.random.uniform(minValue, maxValue, shape).astype(dtype)  # noqa: NPY002
    on_cpu = torch.from_numpy(values)
    on_device = on_cpu.to(device or get_npu_device())
    return on_cpu, on_device if layout == -1 else torch.ops.npu.npu_format_cast(on_device, layout)


class SupportedDevices:
    """Skips a test unless the device's name starts with one of these, such as ``"Ascend910B"``."""

    def __init__(self, supported_devices: Sequence[str]) -> None:
        self.supported_devices = supported_devices

    def __call__(self, test: Test) -> Test:
        name = torch.npu.get_device_name(0)
        reason = f"runs only on {' or '.join(self.supported_devices)}, not on {name}"
        return unittest.skipUnless(name.startswith(tuple(self.supported_devices)), reason)(test)


class SkipIfNotGteCANNVersion:
    """Skips nothing: the stand-in has no CANN, and its calls are those of the newest."""

    def __init__(self, base_version: str, module: str = "CANN") -> None:
        self.base_version, self.module = base_version, module

    def __call__(self, test: Test) -> Test:
        return test
