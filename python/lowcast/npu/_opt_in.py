"""Makes the stand-in ``torch_npu`` importable, here and in child processes."""

import importlib
import importlib.util
import os
import sys
import warnings
from pathlib import Path

_STANDIN = Path(__file__).parent / "_standin"
_CHILD = Path(__file__).parent / "_child"
_NAME_VARIABLE = "LOWCAST_NPU_NAME"
_FAMILIES = ("Ascend950", "Ascend910B")
_DEFAULT_NAME = "Ascend950PR"

_chosen_name: str | None = None


def install(device_name: str | None = None) -> None:
    """Adds the ``npu`` device to torch and makes ``torch_npu`` importable, for good.

    ``device_name`` starts with Ascend950 or Ascend910B, and defaults to LOWCAST_NPU_NAME. Where a
    real ``torch_npu`` is installed, this warns and does nothing.
    """
    global _chosen_name
    if device_name is None:
        current_name()
    else:
        _chosen_name = _checked(device_name, "device_name")
    if other := _other_torch_npu():
        message = f"lowcast.npu: the stand-in is not installed, since it would hide {other}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return
    # Before the stand-in is on the path, so that a failure leaves nothing half installed.
    from lowcast._torch_base import extensions

    extensions.build("npu")
    extensions.build("ops")
    if str(_STANDIN) not in sys.path:
        sys.path.append(str(_STANDIN))
    importlib.import_module("torch_npu")


def install_with_children(device_name: str | None = None) -> None:
    install(device_name)
    if _other_torch_npu():
        return
    os.environ[_NAME_VARIABLE] = current_name()
    others = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = dict.fromkeys([str(_CHILD), *filter(None, others)])
    os.environ["PYTHONPATH"] = os.pathsep.join(folders)


def current_name() -> str:
    return _chosen_name or _checked(os.environ.get(_NAME_VARIABLE) or _DEFAULT_NAME, _NAME_VARIABLE)


def _checked(name: str, source: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"lowcast.npu: {source} must be a string, not {name!r}")
    if not name.startswith(_FAMILIES):
        families = " or ".join(_FAMILIES)
        raise ValueError(f"lowcast.npu: {source} must start with {families}, not {name!r}")
    return name


def _other_torch_npu() -> str | None:
    """Where a ``torch_npu`` that is not ours comes from."""
    if module := sys.modules.get("torch_npu"):
        origin = getattr(module, "__file__", None) or repr(module)
    else:
        # A bare folder of that name has no origin, and gives way to any package.
        spec = importlib.util.find_spec("torch_npu")
        origin = spec.origin if spec else None
    return None if origin is None or Path(origin).is_relative_to(_STANDIN) else origin
