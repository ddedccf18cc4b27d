"""What can be checked of the CUDA paths with no GPU. The tests in emulated/ emulate one."""

import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import lowcast
import lowcast.torch as lt
from lowcast import _cli
from lowcast.torch import _traced_numbers
from support import normal, output_of
from torch_calls import CALLS

ROOT = Path(__file__).parents[3]
FOLDER = Path(__file__).parent
STAND_IN = ROOT / "build/dev/tests/cuda/stand_in/liblowcast.so"
WITH_CUDA = ROOT / "build/dev/tests/cuda/nvcc/liblowcast.so"
# In place of torch's function of this name, which needs a driver.
CURRENT_STREAM = """
extern "C" {
void* emulated_current_stream;
int aoti_torch_get_current_cuda_stream(int, void** stream) {
  *stream = emulated_current_stream;
  return 0;
}
}
"""

without_gpu = pytest.mark.skipif(bool(lowcast.cuda_status().devices), reason="there is a GPU")


class OnAGpu:
    def __dlpack__(self, **_):
        raise AssertionError("it is not to be exported")

    def __dlpack_device__(self):
        return 2, 0


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    import gpu_check

    return gpu_check


@pytest.mark.skipif(sys.platform != "linux", reason="it preloads libraries as Linux does")
@pytest.mark.skipif(not STAND_IN.exists(), reason="`make test` has not built the core's stand-in")
def test_on_an_emulated_gpu(tmp_path):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    command = [*compiler, "-shared", "-fPIC", "-x", "c++", "-", "-o", tmp_path / "stream.so"]
    subprocess.run(command, input=CURRENT_STREAM, text=True, check=True)
    # LD_PRELOAD cannot quote a path with a space in it.
    (tmp_path / "core.so").symlink_to(STAND_IN)
    variables = {
        "LD_PRELOAD": f"{tmp_path / 'core.so'} {tmp_path / 'stream.so'}",
        "PYTHONPATH": os.pathsep.join(map(str, (FOLDER, FOLDER.parent / "common"))),
        "CUDA_VISIBLE_DEVICES": "",
        "LOWCAST_TARGET": "reference",
    }
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "emulated_cuda", "-q", FOLDER / "emulated"],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if child.returncode != 0:
        pytest.fail(child.stdout, pytrace=False)


@without_gpu
def test_a_gpu_tensor_is_refused_with_the_reason():
    status = lowcast.cuda_status()
    assert ("driver" if status.built else "LOWCAST_CUDA=ON") in status.reason
    for call in (
        lambda: lowcast.cast(OnAGpu(), "int8"),
        lambda: lowcast.dynamic_quant(normal(4)).to("cuda"),
        lambda: lowcast.empty_quantized(4, "int8", 1, device="cuda:0"),
    ):
        with pytest.raises(RuntimeError, match=r"^\w+: cannot run on cuda:0: ") as caught:
            call()
        assert str(caught.value).endswith(status.reason)


@without_gpu
def test_info_says_why_cuda_is_off(capsys):
    _cli.main(["info"])
    shown = "".join(capsys.readouterr().out.split())
    assert "".join(f"CUDA off: {lowcast.cuda_status().reason}".split()) in shown


@pytest.mark.skipif(sys.platform != "linux", reason="it preloads libraries as Linux does")
@pytest.mark.skipif(not WITH_CUDA.exists(), reason="`make test` has not compiled the kernels")
def test_a_build_with_cuda_works_with_no_gpu(tmp_path):
    (tmp_path / "core.so").symlink_to(WITH_CUDA)
    source = """if True:
        import lowcast, lowcast._cli
        print(lowcast.backends(), lowcast.cast([1.5, 300], "int8"))
        lowcast._cli.main(["info"])
    """
    variables = {"LD_PRELOAD": str(tmp_path / "core.so"), "CUDA_VISIBLE_DEVICES": ""}
    shown = subprocess.check_output([sys.executable, "-c", source], env=os.environ | variables)
    shown = " ".join(shown.decode().split())
    assert shown.startswith("['cpu', 'cuda', 'reference'] [ 2 127]")
    assert re.search("CUDA off: (there is no NVIDIA driver|no GPU is visible)", shown)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_work_on_the_cpu_does_not_load_the_driver():
    source = """
        import lowcast
        lowcast.dynamic_quant([1, 2]).dequantize(), lowcast.backends()
        print("libcuda.so" in open("/proc/self/maps").read())
    """
    assert output_of(source) == "False"


