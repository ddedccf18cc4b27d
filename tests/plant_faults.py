"""Plants faults in a copy of the core, one at a time, and fails if the C++ tests miss any."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

# The fault, its file under src, the right text and the wrong one.
FAULTS = [
    (
        "an FP4 tie that rounds to even, not away from zero",
        "cpu/simd/minifloat-inl.h",
        "hn::Min(magnitude, hn::Set(kI32, 1))",
        "hn::Min(magnitude, hn::Set(kI32, 0))",
    ),
    (
        "a tail left out of a row's range",
        "cpu/simd/range.cc",
        "load_keys<kType, kMagnitudes>(x, n - kLanes)",
        "load_keys<kType, kMagnitudes>(x, 0)",
    ),
    (
        "the scale of the group in which a thread's share began",
        "cpu/quant_max.cc",
        "task.scale[group]",
        "task.scale[at == span.begin ? group : group - 1]",
    ),
    (
        "the last row of an expert given the next one's smoothing",
        "cpu/smoothed_input.cc",
        "task_.expert_of(row)",
        "task_.expert_of(std::min(row + 1, task_.rows - 1))",
    ),
    (
        "a product with the reciprocal in place of a quotient",
        "cpu/dynamic_quant.cc",
        "{.scale = {affine.divisor()}, .divide = true}",
        "{.scale = {1 / affine.divisor()}, .divide = false}",
    ),
    (
        "a quotient that is left uncorrected",
        "cpu/simd/encode_row-inl.h",
        "hn::MulSub(estimate, divisor, x), inverse",
        "hn::Sub(divisor, divisor), inverse",
    ),
    (
        "a denormal quotient rounded to the wrong side of a tie",
        "cpu/simd/denormals.cc",
        "divide ? snapped(product) : product",
        "divide ? product : product",
    ),
    (
        "a pair of codes that saturates left in its token",
        "cpu/matmul/tokens.cc",
        "(0x8000 - 385)",
        "(0x8000 - 386)",
    ),
    (
        "the scales of padded rows stored in the wrong place",
        "cpu/block_quant.cc",
        "task.scale + some.begin * padded.blocks_across()",
        "task.scale + some.begin",
    ),
    (
        "NVFP4's scales moved to the common global scale though they become denormal",
        "cpu/nvfp4_quant.cc",
        "least - drop < binade",
        "least - drop < 1",
    ),
    (
        "a band measured only as far down as the shorter one before it",
        "cpu/block_quant.cc",
        "std::max(unit.rows, next.rows)",
        "unit.rows",
    ),
    (
        "a scale that is not quite a power of two added to the exponents",
        "cpu/simd/decode.cc",
        "63 << kFractionBits",
        "(64 << kFractionBits) - 1",
    ),
]


def first_failure(folder: Path) -> str | None:
    """Builds and runs the tests, and returns the name of the first that fails."""
    subprocess.run(["cmake", "--build", folder, "--target", "lowcast_tests"], check=True)
    program = folder / "tests" / "cpp" / "lowcast_tests"
    run = subprocess.run([program, "--gtest_fail_fast"], capture_output=True, check=False)
    if run.returncode == 0:
        return None
    # The tests after a failure are listed as run, though they are skipped. A crash ends the list.
    until_failure = run.stdout.partition(b"[  FAILED  ]")[0]
    return re.findall(rb"RUN +\] (.*)", until_failure)[-1].decode()


def main(folder: Path) -> int:
    copy, build = folder / "source", folder / "build"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build"))
    options = ("-GNinja", "-DLOWCAST_BUILD_TESTS=ON", "-DLOWCAST_CUDA=OFF")
    subprocess.run(["cmake", copy, "-B", build, *options], check=True)
    if failure := first_failure(build):
        sys.exit(f"{failure} fails with no fault planted")

    caught = {}
    for fault, name, right, wrong in FAULTS:
        path = copy / "src" / name
        text = path.read_text()
        if text.count(right) != 1:
            sys.exit(f"src/{name} must hold `{right}` exactly once")
        path.write_text(text.replace(right, wrong))
        caught[fault] = first_failure(build)
        path.write_text(text)
    for fault, test in caught.items():
        print(f"{f'caught by {test}' if test else 'MISSED'}: {fault}")
    return 0 if all(caught.values()) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
