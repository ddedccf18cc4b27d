"""The threads that the operators run on, and the memory of their results."""

import copy
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lowcast.torch as lt
from support import output_of
from torch_calls import assert_same_tensors, randn

LARGE = randn(1024, 4096)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_torchs_thread_count_decides_how_many_threads_start():
    source = """
        import os, torch, lowcast.torch
        x = torch.frombuffer(bytearray(2**24), dtype=torch.float32)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            before = len(os.listdir("/proc/self/task"))
            lowcast.torch.cast(x, "int8")
            print(len(os.listdir("/proc/self/task")) - before)
        before = len(os.listdir("/proc/self/task"))
        x.exp()
        print(len(os.listdir("/proc/self/task")) - before)
    """
    # None; two beside the caller; and none again, since torch's own operators share those two.
    assert output_of(source, LOWCAST_NUM_THREADS="7", MKL_DYNAMIC="false").split() == [*"020"]


def test_the_child_of_a_fork_gives_the_same_bytes():
    source = """
        import os, signal, torch, lowcast.torch
        torch.set_num_threads(4)
        x = torch.randn(1024, 4096)
        codes = lambda: lowcast.torch.dynamic_quant(x)[0].numpy().tobytes()
        expected = codes()
        if os.fork() == 0:
            signal.alarm(120)  # Ends a child that waits for its parent's threads.
            os._exit(codes() != expected)
        print(os.wait()[1], codes() == expected)
    """
    assert output_of(source) == "0 True"


def test_calls_from_many_threads():
    expected = lt.dynamic_quant(LARGE)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lt.dynamic_quant, [LARGE] * 8):
            assert_same_tensors(result, expected)


@pytest.mark.parametrize("rows", [1, 1024])
def test_results_are_ordinary_tensors(rows):
    x = LARGE[:rows]
    expected = x.round().char()
    assert copy.deepcopy(lt.cast(x, "int8")).equal(expected)
    assert lt.cast(x, "int8").share_memory_().equal(expected)
    assert lt.cast(x, "int8").resize_(2048, 4096)[:rows].equal(expected)
    file = io.BytesIO()
    torch.save(lt.cast(x, "int8"), file)
    assert torch.load(io.BytesIO(file.getvalue())).equal(expected)


def test_large_results_lie_on_huge_pages_that_are_used_again():
    address = lt.cast(LARGE, "int8").data_ptr()
    assert address % 2**21 == 0
    assert lt.cast(LARGE, "int8").data_ptr() == address


def test_only_the_result_is_allocated():
    with torch.profiler.profile(profile_memory=True) as profile:
        codes = lt.cast(LARGE, "int8")
    allocated = {event.key: event.self_cpu_memory_usage for event in profile.key_averages()}
    assert allocated["lowcast::cast"] == sum(allocated.values()) == codes.numel()