def test_a_call_on_the_cpu_takes_no_stream_and_no_gpu_tensor():
    x = normal(4)
    with pytest.raises(ValueError, match=r"^cast: stream is given, but this call runs on the CPU"):
        lowcast.cast(x, "int8", stream=1)
    with pytest.raises(
        ValueError, match=r"^quantize: scale is on cuda:0, but this call runs on the"
    ):
        lowcast.quantize(x, "int8", OnAGpu())
    with pytest.raises(ValueError, match=r"^cast: out is on cuda:0, but this call runs on the CPU"):
        lowcast.cast(x, "int8", out=OnAGpu())
    q = lowcast.dynamic_quant(x)
    assert q.device == "cpu" and q.to("cpu") is q.to(torch.device("cpu")) is q
    with pytest.raises(ValueError, match=r"^to: device must be 'cpu', 'cuda' or .*, not 'mps'"):
        q.to("mps")


def test_every_torch_operator_has_a_cuda_kernel():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("lowcast::")}
    having = torch._C._dispatch_has_kernel_for_dispatch_key
    on_cpu = {name for name in names if having(name, "CPU")}
    assert {"lowcast::cast", "lowcast::int_mm", "lowcast::adaptive_avg_pool2d_backward"} <= on_cpu
    assert {name for name in on_cpu if not having(name, "CUDA")} == set()


@pytest.mark.parametrize("name", CALLS)
def test_tracing_keeps_results_on_the_gpu(name):
    with FakeTensorMode():
        results = CALLS[name](torch.empty(2, 4, 6, 8, device="cuda"))
    results = results if isinstance(results, tuple) else (results,)
    assert {str(result.device) for result in results} == {"cuda:0"}


def test_tracing_refuses_mixed_devices():
    with FakeTensorMode():
        on_cpu, on_gpu = (torch.empty(8, 8, dtype=torch.int8, device=d) for d in ("cpu", "cuda"))
        with pytest.raises(ValueError, match="one device"):
            lt.dequantize(on_cpu, "int8", torch.empty(1, device="cuda"))
        with pytest.raises(ValueError, match="one device"):
            lt.int_mm(on_gpu, on_cpu)


def test_a_traced_graph_holds_its_numbers_on_the_gpu():
    """One tensor on the CPU would keep torch.compile from capturing the graph."""

    class Module(torch.nn.Module):
        def forward(self, x):
            return lt.grouped_quant_max(x, [2, 3], [1, 4], "hifloat8")

    with FakeTensorMode():
        x = torch.empty(4, 8, device="cuda")
    nodes = torch.export.export(Module(), (x,)).graph.nodes
    (call,) = (node for node in nodes if "grouped_quant_max" in str(node.target))
    assert [argument.meta["val"].is_cuda for argument in call.args[:3]] == [True] * 3


FP8 = "float8_e4m3fn"
WITH_NUMBERS = {
    "quantize": (
        lambda x, given: lt.quantize(x, "int8", given[0], given[1], axis=0),
        [(0.5, -128), ([1, 2, 3, 1e-45], [0, 1, 2, 127.0])],
        [(0.0, 0), ([1, 2, -3, 4], 0), (1e-46, 0), (1e39, 0), (math.nan, 0), (1, 128), (1, 0.5)],
    ),
    "quantize to floats": (lambda x, given: lt.quantize(x, FP8, 1, given), [0], [1]),
    "quant_max": (lambda x, given: lt.quant_max(x, given, FP8), [2.0], [math.inf]),
    "grouped_quant_max": (
        lambda x, given: lt.grouped_quant_max(x, given[0], given[1], FP8),
        [([math.inf, 2], [0, 4])],
        [([math.inf, 2], [1, 4]), ([1, 2], [1, 3]), ([1, 2], [5, 4]), ([1, 2], [-1, 4])],
    ),
    "dynamic_quant": (
        lambda x, given: lt.dynamic_quant(
            x.view(2, 4, 4), smooth_scales=[[1] * 4] * 2, group_index=given
        ),
        [[3, 8]],
        [[1, 2], [1.5, 8]],
    ),
    "grouped_scale_cast": (
        lambda x, given: lt.grouped_scale_cast(x, "int8", [[1] * 8] * 2, given),
        [[4, 4]],
        [[4, 5]],
    ),
    "quantized_adaptive_avg_pool2d": (
        lambda x, given: lt.quantized_adaptive_avg_pool2d(lt.cast(x[None], "uint8"), 1, given),
        [255],
        [-1],
    ),
}


