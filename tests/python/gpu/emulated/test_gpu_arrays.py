"""Streams, lifetimes and errors of the NumPy interface, by what it asks of CUDA."""

import copy
import pickle
import sys
import types

import numpy as np
import pytest
import torch

import lowcast
from emulated_cuda import DLPACK_CUDA, Stream, capturing, core_log, on_stream, relabel, torch_waits
from operator_calls import ON_GPU, ON_GPU_WITH_OUT, TWO_STEPS
from support import assert_same_bits, normal

SIDE, OTHER = 0x70, 0x80
LEGACY = 1


class Foreign:
    """A GPU tensor of a library that lowcast knows nothing about."""

    def __init__(self, array, device=0):
        self.array, self.number, self.streams = np.asarray(array), device, []

    def __len__(self):
        return len(self.array)

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.number

    def __dlpack__(self, *, stream, max_version):
        self.streams.append(stream)
        capsule = self.array.__dlpack__(max_version=max_version)
        return relabel(capsule, DLPACK_CUDA, self.number, versioned=True)


class Old(Foreign):
    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return relabel(self.array.__dlpack__(), DLPACK_CUDA, self.number)


@pytest.fixture(autouse=True)
def _nothing_left_over():
    yield
    for device in (0, 1):
        for stream in (LEGACY, SIDE, OTHER):
            finish(stream, device)


def finish(stream, device=0):
    lowcast.cast(Foreign(normal(1), device), "int8", stream=stream).numpy(stream=stream)


def steps(*kinds):
    """The log without its devices. A wait is a record on one stream, and a wait on another."""
    return [(entry.what, entry.stream) for entry in core_log() if entry.what in kinds]


def waits():
    """Pairs of the stream that waits and the one that it waits for."""
    log = steps("record", "wait")
    return [(stream, log[i - 1][1]) for i, (what, stream) in enumerate(log) if what == "wait"]


@pytest.mark.parametrize("name", ON_GPU)
def test_all_work_is_on_the_given_stream_and_device(name):
    x = Foreign(normal((2, 3, 4, 6)), device=1)
    if name in TWO_STEPS:
        with on_stream(Stream(SIDE)):
            ON_GPU[name](x)
    else:
        ON_GPU[name](x, stream=SIDE)
    log = core_log()
    assert set(x.streams) == {SIDE}
    assert {(entry.device, entry.stream) for entry in log} == {(1, SIDE)}
    synchronized = any(entry.what.startswith("synchronize") for entry in log)
    assert synchronized == (name in ("ifmr", "squared_error"))


def test_calls_on_a_quantized_tensor_take_a_stream():
    x = Foreign(normal((3, 4, 6)))
    q = lowcast.quantize(x, "int8", 0.1, stream=SIDE)
    for call in (
        lambda: q.dequantize(stream=OTHER),
        lambda: lowcast.dequantize(q, stream=OTHER),
        lambda: lowcast.decode(q.codes, "int8", stream=OTHER),
        lambda: lowcast.adaptive_avg_pool2d(q, 2, stream=OTHER),
        lambda: lowcast.squared_error(x, q, stream=OTHER),
    ):
        core_log()
        call()
        log = steps("wait", "launch")
        assert log[0] == ("wait", OTHER) and set(log) == {("wait", OTHER), ("launch", OTHER)}


@pytest.mark.parametrize(
    ("stream", "handle"),
    [
        (None, LEGACY),
        (0, LEGACY),
        (2**63, 2**63),
        (Stream(SIDE), SIDE),
        (types.SimpleNamespace(ptr=SIDE, device_id=-1), SIDE),
        (types.SimpleNamespace(__cuda_stream__=lambda: (0, SIDE)), SIDE),
    ],
)
@pytest.mark.parametrize("kind", [Foreign, Old])
def test_forms_of_a_stream(kind, stream, handle):
    x = kind(normal(4))
    codes = lowcast.cast(x, "int8", stream=stream)
    assert x.streams == [handle]
    assert steps("launch") == [("launch", handle)]
    assert_same_bits(codes.numpy(stream=stream), lowcast.cast(x.array, "int8"))


