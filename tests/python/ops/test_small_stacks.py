"""Operators in a thread with 64 KiB of stack. An overflow kills the process, so it has its own."""

from pathlib import Path

from support import output_of

SCRIPT = """
    import os, threading
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np, torch
    import lowcast
    from operator_calls import ALL
    from support import assert_same_bits, normal
    from torch_calls import CALLS

    def calibrated(x):
        return lowcast.Calibrator().update(x).result()

    def as_bytes(results):
        results = results if isinstance(results, tuple) else (results,)
        return [result.reshape(-1).contiguous().view(torch.uint8).tolist() for result in results]

    threading.stack_size(max(64 << 10, os.sysconf("SC_THREAD_STACK_MIN")))
    with ThreadPoolExecutor(1) as pool:
        for x in (normal((2, 3, 64, 130)), normal((2, 3, 130, 64)).swapaxes(2, 3)):
            for call in (*ALL.values(), calibrated):
                assert_same_bits(pool.submit(call, x).result(), call(x))
        for x in (torch.randn(2, 4, 6, 8), torch.randn(2, 4, 8, 6).mT):
            for call in CALLS.values():
                expected = as_bytes(call(x))
                assert as_bytes(pool.submit(call, x).result()) == expected
    print("done")
"""


def test_every_operator_fits_a_small_stack():
    assert output_of(SCRIPT, PYTHONPATH=str(Path(__file__).parents[1] / "common")) == "done"
