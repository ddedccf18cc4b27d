"""Times `lowcast quantize` beside a copy and beside llm-compressor, and finds its peak memory.

The figures go in docs/reference/conversion-speed.md. It needs Linux and 15 GB free under build/.
llm-compressor pins its own PyTorch, so it gets an environment of its own, which takes 7 GB more and
is kept.
"""

import argparse
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

import checkpoint_data
import lowcast
import report
from lowcast._files.model_files import open_model
from timing import THREADS

BUILD = Path(__file__).parents[1] / "build"
PAGE = Path(__file__).parents[1] / "docs/guides/checkpoints.md"
_HEADER = "| Work | lowcast | Beside | Its figure | Ratio | Target |\n" + "| --- " * 6 + "|"
_PEER = "llmcompressor==0.15.0"
_PEER_SCHEMES = {"w8a8": "W8A8", "fp8": "FP8_DYNAMIC"}
_MEMORY_LIMIT = 512

# The peak comes from the process itself: the one that `wait` reports includes its parent's.
_PRINT_PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
_OURS = f"""
import sys
from lowcast._cli import main
assert main(sys.argv[1:]) == 0
{_PRINT_PEAK}
"""
_THEIRS = f"""
import sys, time
from llmcompressor import model_free_ptq
source, output, scheme = sys.argv[1:]
start = time.perf_counter()
model_free_ptq(source, output, scheme, ignore=["lm_head", "model.embed_tokens"], device="cpu")
print(time.perf_counter() - start)
{_PRINT_PEAK}
"""


class Run(NamedTuple):
    seconds: float
    peak_mib: float = 0


class Row(NamedTuple):
    work: str
    ours: str
    peer: str = ""
    theirs: str = ""
    ratio: str = ""
    target: str = ""
    met: bool = True

    def __str__(self) -> str:
        return f"| {' | '.join(self[:6])}{'' if self.met else ' **missed**'} |"


def ours(source: Path, scheme: str, output: Path) -> Run:
    """The whole command, from the start of its interpreter. It flushes its output itself."""
    _load_into_cache(source)
    start = time.perf_counter()
    words = _python(Path(sys.executable), _OURS, "quantize", source, output, "--scheme", scheme)
    return Run(time.perf_counter() - start, int(words[-1]) / 1024)


def copy(source: Path, output: Path) -> Run:
    _load_into_cache(source)
    start = time.perf_counter()
    shutil.copytree(source, output)
    _flush(output)
    return Run(time.perf_counter() - start)


def llm_compressor(python: Path, source: Path, scheme: str, output: Path) -> Run:
    """The call and the flush, without the seconds that its imports take."""
    _load_into_cache(source)
    *_, seconds, peak = _python(python, _THEIRS, source, output, _PEER_SCHEMES[scheme])
    start = time.perf_counter()
    _flush(output)
    return Run(float(seconds) + time.perf_counter() - start, int(peak) / 1024)


def against_copy(source: Path, work: Path, turns: int) -> Iterator[Row]:
    contenders = [partial(copy, source), *(partial(ours, source, s) for s in _PEER_SCHEMES)]
    _in_turns(contenders, work, 1)  # The first use of memory and disk is slower for anyone.
    copied, *runs = _in_turns(contenders, work, turns)
    for scheme, run in zip(_PEER_SCHEMES, runs, strict=True):
        ratio = run.seconds / copied.seconds
        times = (f"{run.seconds:.2f} s", "copy and flush", f"{copied.seconds:.2f} s")
        yield Row(_label(scheme, source), *times, f"{ratio:.2f} of it", "1.3 at most", ratio <= 1.3)


def against_llm_compressor(source: Path, work: Path, turns: int) -> Iterator[Row]:
    python = _peer_environment()
    for scheme in _PEER_SCHEMES:
        contenders = [
            partial(ours, source, scheme),
            partial(llm_compressor, python, source, scheme),
        ]
        run, peer = _in_turns(contenders, work, turns, partial(_check_output, source))
        ratio = peer.seconds / run.seconds
        times = (f"{run.seconds:.2f} s", "llm-compressor", f"{peer.seconds:.2f} s")
        yield Row(_label(scheme, source), *times, f"{ratio:.1f}x faster", "5x", ratio >= 5)
        peaks = (f"{run.peak_mib:.0f} MiB", "llm-compressor", f"{peer.peak_mib:.0f} MiB")
        yield Row(f"peak memory, {_label(scheme, source)}", *peaks)