@pytest.mark.parametrize(
    ("stream", "error", "message"),
    [
        ("side", TypeError, "must be a CUDA stream or its handle, not 'side'"),
        (True, TypeError, "must be a CUDA stream or its handle, not True"),
        (-1, ValueError, "must be a CUDA stream's handle, not -1"),
        (2, ValueError, "cannot be 2, the per-thread default stream"),
        (Stream(SIDE, 1), ValueError, "is of cuda:1, but this call runs on cuda:0"),
    ],
)
def test_bad_streams(stream, error, message):
    with pytest.raises(error, match=f"^cast: stream {message}"):
        lowcast.cast(Foreign(normal(4)), "int8", stream=stream)


def test_torchs_current_stream_is_the_default_and_needs_no_event():
    x = torch.nn.Parameter(torch.ones(4, device="cuda:1"))
    with on_stream(Stream(SIDE)):
        assert torch.from_dlpack(lowcast.cast(x, "int8")).device == x.device
    assert core_log() == [("allocate", 1, SIDE), ("launch", 1, SIDE), ("free", 1, SIDE)]
    assert torch_waits == []


def test_another_stream_waits_for_torchs():
    with on_stream(Stream(SIDE)):
        lowcast.cast(torch.ones(4, device="cuda"), "int8", stream=OTHER)
    assert torch_waits == [(OTHER, SIDE)]


def test_cupys_current_stream_is_the_default_for_its_arrays_and_is_kept_alive(monkeypatch):
    class CupyStream:
        ptr, device_id = SIDE, 0

    current = [CupyStream()]
    cuda = types.SimpleNamespace(get_current_stream=lambda device: current[0])
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=Old, cuda=cuda))
    x = Old(normal(4))
    lowcast.cast(x, "int8")
    assert (x.streams, steps("launch")) == ([-1], [("launch", SIDE)])

    codes = lowcast.cast(Foreign(normal(4)), "int8", stream=OTHER)
    references = sys.getrefcount(current[0])
    codes.__dlpack__(stream=SIDE)
    now = sys.getrefcount(current[0])
    assert now == references + 1


@pytest.mark.parametrize(
    ("consumer", "expected"),
    [(OTHER, [(OTHER, SIDE)]), (None, [(LEGACY, SIDE)]), (SIDE, []), (-1, [])],
)
def test_a_consumer_waits_for_a_result(consumer, expected):
    codes = lowcast.cast(Foreign(normal(4)), "int8", stream=SIDE)
    core_log()
    codes.__dlpack__(stream=consumer)
    assert waits() == expected


def test_a_result_is_freed_after_its_consumers_work():
    codes = lowcast.cast(Foreign(normal(4)), "int8", stream=SIDE)
    with on_stream(Stream(OTHER)):
        tensor = torch.from_dlpack(codes)
    core_log()
    del codes
    assert core_log() == []
    del tensor
    assert steps("record", "wait", "free") == [("record", OTHER), ("wait", SIDE), ("free", SIDE)]


def test_readers_wait_for_writers_and_writers_for_all():
    x = Foreign(normal(4))
    codes = lowcast.cast(x, "int8", stream=LEGACY)
    lowcast.decode(codes, "int8", stream=SIDE)
    lowcast.decode(codes, "int8", stream=OTHER)
    assert waits() == [(SIDE, LEGACY), (OTHER, LEGACY)]
    lowcast.cast(x, "int8", out=codes, stream=LEGACY)
    assert sorted(waits()) == [(LEGACY, SIDE), (LEGACY, OTHER)]


def test_an_input_is_held_until_the_stream_is_past_it():
    array = normal(4)
    references = sys.getrefcount(array)
    codes = lowcast.cast(Foreign(array), "int8", stream=SIDE)
    lowcast.cast(Foreign(normal(4)), "int8", stream=SIDE)
    held = sys.getrefcount(array)
    codes.numpy(stream=SIDE)
    afterwards = sys.getrefcount(array)
    assert held > references == afterwards


