"""Beyond its outputs, an operator on contiguous input needs no memory that grows with the input."""

import json
from pathlib import Path

import pytest

from support import output_of

pytestmark = pytest.mark.skipif(
    not Path("/proc/self/status").exists(), reason="peak memory is read from Linux's /proc"
)

MIB = 2**20
# x has 2^25 elements, so a temporary of one byte each is twice this. ifmr's tables take half.
ALLOWANCE = 16 * MIB

CALLS = [
    "lowcast.cast(x, 'float4_e2m1fn')",
    "lowcast.cast(x.transpose(0, 3, 1, 2), 'hifloat8')",
    "lowcast.cast(read_only, 'int4')",
    "lowcast.cast(Exported(), 'int4')",
    "lowcast.decode(q.codes, 'int8', 'float16')",
    "lowcast.quantize(x, 'int4', 0.1, axis=1)",
    "q.dequantize('bfloat16')",
    "lowcast.squared_error(x, q)",
    "lowcast.dynamic_quant(x, 'int4', symmetric=False)",
    "lowcast.dynamic_quant(x.reshape(-1), 'int4')",
    "lowcast.dynamic_quant(x, 'int4', mode='perchannel')",
    "lowcast.dynamic_quant(x, 'int4', mode='pertensor', smooth_scales=np.ones(512))",
    "lowcast.grouped_quant_max(x, [1, 2], [1, 4], 'float8_e4m3fn')",
    "lowcast.ifmr(x)",
    "lowcast.ifmr(x, bits=12, search_step=0.1)",
    "lowcast.adaptive_avg_pool2d(x, 7)",
    "lowcast.adaptive_avg_pool2d(x.reshape(1, 1, -1), 1)",
    "lowcast.adaptive_avg_pool2d(x.reshape(1, 2, -1), (1, 3))",
    "lowcast.adaptive_avg_pool2d(x.transpose(0, 3, 1, 2), 1)",
    "lowcast.adaptive_avg_pool2d(q, 7)",
]
WASTEFUL_CALL = "lowcast.squared_error(x, lowcast.quantize(x, 'int8', 0.1))"

# Every result is kept, so that the resident size only grows and each call sets a new peak.
MEASURE = """
    import json, re, numpy as np, lowcast

    def status(field):
        with open("/proc/self/status") as file:
            return 1024 * int(re.search(field + r":\\s*(\\d+)", file.read())[1])

    class Exported:
        def __dlpack__(self, **options): return x.__dlpack__(**options)
        def __dlpack_device__(self): return x.__dlpack_device__()

    x = np.empty((4, 32, 512, 512), np.float32)
    x[...] = np.random.default_rng(0).standard_normal((512, 512), np.float32)
    read_only = np.broadcast_to(x, x.shape)
    q = lowcast.quantize(x, "int8", 0.1)
    results, extra = [], {}
    for call in CALLS:
        before = status("VmRSS")
        results.append(eval(call))
        parts = results[-1] if isinstance(results[-1], tuple) else results[-1:]
        extra[call] = status("VmHWM") - before - sum(getattr(p, "nbytes", 0) for p in parts)
    print(json.dumps(extra))
"""


@pytest.fixture(scope="module")
def extra_bytes():
    source = MEASURE.replace("CALLS", repr([*CALLS, WASTEFUL_CALL]))
    return json.loads(output_of(source, LOWCAST_NUM_THREADS="2"))


@pytest.mark.parametrize("call", CALLS)
def test_no_large_temporary(call, extra_bytes):
    assert extra_bytes[call] < ALLOWANCE


def test_the_measurement_sees_a_temporary(extra_bytes):
    assert extra_bytes[WASTEFUL_CALL] > ALLOWANCE
