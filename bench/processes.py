"""Runs a contender in a process of its own, and finds its time and its peak memory."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

BUILD = Path(__file__).parents[1] / "build"
PEER_VERSION = Path(__file__).with_name("peer_requirements.txt").read_text().split("==")[1].strip()

# The peak comes from the process itself: the one that `wait` reports includes its parent's.
_PRINT_PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
_COMMAND = """
import sys
from lowcast._cli import main
assert main(sys.argv[1:]) == 0
"""


class Run(NamedTuple):
    seconds: float
    peak_mib: float = 0
    printed: str = ""
    cpu_seconds: float = 0


def use_threads(count: int) -> None:
    """For every process that is started from now on."""
    os.environ |= dict.fromkeys(("LOWCAST_NUM_THREADS", "OMP_NUM_THREADS"), str(count))


def lowcast(*arguments: object) -> Run:
    """The whole command, from the start of its interpreter."""
    return python(_COMMAND, *arguments)


def python(script: str, *arguments: object) -> Run:
    return _measure(Path(sys.executable), script, arguments)


def peer(script: str, *arguments: object) -> Run:
    """The text of a script, in llm-compressor's environment."""
    folder = BUILD / "llmcompressor"
    if not (folder / ".ready").exists():
        raise SystemExit("llm-compressor is not installed; run `make build/llmcompressor/.ready`")
    return _measure(folder / "bin/python", script, arguments)


def _measure(python: Path, script: str, arguments: tuple[object, ...]) -> Run:
    command = [str(python), "-c", f"{script}\n{_PRINT_PEAK}", *map(str, arguments)]
    start, cpu_start = time.perf_counter(), _cpu_seconds()
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    seconds = time.perf_counter() - start
    if process.returncode:
        raise RuntimeError(process.stderr)
    printed, _, peak = process.stdout.rstrip().rpartition("\n")
    return Run(seconds, int(peak) / 1024, printed, _cpu_seconds() - cpu_start)


def _cpu_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system