def test_a_quantized_tensor_keeps_foreign_arrays_and_asks_for_them_each_time():
    codes, scale = Foreign(np.int8([[1, 2], [3, 4]])), Foreign(np.float32([1, 10]))
    q = lowcast.QuantizedTensor(codes, "int8", scale, -1, axis=0, stream=SIDE)
    codes.array[0, 0] = 5
    assert q.dequantize(stream=OTHER).numpy().tolist() == [[6, 3], [40, 50]]
    assert codes.streams == scale.streams == [SIDE, OTHER]
    q.codes.__dlpack__(stream=SIDE)
    assert codes.streams == [SIDE, OTHER, SIDE]
    assert (q.device, q.zero_point.device, q.nbytes) == ("cuda:0", "cuda:0", 20)
    assert repr(q).endswith("axis=0, device='cuda:0')")


def test_a_capture_allocates_no_result_and_frees_nothing_from_outside():
    x = Foreign(normal(4))
    out, dropped = (lowcast.cast(x, "int8", stream=stream) for stream in (OTHER, SIDE))
    core_log()
    with capturing(SIDE):
        with pytest.raises(RuntimeError, match=r"^cast: a result cannot be allocated .* out="):
            lowcast.cast(x, "int8", stream=SIDE)
        with pytest.raises(RuntimeError, match=r"^numpy: cannot copy the array to the CPU while"):
            out.numpy(stream=SIDE)
        finish_log = core_log()
        del dropped
        lowcast.cast(x, "int8", out=out, stream=SIDE)
        assert finish_log + core_log() == [("launch", 0, SIDE)]
    for stream in (SIDE, OTHER, SIDE):
        out.numpy(stream=stream)
    assert steps("free") == [("free", SIDE)]


def test_a_temporary_is_freed_inside_the_capture_that_made_it():
    x, scale = torch.ones(4, device="cuda"), torch.ones(1, dtype=torch.bfloat16, device="cuda")
    out = lowcast.empty_quantized(4, "int8", scale)
    core_log()
    with on_stream(Stream(SIDE)), capturing(SIDE):
        lowcast.quantize(x, "int8", scale, out=out)
        log = steps("allocate", "free")
    assert log and log.count(("allocate", SIDE)) == log.count(("free", SIDE)) == len(log) / 2


def test_mixed_devices():
    x, elsewhere = Foreign(normal(4)), Foreign(np.ones(1, np.float32), device=1)
    on_cpu = lowcast.quantize(x.array, "int8", 1)
    for call, message in (
        (lambda: lowcast.quantize(x, "int8", elsewhere), "quantize: scale is on cuda:1"),
        (lambda: lowcast.quantize(x, "int8", 1, out=on_cpu), "quantize: out is on the CPU"),
        (lambda: lowcast.dynamic_quant(x, out=on_cpu.to("cuda:1")), "dynamic_quant: out is on cu"),
        (lambda: lowcast.cast(x, "int8", out=on_cpu.codes), "cast: out is on the CPU"),
        (lambda: lowcast.squared_error(x, on_cpu), "squared_error: q is on the CPU"),
        (lambda: lowcast.QuantizedTensor(on_cpu.to("cuda").codes, "int8", elsewhere), "Quantized"),
    ):
        with pytest.raises(ValueError, match=f"^{message}.*, but this call runs on cuda:0$"):
            call()
    with pytest.raises(ValueError, match=r"^to: there is no cuda:2; the last is cuda:1"):
        on_cpu.to("cuda:2")


