"""musl gives a thread 128 KiB of stack. An overflow kills the process, so each case has its own."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import lowcast

x = np.ones((4, 16384), np.float32)
threading.stack_size(128 * 1024)
with ThreadPoolExecutor(1) as pool:
    calls = [
        pool.submit(lowcast.dynamic_quant, x, mode=sys.argv[1], smooth_scales=factors)
        for factors in (None, x[:, 0] if sys.argv[1] == "perchannel" else x[0])
    ]
print({int(code) for call in calls for code in np.unique(call.result().codes)})
"""


@pytest.mark.parametrize("mode", ["pertoken", "perchannel", "pertensor"])
def test_dynamic_quant_fits_a_small_stack(mode):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, mode], text=True)
    assert output.strip() == "{127}"
