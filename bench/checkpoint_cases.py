"""Times `lowcast quantize` beside a copy and beside llm-compressor, and finds its peak memory.

The figures go in docs/reference/conversion-speed.md. It needs Linux and 15 GB free under build/.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import checkpoint_data
import lowcast
import processes
import report
from lowcast._files.model_files import open_model
from processes import BUILD, Run
from report import Row
from timing import THREADS

PAGE = Path(__file__).parents[1] / "docs/reference/conversion-speed.md"
_PEER_SCHEMES = {"w8a8": "W8A8", "fp8": "FP8_DYNAMIC"}
# Each is what follows --scheme. NVFP4 reads the weights twice, and searches its scales.
_PACKED = ("w8a16", "w4a16 --asymmetric", "nvfp4a16", "w4a16 --layers self_attn=fp8")
_BESIDE_A_COPY = (*_PEER_SCHEMES, *_PACKED)
_THEIRS = """
import sys, time
from llmcompressor import model_free_ptq
source, output, scheme = sys.argv[1:]
start = time.perf_counter()
model_free_ptq(source, output, scheme, ignore=["lm_head", "model.embed_tokens"], device="cpu")
print(time.perf_counter() - start)
"""


def ours(source: Path, scheme: str, output: Path) -> Run:
    """The command flushes its output itself."""
    _load_into_cache(source)
    return processes.lowcast("quantize", source, output, "--scheme", *scheme.split())


def copy(source: Path, output: Path) -> Run:
    _load_into_cache(source)
    start = time.perf_counter()
    shutil.copytree(source, output)
    _flush(output)
    return Run(time.perf_counter() - start)


def llm_compressor(source: Path, scheme: str, output: Path) -> Run:
    """The call and the flush, without the seconds that its imports take."""
    _load_into_cache(source)
    run = processes.peer(_THEIRS, source, output, _PEER_SCHEMES[scheme])
    start = time.perf_counter()
    _flush(output)
    return Run(float(run.printed.split()[-1]) + time.perf_counter() - start, run.peak_mib)


def against_copy(source: Path, work: Path, turns: int) -> Iterator[Row]:
    contenders = [partial(copy, source), *(partial(ours, source, s) for s in _BESIDE_A_COPY)]
    _in_turns(contenders, work, 1)  # The first use of memory and disk is slower for anyone.
    copied, *runs = _in_turns(contenders, work, turns)
    yield "Conversion", "lowcast, s", "Copy and flush, s", "Share of the copy's time"
    for scheme, run in zip(_BESIDE_A_COPY, runs, strict=True):
        times = (f"{run.seconds:.2f}", f"{copied.seconds:.2f}")
        yield _label(scheme, source), *times, f"{run.seconds / copied.seconds:.0%}"


def against_llm_compressor(source: Path, work: Path, turns: int) -> Iterator[Row]:
    """lowcast's own time and memory are in the other tables, so this one has only the ratio."""
    yield "Conversion", "llm-compressor's time over lowcast's", "llm-compressor's peak, MiB"
    for scheme in _PEER_SCHEMES:
        contenders = [partial(ours, source, scheme), partial(llm_compressor, source, scheme)]
        run, peer = _in_turns(contenders, work, turns, partial(_check_output, source))
        yield _label(scheme, source), f"{peer.seconds / run.seconds:.1f}x", f"{peer.peak_mib:.0f}"


def memory(source: Path, work: Path, turns: int) -> Iterator[Row]:
    def peak(model: Path, scheme: str) -> str:
        (run,) = _in_turns([partial(ours, model, scheme)], work, turns)
        return f"{run.peak_mib:.0f}"

    yield "Conversion", "Peak, MiB", "Peak for a model of a tenth the size, MiB"
    checkpoint_data.llama(work / "tenth", layers=1, vocabulary=512)
    for scheme in ("w8a8", "fp8", "fp8-block", "w4a16", "mxfp8", "mxfp4", *_PACKED):
        yield _label(scheme, source), peak(source, scheme), peak(work / "tenth", scheme)
    experts = work / "experts"
    checkpoint_data.transposed_experts(experts, experts=10)
    label = f"{_label('w8a8', experts)} of transposed experts, 2.2 GiB in one tensor"
    yield label, peak(experts, "w8a8"), ""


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
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return (
        f"{report.processor()}, {THREADS} cores on "
        f"{lowcast.active_target()}, {memory:.0f} GiB of memory. lowcast {lowcast.__version__}, "
        f"ml_dtypes {ml_dtypes.__version__}, llm-compressor {processes.PEER_VERSION}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--turns", type=int, default=3, help="for each contender")
    arguments = parser.parse_args()

    # Children inherit both.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    processes.use_threads(THREADS)
    print(f"\nCheckpoints: {machine()}")
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="checkpoints-", dir=BUILD) as folder:
        source = Path(folder, "source")
        checkpoint_data.llama(source, layers=9, vocabulary=32000)
        for name in arguments.only:
            header, *rows = CASES[name](source, Path(folder), arguments.turns)
            text = f"{report.table(header, rows)}\n\nTurns for each contender: {arguments.turns}."
            print(f"\n{text}", flush=True)
            report.put_on_page(name, f"{machine()}\n\n{text}", PAGE)


if __name__ == "__main__":
    main()
