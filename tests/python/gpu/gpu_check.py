"""Builds lowcast for this machine's GPU, checks it there, and prints the benchmark.

It installs nothing and uses no network. All that it writes is under the build folder.
"""

import argparse
import ctypes
import importlib.util
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
SANITIZERS = ("memcheck", "racecheck", "initcheck", "synccheck")
# What compute-sanitizer says, before any kernel runs, where it cannot reach the GPU's debugger.
SANITIZER_REFUSAL = (
    r"^=+ Error: ((?:Device not supported|Failed to initialize|GPU debugging features).*)"
)
FIRST_WITH_FP8 = 89
PASSED, FAILED, SKIPPED = "passed", "FAILED", "skipped"
# A kernel that hangs must not keep the other steps' results from being printed.
STEP_SECONDS = 240
# An editable install's import hook would come before PYTHONPATH.
SITECUSTOMIZE = """import sys

sys.meta_path[:] = [hook for hook in sys.meta_path if "lowcast" not in type(hook).__module__]
"""


@dataclass(frozen=True)
class Step:
    name: str
    command: tuple
    lacks: str = ""
    """What it needs and this machine does not have. Such a step fails."""
    shows_output: bool = False
    refusal: str = ""
    """A pattern for its tool's refusal to run here, which is no fault of lowcast's."""


def why_no_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "NVIDIA's driver is not installed"
    count = ctypes.c_int()
    if error := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return f"NVIDIA's driver gives error {error}"
    return None if count.value else "NVIDIA's driver lists none"


def compute_capabilities():
    """Such as {90}."""
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))

    def attribute(number, device):
        value = ctypes.c_int()
        if error := driver.cuDeviceGetAttribute(ctypes.byref(value), number, device):
            sys.exit(f"gpu-check: NVIDIA's driver gives error {error}")
        return value.value

    major, minor = 75, 76  # The numbers of these attributes.
    return {10 * attribute(major, gpu) + attribute(minor, gpu) for gpu in range(count.value)}


def missing_modules(*names):
    return [name for name in names if importlib.util.find_spec(name) is None]


