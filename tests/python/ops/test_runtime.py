"""Environment variables, threads, fork, flush-to-zero and what importing the package loads."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lowcast
from operator_calls import ALL
from support import arrays_of, assert_same_bits, normal, output_of, run_python

REPORT = "import lowcast; print(lowcast.active_target(), lowcast.get_num_threads())"
WORK = "import lowcast; lowcast.cast([1.0], 'int8')"
LARGE = normal((4, 8, 100, 138))


def test_defaults():
    target, threads = output_of(REPORT).split()
    assert target == lowcast.targets()[0]
    assert 1 <= int(threads) <= os.cpu_count()


@pytest.mark.parametrize("name", [lowcast.targets()[-1], "reference"])
def test_the_environment_sets_the_target_and_the_threads(name):
    assert output_of(REPORT, LOWCAST_TARGET=name.lower(), LOWCAST_NUM_THREADS="3") == f"{name} 3"


@pytest.mark.parametrize(
    ("variable", "text"),
    [
        ("LOWCAST_TARGET", "mmx"),
        ("LOWCAST_TUNING", "fast"),
        ("LOWCAST_NUM_THREADS", "0"),
        ("LOWCAST_NUM_THREADS", "2x"),
    ],
)
def test_a_bad_variable_is_an_error(variable, text):
    last_line = run_python(WORK, **{variable: text}).stderr.splitlines()[-1]
    assert last_line.startswith(f"ValueError: {variable} must be")
    assert last_line.endswith(f"not '{text}'")


def test_settings_read_back(restored_settings):
    lowcast.set_num_threads(np.int64(5))
    lowcast.set_target("reference")
    assert (lowcast.get_num_threads(), lowcast.active_target()) == (5, "reference")


def test_import_loads_no_heavy_package():
    loaded = set(output_of(f"{WORK}; import sys; print(*sys.modules)").split())
    assert "lowcast" in loaded
    assert not loaded & {"torch", "onnx", "onnxruntime", "matplotlib", "rich", "huggingface_hub"}


@pytest.mark.parametrize("name", ALL)
def test_no_result_depends_on_the_thread_count(name, restored_settings):
    lowcast.set_num_threads(1)
    expected = ALL[name](LARGE)
    for threads in (2, 3, 7):
        lowcast.set_num_threads(threads)
        assert_same_bits(ALL[name](LARGE), expected)


def test_calls_from_many_python_threads(restored_settings):
    lowcast.set_num_threads(3)
    jobs = [(call, LARGE * factor) for factor in (1, -2, 5) for call in ALL.values()]
    expected = [call(x) for call, x in jobs]
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(call, x) for call, x in jobs * 3]
    for future, wanted in zip(futures, expected * 3, strict=True):
        assert_same_bits(future.result(), wanted)


def test_other_python_threads_run_during_a_call():
    # With so long a switch interval, the waiting thread runs only if a call gives up the GIL.
    source = """
        import sys, threading, numpy as np, lowcast
        x = np.ones((1024, 1024), np.float32)
        sys.setswitchinterval(1000)
        gate, ran = threading.Lock(), []
        gate.acquire()
        threading.Thread(target=lambda: ran.append(gate.acquire())).start()
        gate.release()
        for _ in range(2000):
            if not ran:
                lowcast.dynamic_quant(x)
        print(ran)
    """
    assert output_of(source) == "[True]"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork()")
def test_the_child_of_a_fork_gives_the_same_bytes():
    source = """
        import os, signal, numpy as np, lowcast
        x = np.random.default_rng(0).standard_normal((1024, 4096), np.float32)
        expected = lowcast.dynamic_quant(x).codes.tobytes()
        if os.fork() == 0:
            signal.alarm(120)  # Ends a child that waits for its parent's threads.
            os._exit(lowcast.dynamic_quant(x).codes.tobytes() != expected)
        print(os.wait()[1], lowcast.dynamic_quant(x).codes.tobytes() == expected)
    """
    assert output_of(source, LOWCAST_NUM_THREADS="4") == "0 True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork()")
def test_the_child_of_a_fork_can_use_a_calibrator_that_a_thread_was_updating():
    source = """
        import os, pickle, signal, threading, numpy as np, lowcast
        batch, calibrator = np.ones(16_000, np.float32), lowcast.Calibrator()
        done = threading.Event()

        def update():
            while not done.is_set():
                calibrator.update(batch)

        def child_fails():
            if os.fork() == 0:
                signal.alarm(30)  # Ends a child that waits for the lock.
                # Loading checks that the counts add up to the total.
                os._exit(pickle.loads(pickle.dumps(calibrator.update(batch))).count % 16_000 != 0)
            return os.wait()[1] != 0

        threading.Thread(target=update).start()
        print(any(child_fails() for _ in range(10)))
        done.set()
    """
    assert output_of(source) == "False"


@contextlib.contextmanager
def flush_to_zero():
    if not torch.set_flush_denormal(True):
        pytest.skip("PyTorch cannot turn on flush-to-zero on this CPU")
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


TINY = normal((2, 2, 300, 138)) * np.float32(1e-39)
TINY_ROW = list(TINY[0, 0, 0])
TINY_BFLOAT16_ROW = list(TINY[0, 0, 0].astype("bfloat16"))
TINY_CODES = lowcast.dynamic_quant(TINY)
SUBNORMAL_CALLS = {
    "floor": lambda: lowcast.cast(TINY, "float4_e2m1fn", rounding="floor"),
    "decode": lambda: lowcast.decode([0] * 70, "float8_e8m0fnu"),
    "quantize": lambda: lowcast.quantize(TINY, "int8", 1e-40),
    "list of float32": lambda: lowcast.quantize(TINY_ROW, "int8", 1e-40),
    "list of bfloat16": lambda: lowcast.quantize(TINY_BFLOAT16_ROW, "int8", 1e-40),
    "constructor": lambda: lowcast.QuantizedTensor([1, 2], "int8", [1e-40, 1], [-1e-41, 0], axis=0),
    "dequantize": lambda: TINY_CODES.dequantize(),
    "squared_error": lambda: lowcast.squared_error(TINY, TINY_CODES),
    "dynamic_quant": lambda: lowcast.dynamic_quant(TINY, symmetric=False),
    "smoothing": lambda: lowcast.dynamic_quant(LARGE, smooth_scales=[1e-39] * 138),
    "quant_max": lambda: lowcast.quant_max(TINY, 1e38, "float8_e4m3fn"),
    "tiny factor": lambda: lowcast.quant_max([1e38], 1e-39, "float8_e4m3fn"),
    "pool": lambda: lowcast.adaptive_avg_pool2d(TINY, 7),
}


@pytest.mark.parametrize("name", SUBNORMAL_CALLS)
def test_flush_to_zero_changes_no_result(name, target):
    expected = SUBNORMAL_CALLS[name]()
    assert any(arrays_of(expected)[0].tobytes())
    with flush_to_zero():
        actual = SUBNORMAL_CALLS[name]()
    assert_same_bits(actual, expected)


def test_the_caller_keeps_flush_to_zero(target):
    x = np.float32([[0, 1e-37, -1e-37]])
    with flush_to_zero():
        codes = lowcast.dynamic_quant(x).codes
        flushed = x / np.float32(127)
    assert codes.tolist() == [[0, 127, -127]]
    assert not flushed.any()
