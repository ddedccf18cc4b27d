"""The one function of the real package's native module that scripts call."""

# ruff: noqa: N999

from lowcast.npu._lacking import lacking_attributes, lacking_function

from .npu import config


def _npu_getOption(name: str) -> bytes:  # noqa: N802
    if name != "ALLOW_INTERNAL_FORMAT":
        lacking_function(f"the option {name!r}")()
    return b"enable" if config.allow_internal_format else b"disable"


__getattr__ = lacking_attributes("torch_npu._C")
