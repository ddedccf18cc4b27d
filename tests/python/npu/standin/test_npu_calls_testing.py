"""torch_npu.testing: its assertions must fail when they should, and its decorators skip."""

import math
import random
import unittest

import numpy as np
import pytest
import torch
from torch_npu.testing import common_distributed, common_utils, testcase

from support import run_python

CASE = testcase.TestCase()
NAN, INF = math.nan, math.inf


def t(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


def with_misses(count):
    values = torch.ones(20000)
    values[:count] = 2
    return values


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        (t([1000.0]), t([1000.05]).cpu(), {}),  # By the relative error.
        (t([0.0]), t([0.00005]), {}),  # By the absolute error.
        (t([1.0], torch.half), t([1.001], torch.half), {}),
        (t([1.0], torch.bfloat16), t([1.01], torch.bfloat16), {"prec16": 0.01}),
        (t([1.0]), t([1.005]), {"prec": 0.01}),
        (t([NAN, INF, 1]), t([NAN, INF, 1]), {}),
        (with_misses(0), with_misses(2), {}),
        (t([1.5]), np.float32([1.5]), {}),
        (np.float32(1.5), t(1.5), {}),
        (t([1, 2], torch.int8), [1, 2], {}),
        ((t([1.0]), 2.0), [t([1.0]), 2.00001], {}),
        (t([1.0], torch.half), t([1.0]), {"auto_trans_dtype": True}),
        (t([]), t([]), {}),
    ],
)
def test_assert_rtol_equal_passes(x, y, options):
    assert CASE.assertRtolEqual(x, y, **options) is None


@pytest.mark.parametrize(
    ("x", "y", "text"),
    [
        (t([1.0, 1.0]), t([1.0, 1.001]), r"differ by up to 0.001.*at \[1\]"),
        (t(1.0), t(2.0), "differ by up to 1,"),
        (t([1.0], torch.half), t([1.003], torch.half), "tolerance is 0.001"),
        (t([1.0], torch.bfloat16), t([1.01], torch.bfloat16), "differ"),
        (t([127], torch.int8), t([-128], torch.int8), "by up to 255"),
        (t([True], torch.bool), t([False], torch.bool), "differ"),
        (with_misses(0), with_misses(3), "differ"),
        (with_misses(0), with_misses(0).index_fill(0, torch.tensor(7), NAN), r"at \[7\]"),
        (t([INF]), t([1.0]), "differ"),
        (t([INF]), t([-INF]), "differ"),
        (t([1.0]), t([[1.0]]), "shapes differ"),
        (t([1.0]), t([1.0], torch.half), "dtypes differ"),
        ([t([1.0])], [t([1.0]), t([1.0])], "lengths differ"),
    ],
)
def test_assert_rtol_equal_fails(x, y, text):
    with pytest.raises(AssertionError, match=f"{text}.*: why$"):
        CASE.assertRtolEqual(x, y, message="why")


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (t([1.0, NAN]), t([1.000001, NAN]).cpu()),
        (t([1, 2], torch.int32), t([1.0, 2.0])),
        (t([1000.1]), t([1000.1], torch.float64)),
        (t([0.1], torch.half), t([0.1])),
        (t([[3.0]]), 3),
        (np.float32(3), t([3.0])[0]),
        (t([1, 0], torch.int64), [1, 0]),
        (t([[1.0], [2.0]]).shape, (2, 1)),
        (np.float32([1, 2]), t([1, 2])),
        (t([1.0]).to(torch.float8_e5m2), t([1.0]).to(torch.float8_e5m2)),
        ({"a": [t([1.0]), "text"]}, {"a": (t([1.0]), "text")}),
        (2**70, 2**70),
        (torch.int8, torch.int8),
        ({1, 2}, {2, 1}),
        (None, None),
    ],
)
def test_assert_equal_passes(x, y):
    CASE.assertEqual(x, y)
    with pytest.raises(AssertionError, match="equals"):
        CASE.assertNotEqual(x, y)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (t([1.0]), t([1.0001])),
        (t([1.0]), t([NAN])),
        (t([1.0]), t([[1.0]])),
        (t([1.0, 1.0]), 1),
        (t(1.0), [1.0]),
        (t([0], torch.int8), t([1], torch.int8)),
        (t([1], torch.int32), t([1.5])),
        (t([2**60], torch.int64), t([2**60 + 1], torch.int64)),
        (t([1, 0], torch.int64), [1, 1]),
        (2**70, 2**70 + 1),
        ([1], [1, 2]),
        ({"a": 1}, {"b": 1}),
        ({"a": t([1.0])}, {"a": t([2.0])}),
        ("a", "b"),
        (torch.int8, torch.uint8),
        (t([1.0]), None),
    ],
)
def test_assert_equal_fails(x, y):
    with pytest.raises(AssertionError, match=r"why$"):
        CASE.assertEqual(x, y, "why")
    CASE.assertNotEqual(x, y)