def memory(source: Path, work: Path, turns: int) -> Iterator[Row]:
    def peak(model: Path, scheme: str, remark: str = "") -> tuple[Row, float]:
        (run,) = _in_turns([partial(ours, model, scheme)], work, turns)
        label, target = f"peak memory, {_label(scheme, model)}{remark}", f"{_MEMORY_LIMIT} MiB"
        met = run.peak_mib < _MEMORY_LIMIT
        return Row(label, f"{run.peak_mib:.0f} MiB", target=target, met=met), run.peak_mib

    checkpoint_data.llama(work / "tenth", layers=1, vocabulary=512)
    for scheme in ("w8a8", "fp8", "fp8-block", "w4a16", "mxfp8", "mxfp4"):
        (row, whole), (_, tenth) = peak(source, scheme), peak(work / "tenth", scheme)
        yield row._replace(
            peer="a tenth of the size",
            theirs=f"{tenth:.0f} MiB",
            ratio=f"{whole / tenth:.2f} of it",
        )
    checkpoint_data.transposed_experts(work / "experts", experts=10)
    yield peak(work / "experts", "w8a8", " of transposed experts, 2.2 GiB in one tensor")[0]


def _in_turns(
    contenders: Sequence[Callable[[Path], Run]],
    work: Path,
    turns: int,
    check: Callable[[Path], None] | None = None,
) -> list[Run]:
    """Each contender's median time and greatest peak."""
    runs: list[list[Run]] = [[] for _ in contenders]
    for _ in range(turns):
        for contender, results in zip(contenders, runs, strict=True):
            results.append(contender(work / "output"))
            if check:
                check(work / "output")
            shutil.rmtree(work / "output")
            _flush(work, recursive=False)  # Or the next contender would pay for the deletion.
    return [
        Run(statistics.median(run.seconds for run in results), max(run.peak_mib for run in results))
        for results in runs
    ]


def _check_output(source: Path, output: Path) -> None:
    """Both sides did the work. Their codes differ, since their rules for the scale do."""
    before, after = ({t.name: t for t in open_model(str(f)).tensors} for f in (source, output))
    for name in (name for name in before if name.endswith("_proj.weight")):
        assert after[name].dtype.itemsize == 1, name
        tensors = (before[name], after[name], after[f"{name}_scale"])
        weight, codes, scale = (tensor.read_rows(0, 8).astype(np.float32) for tensor in tensors)
        assert np.linalg.norm(codes * scale - weight) < 0.04 * np.linalg.norm(weight), name


def _peer_environment() -> Path:
    folder = BUILD / "llmcompressor"
    python, stamp = folder / "bin/python", folder / ".installed"
    if not stamp.exists() or stamp.read_text().strip() != _PEER:
        print(f"Installing {_PEER} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", _PEER], check=True)
        stamp.write_text(_PEER)
    return python


def _python(python: Path, script: str, *arguments: str | Path) -> list[str]:
    process = subprocess.run(
        [python, "-c", script, *arguments], capture_output=True, text=True, check=False
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    return process.stdout.split()


def _load_into_cache(folder: Path) -> None:
    """Some systems evict idle pages, and the next contender alone would pay for that."""
    for path in folder.iterdir():
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def _flush(folder: Path, *, recursive: bool = True) -> None:
    for path in (*(folder.iterdir() if recursive else ()), folder):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def _label(scheme: str, source: Path) -> str:
    return f"{scheme}, {sum(file.stat().st_size for file in source.iterdir()) / 2**30:.1f} GiB"


CASES = {"copy": against_copy, "memory": memory, "llm-compressor": against_llm_compressor}


def machine() -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{processor[0] if processor else platform.machine()}, {THREADS} cores on "
        f"{lowcast.active_target()}, {memory:.0f} GiB of memory. lowcast {lowcast.__version__}, "
        f"ml_dtypes {ml_dtypes.__version__}, llm-compressor {_PEER.partition('==')[2]}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--turns", type=int, default=3, help="for each contender")
    arguments = parser.parse_args()

    # Children inherit both.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    os.environ |= {"LOWCAST_NUM_THREADS": str(THREADS), "OMP_NUM_THREADS": str(THREADS)}
    print(f"\nCheckpoints: {machine()}")
    report.put_on_page("machine", machine(), PAGE)
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="checkpoints-", dir=BUILD) as folder:
        source = Path(folder, "source")
        checkpoint_data.llama(source, layers=9, vocabulary=32000)
        for name in arguments.only:
            lines = [_HEADER]
            print(f"\n{_HEADER}")
            for row in CASES[name](source, Path(folder), arguments.turns):
                lines.append(str(row))
                print(row, flush=True)
            lines.append(f"\nTurns for each contender: {arguments.turns}.")
            report.put_on_page(name, "\n".join(lines), PAGE)


if __name__ == "__main__":
    main()