@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_tracing_for_a_gpu_refuses_the_numbers_that_the_core_does(name, monkeypatch):
    call, good, bad = WITH_NUMBERS[name]
    with FakeTensorMode():
        on_gpu = torch.empty(4, 8, device="cuda")

    class Module(torch.nn.Module):
        def forward(self, x):
            return call(x, given)

    for given in bad:
        with pytest.raises(ValueError, match=r"^\w+: \w+ ") as by_the_core:
            call(torch.ones(4, 8), given)
        argument = str(by_the_core.value).split()[1]
        with pytest.raises(ValueError, match=f"^{name.split()[0]}: {argument} must"):
            torch.export.export(Module(), (on_gpu,), strict=False)

    # To make a constant on a GPU, torch needs a driver. So both checks run on the CPU instead.
    monkeypatch.setattr(_traced_numbers, "go_unchecked", lambda _: True)
    for given in good:
        call(torch.ones(4, 8), given)


def test_torch_compile_checks_numbers_again_when_they_change(monkeypatch):
    def function(x, scale, zero_point, middle):
        lt.quantize(x, "int8", scale, zero_point)
        return lt.grouped_quant_max(x, [scale, 2], [middle, len(x)], FP8)

    # With no GPU, a tensor on the CPU stands in, and the graph is not run, so the core is silent.
    monkeypatch.setattr(_traced_numbers, "go_unchecked", lambda _: True)
    compiled = torch.compile(function, fullgraph=True, backend=lambda *_: lambda *_: (None, None))
    for numbers in ((0.5, 3.0, 2), (0.25, 4.0, 3), (0.75, 5.0, 4)):
        compiled(torch.ones(4, 8), *numbers)
    for numbers, name in (((-1.0, 5.0, 3), "scale"), ((0.5, 500.0, 3), "zero_point")):
        with pytest.raises(RuntimeError, match=f"quantize: {name} must"):
            compiled(torch.ones(4, 8), *numbers)


def test_the_gpu_benchmark_compiles_its_peers():
    tiny = ("--device", "cpu", "--shape", "128", "256", "--compiler", "aot_eager")
    child = subprocess.run(
        [sys.executable, ROOT / "bench/gpu.py", *tiny], capture_output=True, text=True, check=False
    )
    assert child.returncode == 0, child.stderr
    assert child.stdout.count("x) |") == 5


def test_gpu_check_fails_at_once_with_no_gpu(tmp_path):
    child = subprocess.run(
        [sys.executable, "-S", FOLDER / "gpu_check.py", "--build-dir", tmp_path / "build"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert child.returncode == 1
    assert child.stderr.startswith("gpu-check: there is no GPU: NVIDIA's driver")
    assert not (tmp_path / "build").exists()


def test_gpu_check_runs_every_step_and_names_those_that_fail(gpu_check, capsys):
    def step(name, source, **options):
        return gpu_check.Step(name, (sys.executable, "-c", source), **options)

    refusal = gpu_check.SANITIZER_REFUSAL
    steps = [
        step("a", "print('quiet')"),
        step("b", "exit('========= Invalid __global__ read')", refusal=refusal),
        step("c", "", lacks="a tool"),
        step("d", "print(6 * 7, 'GB/s')", shows_output=True),
        step("e", "exit('========= Error: Device not supported.')", refusal=refusal),
    ]
    names = gpu_check.run_all(steps, None)
    assert names == {"passed": ["a", "d"], "FAILED": ["b", "c"], "skipped": ["e"]}
    assert gpu_check.run(step("f", "import time; time.sleep(60)"), seconds=0.1) == "FAILED"
    shown = capsys.readouterr().out
    assert "quiet" not in shown
    for text in ("Invalid", "c: it needs a tool", "42 GB/s", "not supported", "ran out of time"):
        assert text in shown


def test_gpu_check_runs_one_step_at_a_time(gpu_check, tmp_path):
    source = "import os, sys, time; os.mkdir(sys.argv[1]); time.sleep(0.1); os.rmdir(sys.argv[1])"
    step = gpu_check.Step("alone", (sys.executable, "-c", source, tmp_path / "held"))
    assert gpu_check.run_all([step] * 3, None)["passed"] == ["alone"] * 3


@pytest.mark.parametrize(
    ("capability", "architectures"), [(86, "86-real"), (90, "90-real;80-virtual")]
)
def test_gpu_check_starts_with_the_plain_cases_and_covers_software_fp8(
    gpu_check, monkeypatch, tmp_path, capability, architectures
):
    monkeypatch.setattr(gpu_check.shutil, "which", lambda tool, path=None: tool)
    steps = gpu_check.checks(tmp_path, {capability})
    assert steps[0].command == (tmp_path / "tests/cuda/lowcast_cuda_tests",)
    sanitized = [step.command[0] == "compute-sanitizer" for step in steps]
    assert sanitized == sorted(sanitized) and sum(sanitized) == 4
    assert gpu_check.architectures_for({capability}) == architectures
    assert any("CUDA_FORCE_PTX_JIT=1" in step.command for step in steps) == (capability == 90)
