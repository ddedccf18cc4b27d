"""Threads, instruction sets, GPUs, and where the C++ core is installed."""

from dataclasses import dataclass
from pathlib import Path

from lowcast import _core


@dataclass(frozen=True)
class CudaStatus:
    """Whether operators can run on a GPU."""

    __module__ = "lowcast"  # Pickles name the class by it.

    built: bool
    """Whether this build has the CUDA back end."""
    devices: tuple[str, ...]
    """The name of each GPU, by device number. Empty if CUDA is off."""
    reason: str
    """Why CUDA is off. Empty if it is not."""


def set_num_threads(n: int) -> None:
    """Sets how many threads an operator may use. No result depends on it."""
    _core.set_num_threads(n)


def get_num_threads() -> int:
    """Starts as ``LOWCAST_NUM_THREADS``, or else as the number of CPUs the process may use."""
    return _core.get_num_threads()


def targets() -> list[str]:
    """The instruction sets usable here, best first."""
    return _core.targets()


def set_target(name: str) -> None:
    """Makes operators use one of ``targets()``, or ``"reference"`` for the scalar definitions."""
    _core.set_target(name)


def active_target() -> str:
    """The instruction set in use. Starts as ``LOWCAST_TARGET``, or else as the best one."""
    return _core.active_target()


def backends() -> list[str]:
    """The back ends in this build."""
    return _core.backends()


def cuda_status() -> CudaStatus:
    """This loads NVIDIA's driver, which nothing else does until a GPU is first used."""
    built, devices, reason = _core.cuda_status()
    return CudaStatus(built, tuple(devices), reason)


def cmake_prefix_path() -> str:
    """The ``CMAKE_PREFIX_PATH`` under which ``find_package(lowcast)`` finds this package's core."""
    return str(Path(_core.__file__).parent)
