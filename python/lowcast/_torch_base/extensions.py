"""Compiles the PyTorch extensions against the installed torch, and caches them.

``torch.utils.cpp_extension`` would need ninja and setuptools, and waits for ever on the lock file
of a build that was killed.
"""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import filelock

import lowcast

try:
    import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "this part of lowcast needs PyTorch 2.10 or later: pip install torch", name="torch"
    ) from None

if torch.__version__ < (2, 10):
    raise ImportError(f"this part of lowcast needs PyTorch 2.10 or later, not {torch.__version__}")

_CORE = Path(lowcast.cmake_prefix_path())
_SOURCES = _CORE / "adapters" / "torch"
_TORCH = Path(torch.__file__).parent
# The extensions hold no arithmetic, so more optimization would only lengthen the wait.
_FLAGS = ["-std=c++20", "-O1", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
_TORCH_LIBRARIES = ["-lc10", "-ltorch_cpu"]
if torch.version.cuda is not None:
    _FLAGS.append("-DLOWCAST_TORCH_HAS_CUDA")
    _TORCH_LIBRARIES.append("-ltorch_cuda")
_INCLUDES = (
    *("-I", _CORE / "include"),
    *("-isystem", _TORCH / "include"),
    *("-idirafter", Path(sys.base_prefix, "include")),  # Where conda keeps torch's headers.
)
# Each compiler takes about 1 GiB.
_MAX_JOBS = 4


def names() -> list[str]:
    """The names that ``build`` and ``load`` take."""
    return sorted({source.parent.name for source in _SOURCES.glob("*/*.cc")})


@functools.cache
def load(name: str) -> Path:
    """Builds an extension if need be, loads it into this process, and returns its path."""
    library = build(name)
    torch.ops.load_library(library)
    return library


def build(name: str) -> Path:
    """The extension's shared library, compiled now unless it is in the cache."""
    sources = sorted((_SOURCES / name).glob("*.cc"))
    if not sources:
        raise ImportError(f"this installation of lowcast has no sources in {_SOURCES / name}")
    headers = sorted([*(_SOURCES / name).glob("*.h"), *(_CORE / "include" / "lowcast").glob("*.h")])
    folder = _cache_folder() / name
    library = folder / f"lowcast_{name}-{_digest([*sources, *headers])}.so"
    if library.exists():
        return library
    with _locked(folder):
        if not library.exists():
            _say(f"compiling the '{name}' extension for torch {torch.__version__}, once")
            start = time.monotonic()
            _compile_and_link(sources, headers, library)
            _say(f"built {str(library)!r} in {time.monotonic() - start:.0f} s")
    return library


def _cache_folder() -> Path:
    root = os.environ.get("LOWCAST_CACHE_DIR") or (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lowcast"
    )
    return Path(root).absolute() / f"torch-{torch.__version__}-{sysconfig.get_config_var('SOABI')}"


def _digest(files: Iterable[Path]) -> str:
    inputs = (_FLAGS, torch.version.git_version, [(file.name, file.read_bytes()) for file in files])
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system releases this lock however its holder ends."""
    lock = filelock.FileLock(folder / "lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            _say(f"waiting for another process to compile the '{folder.name}' extension")
            held = lock.acquire()
    except OSError as error:
        raise ImportError(
            f"lowcast cannot write to its cache, {folder}: {error.strerror}. "
            "Name another folder with LOWCAST_CACHE_DIR"
        ) from None
    with held:
        yield


def _compile_and_link(sources: list[Path], headers: list[Path], library: Path) -> None:
    folder = library.parent
    for abandoned in folder.glob("partial-*"):
        shutil.rmtree(abandoned, ignore_errors=True)

    # A folder of its own, since the compiler of a killed build may still be writing.
    with tempfile.TemporaryDirectory(prefix="partial-", dir=folder) as partial:

        def produce(output: Path, *arguments: str | Path) -> Path:
            if not output.exists():
                unfinished = Path(partial, output.name)
                _run_compiler(*arguments, "-o", unfinished)
                unfinished.replace(output)
            return output

        def compile_one(source: Path) -> Path:
            output = folder / f"{source.stem}-{_digest([source, *headers])}.o"
            return produce(output, *_FLAGS, *_INCLUDES, "-c", source)

        with ThreadPoolExecutor(min(_MAX_JOBS, os.cpu_count() or 1)) as pool:
            objects = list(pool.map(compile_one, sources))
        # These are loaded before the extension is, so it records no path to them.
        libraries = ("-L", _CORE / "lib", "-llowcast", "-L", _TORCH / "lib")
        produce(library, "-shared", *objects, *libraries, *_TORCH_LIBRARIES)


def _run_compiler(*arguments: str | Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(compiler[0]) is None:
        raise ImportError(
            f"lowcast needs a C++20 compiler to build its PyTorch extension, and {compiler[0]!r} "
            "was not found. Install g++ or clang++, or name one with CXX"
        )
    command = [*compiler, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    print(result.stdout + result.stderr, end="", file=sys.stderr)
    if result.returncode != 0:
        raise ImportError(
            f"lowcast could not build its PyTorch extension: see the compiler's messages above. "
            f"This ended with status {result.returncode}: {shlex.join(command)}"
        )


def _say(message: str) -> None:
    print(f"lowcast: {message}", file=sys.stderr, flush=True)