def test_bad_arguments_are_refused_as_on_the_cpu():
    x, read_only = Foreign(normal(4)), np.zeros(4, np.int8)
    read_only.flags.writeable = False
    for call, error, message in (
        (lambda: lowcast.quantize(x, "int8", 0), ValueError, "scale must be finite and positive"),
        (lambda: lowcast.quantize(x, "int8", 1, 0.5), ValueError, "zero_point must hold whole"),
        (lambda: lowcast.grouped_quant_max(x, [1], [3], "hifloat8"), ValueError, "group"),
        (lambda: lowcast.cast(x, "int8", out=Foreign(read_only)), ValueError, "out is read-only"),
        (lambda: lowcast.cast(x, "int8", out=x), TypeError, "out must be int8, not float32"),
        (lambda: lowcast.cast(Foreign([True]), "int8"), TypeError, "unsupported dtype bool"),
        (lambda: lowcast.cast(Foreign(np.ones([1] * 9)), "int8"), ValueError, "x has rank 9"),
        (lambda: lowcast.quantize(x, "int8", Foreign(np.int16(1))), TypeError, "scale has the"),
    ):
        with pytest.raises(error, match=message):
            call()
    assert steps("launch") == []


def test_a_result_never_shares_the_callers_scales():
    x, scale = Foreign(normal((2, 3))), Foreign(np.float32([0.5, 0.25]))
    q = lowcast.quantize(x, "int8", scale, axis=0)
    out = lowcast.empty_quantized((2, 3), "int8", 1, axis=0, device="cuda")
    lowcast.quantize(x, "int8", scale, axis=0, out=out)
    scale.array[:] = 9
    assert q.scale.numpy().tolist() == out.scale.numpy().tolist() == [0.5, 0.25]


def test_scales_may_be_a_view_of_outs_own():
    x, scales = Foreign(normal((3, 2))), np.float32([1, 2, 4])
    out = lowcast.QuantizedTensor(
        Foreign(np.zeros((3, 2), np.int8)), "int8", Foreign(scales), axis=0
    )
    lowcast.quantize(x, "int8", Foreign(scales[::-1]), axis=0, out=out)
    assert scales.tolist() == [4, 2, 1]
    over_x = lowcast.QuantizedTensor(
        out.codes, "int8", Foreign(np.abs(x.array, out=x.array)[:, 0]), axis=0
    )
    with pytest.raises(ValueError, match=r"out\.scale overlaps an input"):
        lowcast.quantize(x, "int8", 1, axis=0, out=over_x)


@pytest.mark.parametrize("name", ON_GPU_WITH_OUT)
def test_all_memory_is_freed(name):
    ON_GPU_WITH_OUT[name](torch.ones(2, 3, 4, 6, device="cuda").transpose(1, 2))
    log = [entry.what for entry in core_log()]
    assert log.count("allocate") == log.count("free") > 0


def test_saving_and_copying(tmp_path):
    x = normal((4, 32))
    q = lowcast.mx_quant(Foreign(x, device=1), "float8_e4m3fn")
    q.save(tmp_path / "q.safetensors")
    expected = lowcast.mx_quant(x, "float8_e4m3fn")
    assert_same_bits(lowcast.QuantizedTensor.load(tmp_path / "q.safetensors"), expected)
    assert q.to("cuda:1") is q
    for other, device in ((copy.deepcopy(q), "cuda:1"), (q.to("cuda:0"), "cuda:0")):
        assert other.device == other.scale.device == device
        assert_same_bits(other.to("cpu"), expected)


def test_a_device_array_is_never_copied_in_silence():
    codes = lowcast.cast(Foreign(normal((2, 3))), "float8_e5m2")
    assert repr(codes) == "DeviceArray(shape=(2, 3), dtype=float8_e5m2, device='cuda:0')"
    assert (len(codes), codes.ndim, codes.size, codes.nbytes, codes.strides) == (2, 2, 6, 6, (3, 1))
    for use in (np.asarray, bool, pickle.dumps):
        with pytest.raises(TypeError, match=r"is on cuda:0; copy it to the CPU with \.numpy\(\)"):
            use(codes)
    with pytest.raises(BufferError):
        codes.__dlpack__(dl_device=(1, 0))
    with pytest.raises(ValueError, match="as wide as float8_e5m2"):
        codes.view(np.float32)
    assert torch.from_dlpack(codes).dtype == torch.float8_e5m2
    assert torch.from_dlpack(codes.view(np.uint8)).data_ptr() == torch.from_dlpack(codes).data_ptr()
