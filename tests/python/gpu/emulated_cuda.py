"""A pytest plugin under which torch has two CUDA devices, whose memory is the host's.

The process must have the core's stand-in build preloaded: see test_gpu.py. lowcast's own code
then runs as it does on a GPU, from Python down to the kernels' source. torch's operators run on the
CPU, and its streams are only numbers.
"""

import contextlib
import ctypes
import itertools
import time
from typing import NamedTuple

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.dlpack import to_dlpack

PROCESS = ctypes.CDLL(None)
PROCESS.lowcast_stand_in_log.restype = ctypes.c_char_p
# What the preloaded library gives lowcast's extension as torch's current stream.
CURRENT_STREAM = ctypes.c_size_t.in_dll(PROCESS, "emulated_current_stream")
DLPACK_CPU, DLPACK_CUDA = 1, 2
aten = torch.ops.aten
# These are torch's waits for a GPU, beside its copies to and from the host.
SYNCHRONIZING = (aten._local_scalar_dense, aten.equal, aten.masked_select, aten.nonzero)

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Entry(NamedTuple):
    what: str
    device: int
    stream: int


def core_log():
    """What the core has asked of CUDA since the last call."""
    lines = map(str.split, PROCESS.lowcast_stand_in_log().decode().splitlines())
    return [Entry(what, int(device), int(stream)) for what, device, stream in lines]


def relabel(capsule, kind, number, *, versioned=False):
    """Changes the device that a DLPack capsule names."""
    managed = _capsule_pointer(capsule, b"dltensor_versioned" if versioned else b"dltensor")
    (ctypes.c_int32 * 2).from_address(managed + (40 if versioned else 8))[:] = kind, number
    return capsule


def alias_on(device, tensor):
    if tensor.device == device:
        return tensor
    kind = DLPACK_CUDA if device.type == "cuda" else DLPACK_CPU
    alias = torch._C._from_dlpack(relabel(to_dlpack(tensor.detach()), kind, device.index or 0))
    # DLPack drops the strides of axes of extent 1.
    return alias.as_strided(tensor.shape, tensor.stride())


class Stream:
    _handles = itertools.count(0x1000, 0x10)

    def __init__(self, handle=None, device_index=0):
        self.cuda_stream = next(self._handles) if handle is None else handle
        self.device_index = device_index

    def wait_event(self, event):
        torch_waits.append((self.cuda_stream, event.stream))


class Event:
    def __init__(self, enable_timing=False):
        self.stream = self.time = None

    def record(self, _stream=None):
        self.stream, self.time = CURRENT_STREAM.value, time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


torch_waits = []
"""Each wait that torch has queued: the stream that waits, and the one waited for."""
_current_device = [0]
_captures = set()


@contextlib.contextmanager
def on_stream(stream):
    previous, CURRENT_STREAM.value = CURRENT_STREAM.value, stream.cuda_stream
    try:
        yield
    finally:
        CURRENT_STREAM.value = previous


@contextlib.contextmanager
def on_device(number):
    _current_device.append(number)
    try:
        yield
    finally:
        _current_device.pop()


@contextlib.contextmanager
def capturing(handle):
    PROCESS.lowcast_stand_in_capture(ctypes.c_void_p(handle), 1)
    _captures.add(handle)
    try:
        yield
    finally:
        _captures.remove(handle)
        PROCESS.lowcast_stand_in_capture(ctypes.c_void_p(handle), 0)


def captured(function):
    """Checks that the call could be captured. A replay calls it again."""
    stream = Stream()
    core_log()
    with on_stream(stream), capturing(stream.cuda_stream):
        results = function()
    log = core_log()
    assert {entry.stream for entry in log} == {stream.cuda_stream}
    assert not any(entry.what.startswith("synchronize") for entry in log)

    def replay():
        for held, new in zip(*map(pytree.tree_leaves, (results, function())), strict=True):
            if held is not new:
                held.copy_(new)

    return results, replay


def check_int_mm(a, b):
    """What torch and cuBLAS ask of the operands on a GPU."""
    assert a.shape[0] > 16 and a.shape[1] % 8 == b.shape[1] % 8 == 0 < min(b.shape)
    assert a.is_contiguous() and b.T.is_contiguous()


class Emulation(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        gpus = [x.device for x in tensors if x.is_cuda]
        device = kwargs.get("device") or (gpus[0] if gpus else torch.device("cpu"))
        if op.overloadpacket is aten.to:  # It counts as a view, but may copy.
            with self:
                return op.decompose(*args, **kwargs)
        if (not gpus and device.type != "cuda") or op.is_view:
            return op(*args, **kwargs)
        if op.namespace == "lowcast":
            with self:
                return op._op_dk(torch._C.DispatchKey.CUDA, *args, **kwargs)

        crosses = any(x.device.type != device.type and x.ndim > 0 for x in tensors)
        # torch copies indices from the CPU to the GPU that they index.
        indexes_gpu = op.overloadpacket is aten.index and args[0].is_cuda
        copies = indexes_gpu or op.overloadpacket in (aten._to_copy, aten.copy_)
        assert copies or not crosses, f"{op} has tensors on the CPU and on a GPU"
        moves = copies and any(x.device.type != device.type for x in tensors)
        if moves or op.overloadpacket in SYNCHRONIZING:
            assert CURRENT_STREAM.value not in _captures, f"{op} waits for the GPU"
        if op.overloadpacket is aten._int_mm:
            check_int_mm(*args)
            op = lambda a, b: a.int() @ b.int()  # noqa: E731
        return self.on_host(op, args, kwargs, device)

    @staticmethod
    def on_host(op, args, kwargs, device):
        cpu, originals = torch.device("cpu"), {}

        def to_host(tensor):
            alias = alias_on(cpu, tensor)
            originals[id(alias)] = tensor
            return alias

        def back(tensor):
            return originals[id(tensor)] if id(tensor) in originals else alias_on(device, tensor)

        if "device" in kwargs:
            kwargs["device"] = cpu
        args, kwargs = pytree.tree_map_only(torch.Tensor, to_host, (args, kwargs))
        return pytree.tree_map_only(torch.Tensor, back, op(*args, **kwargs))


@pytest.fixture(autouse=True)
def emulated_torch(monkeypatch):
    if torch.version.cuda is None:
        pytest.skip("this build of torch has no CUDA tensors to emulate")
    torch._C._ensureCUDADeviceGuardSet()
    replacements = {
        "_lazy_init": lambda: None,
        "_sleep": lambda cycles: None,
        "is_initialized": lambda: True,
        "synchronize": lambda: None,
        "get_device_name": lambda: "an emulated GPU",
        "current_device": lambda: _current_device[-1],
        "device": on_device,
        "current_stream": lambda device=0: Stream(
            CURRENT_STREAM.value, torch.device(device).index if isinstance(device, str) else device
        ),
        "default_stream": lambda: Stream(0),
        "stream": on_stream,
        "Stream": Stream,
        "ExternalStream": Stream,
        "Event": Event,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    torch_waits.clear()
    core_log()
    with Emulation():
        yield