def build(folder, architectures):
    """Leaves the Python package in `folder/site`, laid out as a wheel has it."""
    import nanobind

    settings = {
        "LOWCAST_CUDA": "ON",
        "LOWCAST_USE_HIGHWAY": "OFF",
        "LOWCAST_BUILD_PYTHON": "ON",
        "LOWCAST_BUILD_ONNX": "OFF",
        "CMAKE_CUDA_ARCHITECTURES": architectures,
        "CMAKE_INSTALL_LIBDIR": "lib",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    package = folder / "site" / "lowcast"
    shutil.rmtree(package, ignore_errors=True)
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    for arguments in (
        ("-S", ROOT, "-B", folder, "-G", "Ninja", "--log-level=WARNING", *definitions),
        ("--build", folder, "--target", "all", "lowcast_cuda_tests", "--", "--quiet"),
        ("--install", folder, "--prefix", package),
    ):
        if run(Step(f"cmake {arguments[0]}", ("cmake", *arguments)), seconds=None) == FAILED:
            sys.exit("gpu-check: FAILED to build")
    shutil.copytree(ROOT / "python" / "lowcast", package, dirs_exist_ok=True)
    (package.parent / "sitecustomize.py").write_text(SITECUSTOMIZE)


def environment(folder):
    paths = (folder / "site", HERE.parent / "common", HERE, os.environ.get("PYTHONPATH"))
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "LOWCAST_CACHE_DIR": str(folder / "cache"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
    }


def python_step(name, *arguments):
    # lowcast itself imports these.
    lacks = " and ".join(missing_modules("numpy", "ml_dtypes"))
    return Step(name, (sys.executable, "-u", *arguments), lacks)


def architectures_for(capabilities):
    """A GPU that converts to FP8 in hardware also gets the code for those that cannot, as PTX."""
    real = [f"{capability}-real" for capability in sorted(capabilities)]
    return ";".join([*real, "80-virtual"] if max(capabilities) >= FIRST_WITH_FP8 else real)


def checks(folder, capabilities):
    """The most telling come first, so that a run that is cut short has still said the most."""
    program = folder / "tests" / "cuda" / "lowcast_cuda_tests"
    beside_nvcc = Path(shutil.which("nvcc")).resolve().parent
    sanitizer = shutil.which("compute-sanitizer", path=beside_nvcc) or shutil.which(
        "compute-sanitizer"
    )
    # The driver then ignores the machine code, and compiles the PTX for sm_80.
    without_fp8 = Step("C++ without hardware FP8", ("env", "CUDA_FORCE_PTX_JIT=1", program))
    return [
        Step("C++ against the reference", (program,)),
        python_step("Python and torch, streams and graphs", "-m", "unittest", "gpu_cases"),
        *([without_fp8] if max(capabilities) >= FIRST_WITH_FP8 else []),
        replace(python_step("benchmark", ROOT / "bench" / "gpu.py"), shows_output=True),
        *(
            Step(
                f"compute-sanitizer {tool}",
                (sanitizer, "--error-exitcode", "1", "--tool", tool, program, "--quick"),
                "" if sanitizer else "compute-sanitizer",
                refusal=SANITIZER_REFUSAL,
            )
            for tool in SANITIZERS
        ),
    ]


def output_and_fault(command, env, seconds):
    # In a session of its own, so that a sanitizer's child ends with it and leaves the GPU.
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as child:
        try:
            output, _ = child.communicate(timeout=seconds)
            return output, child.returncode and f"exit status {child.returncode}"
        except BaseException as error:
            os.killpg(child.pid, signal.SIGKILL)
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            return error.stdout or b"", "it ran out of time"


def run(step, env=None, *, seconds=STEP_SECONDS):
    """Says how the step went, with its output if it failed. Returns PASSED, FAILED or SKIPPED."""
    if step.lacks:
        print(f"{FAILED}  {step.name}: it needs {step.lacks}", flush=True)
        return FAILED
    command, start = [*map(str, step.command)], time.monotonic()
    output, fault = output_and_fault(command, env, seconds)
    text = output.decode(errors="replace")
    if step.refusal and (refusal := re.search(step.refusal, text, re.MULTILINE)):
        print(f"{SKIPPED}  {step.name}: it refuses this machine: {refusal[1]}", flush=True)
        return SKIPPED
    verdict = FAILED if fault else PASSED
    report = f"{verdict}  {step.name} ({time.monotonic() - start:.0f} s)"
    if fault:
        report += f": {fault}\n{shlex.join(command)}"
    if fault or step.shows_output:
        report += "\n" + text
    print(report, flush=True)
    return verdict


def run_all(steps, env):
    """One at a time, so that each has the GPU to itself. Returns the names under each verdict."""
    names = {PASSED: [], FAILED: [], SKIPPED: []}
    for step in steps:
        names[run(step, env)].append(step.name)
    return names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build" / "gpu")
    parser.add_argument(
        "--build-only",
        type=int,
        metavar="ARCHITECTURE",
        help="build for one such as 90; needs no GPU",
    )
    arguments = parser.parse_args()
    folder, start = arguments.build_dir.resolve(), time.monotonic()

    if not arguments.build_only and (reason := why_no_gpu()):
        sys.exit(f"gpu-check: there is no GPU: {reason}")
    tools = [tool for tool in ("nvcc", "cmake", "ninja") if shutil.which(tool) is None]
    if missing := tools + missing_modules("torch", "nanobind"):
        sys.exit(f"gpu-check: cannot find {', '.join(missing)}; name another Python with PYTHON=")

    print(f"gpu-check: building in {folder}", flush=True)
    capabilities = {arguments.build_only} if arguments.build_only else compute_capabilities()
    build(folder, architectures_for(capabilities))
    env = environment(folder)
    if arguments.build_only:
        step = python_step("the torch extension", "-c", "import lowcast.torch")
        names = {run(step, env, seconds=None): [step.name]}
    else:
        names = run_all(checks(folder, capabilities), env)
    took = f"in {time.monotonic() - start:.0f} s"
    if skipped := names.get(SKIPPED):
        print(f"gpu-check: skipped: {'; '.join(skipped)}")
    if failed := names.get(FAILED):
        sys.exit(f"gpu-check: FAILED {took}: {'; '.join(failed)}")
    print(f"gpu-check: {'built' if arguments.build_only else 'passed'} {took}")


if __name__ == "__main__":
    main()
