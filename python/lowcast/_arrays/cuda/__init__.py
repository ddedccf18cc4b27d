"""Arrays on NVIDIA GPUs: where a call runs, and what keeps streams and lifetimes in order."""

from .array import DeviceArray, overlap, reshaped
from .call import Call, call_for, call_on, parse_device
from .ordered_work import check_device, device_of
from .rows import gathered, viewed

__all__ = [
    "Call",
    "DeviceArray",
    "call_for",
    "call_on",
    "check_device",
    "device_of",
    "gathered",
    "overlap",
    "parse_device",
    "reshaped",
    "viewed",
]