@pytest.mark.skipif(not hasattr(torch, "qint8"), reason="this torch has no quantized tensors")
@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_assert_equal_compares_a_quantized_tensors_codes_and_parameters():
    def per_tensor(value, scale):
        return torch.quantize_per_tensor(t([value]), scale, 0, torch.qint8)

    def per_channel(value, scale):
        return torch.quantize_per_channel(
            t([value]), t([scale]), t([0], torch.long), 0, torch.qint8
        )

    for quantized in (per_tensor, per_channel):
        CASE.assertEqual(quantized(1, 0.5), quantized(1, 0.5).cpu())
        for other in (quantized(2, 0.5), quantized(0.5, 0.25), t([1.0])):
            with pytest.raises(AssertionError, match="differ"):
                CASE.assertEqual(quantized(1, 0.5), other)


def test_assert_equals_options():
    CASE.assertEqual(t([1.0]), t([1.5]), 0.5)
    CASE.assertEqual(t([INF]), t([INF]), allow_inf=True)
    with pytest.raises(AssertionError, match="allow_inf"):
        CASE.assertEqual(t([INF]), t([INF]))
    with pytest.raises(AssertionError, match="dtypes differ"):
        CASE.assertEqual(t([1.0]), t([1.0], torch.half), exact_dtype=True)


@pytest.mark.parametrize("layout", [-1, 29])
def test_create_common_tensor(layout):
    on_cpu, on_npu = common_utils.create_common_tensor([np.float16, layout, (50, 4)], 2, 3)
    assert (on_cpu.device.type, str(on_npu.device)) == ("cpu", common_utils.get_npu_device())
    assert (on_npu.dtype, on_npu.shape) == (torch.float16, (50, 4))
    assert torch.equal(on_cpu, on_npu.cpu())
    assert 2 <= on_cpu.min() < 2.2 and 2.8 < on_cpu.max() <= 3
    on_cpu.zero_()
    assert on_npu.all()


def test_the_environment_chooses_the_device(monkeypatch):
    monkeypatch.setenv("SET_NPU_DEVICE", "3")
    assert common_utils.get_npu_device() == "npu:3"


def test_a_suite_is_seeded_and_skips_what_the_device_cannot_run():
    draws = []

    class Suite(testcase.TestCase):
        @common_utils.SupportedDevices(["Ascend310P", torch.npu.get_device_name()[:9]])
        def test_this_chip(self, device="npu"):
            draws.append((torch.rand(1, device=device).item(), random.random(), self.npu_device))

        @common_distributed.skipIfUnsupportMultiNPU(1)
        def test_one_device(self):
            self.test_this_chip()

        @common_utils.SupportedDevices(["Ascend310P"])
        def test_another_chip(self):
            self.fail()

        @common_distributed.skipIfUnsupportMultiNPU(64)
        def test_many_devices(self):
            self.fail()

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Suite).run(unittest.TestResult())
    assert result.wasSuccessful()
    assert [reason.split(",")[0] for _, reason in result.skipped] == [
        "runs only on Ascend310P",
        "needs 64 NPUs",
    ]
    assert len(draws) == 2 and draws[0] == draws[1]


def test_run_tests_exits_with_the_verdict():
    process = run_python("""
        import lowcast.npu
        lowcast.npu.install()
        from torch_npu.testing.testcase import TestCase, run_tests

        class Suite(TestCase):
            def test_fails(self):
                self.assertRtolEqual(1.0, 2.0)

        run_tests()
    """)
    assert process.returncode == 1
    assert "FAILED (failures=1)" in process.stderr
