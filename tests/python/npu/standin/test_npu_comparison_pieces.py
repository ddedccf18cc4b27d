"""assertRtolEqual compares in pieces, which must change neither its verdicts nor its messages."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch_npu.testing import _comparison, testcase

CASE = testcase.TestCase()


def verdict(x, y):
    try:
        CASE.assertRtolEqual(x, y, prec=0.05, prec16=0.05)
    except AssertionError as error:
        return str(error)
    return None


@pytest.mark.parametrize("size", [1, 4, 7, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_the_size_of_a_piece_changes_nothing(monkeypatch, size, dtype):
    monkeypatch.setattr(_comparison, "PIECE_SIZE", size)
    x = torch.ones(5, 4, 3, dtype=dtype).npu().permute(2, 1, 0)
    y = x.cpu().contiguous()
    assert verdict(x, y) is None
    y[0, 0, 1], y[1, 2, 3], y[2, 0, 0] = 2, 4, 4
    failure = "the values differ by up to 3, at [1, 2, 3]; the tolerance is 0.05"
    # Three of 60 may miss, wherever they lie.
    assert verdict(x, y) == (failure if dtype == torch.bfloat16 else None)
    y[2, 3, 4] = 3
    assert verdict(x, y) == failure


def test_no_operand_is_copied_whole():
    shape = (3, 16 * _comparison.PIECE_SIZE)
    tensor = torch.ones((), dtype=torch.int8, device="npu").expand(shape)
    array = np.broadcast_to(np.int8(1), shape)[::-1]
    copied = []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                copied.append(result.untyped_storage().nbytes())
            return result

    tracemalloc.start()
    try:
        with Sizes():
            CASE.assertRtolEqual(tensor, array)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(*copied, peak) < array.size / 3
