"""Compiling and caching the extensions. A one-line extension stands in for the real ones."""

import contextlib
import ctypes
import fcntl
import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lowcast import _cli
from lowcast._torch_base import extensions
from support import run_python


@pytest.fixture
def sources(tmp_path, monkeypatch):
    folder = tmp_path / "my sources" / "tiny"
    folder.mkdir(parents=True)
    (folder / "answer.h").write_text("#define ANSWER 42\n")
    (folder / "answer.cc").write_text(
        '#include "answer.h"\n'
        'extern "C" [[gnu::visibility("default")]] int answer() { return ANSWER; }\n'
    )
    monkeypatch.setattr(extensions, "_SOURCES", folder.parent)
    monkeypatch.setenv("LOWCAST_CACHE_DIR", str(tmp_path / "my cache"))
    return folder


def answer():
    return ctypes.CDLL(extensions.build("tiny")).answer()


def test_it_says_what_it_does_and_builds_once(sources, capsys, monkeypatch):
    assert answer() == 42
    output, errors = capsys.readouterr()
    assert output == ""
    assert f"compiling the 'tiny' extension for torch {torch.__version__}" in errors
    monkeypatch.setenv("CXX", "false")
    assert answer() == 42
    assert capsys.readouterr().err == ""


def test_other_sources_or_another_torch_get_another_build(sources, monkeypatch):
    assert answer() == 42
    (sources / "answer.h").write_text("#define ANSWER 43\n")
    assert answer() == 43
    library = extensions.build("tiny")
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    assert extensions.build("tiny") != library


def test_builders_that_start_together_compile_once(sources, capsys):
    # Each opens the lock for itself, so threads contend for it as processes do.
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda _: answer(), range(4))] == [42] * 4
    assert capsys.readouterr().err.count("compiling") == 1


def test_a_killed_build_does_not_hold_up_the_next(sources, tmp_path):
    # A compiler that writes half of its output, says so, and hangs.
    started = tmp_path / "started"
    os.mkfifo(started)
    script = (
        f'for last; do :; done; echo half > "$last"; echo > {shlex.quote(str(started))}; sleep 300'
    )
    source = (
        "import pathlib, sys; from lowcast._torch_base import extensions; "
        "extensions._SOURCES = pathlib.Path(sys.argv[1]); extensions.build('tiny')"
    )
    builder = subprocess.Popen(
        [sys.executable, "-c", source, sources.parent],
        env=os.environ | {"CXX": shlex.join(["sh", "-c", script])},
        start_new_session=True,
    )
    folder = extensions._cache_folder() / "tiny"
    try:
        started.read_text()
        with (folder / "lock").open() as lock, pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        builder.kill()
        builder.wait()
        assert answer() == 42
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(builder.pid, signal.SIGKILL)
    assert not [*folder.glob("partial-*")]


def test_the_command_builds_every_extension(sources, capsys):
    other = sources.with_name("other")
    other.mkdir()
    (other / "empty.cc").touch()
    assert _cli.main(["build-torch"]) == 0
    printed = capsys.readouterr().out.splitlines()
    assert printed == [str(extensions.build(name)) for name in ("other", "tiny")]


def test_no_compiler(sources, capsys, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert _cli.main(["build-torch"]) == 1
    assert "needs a C++20 compiler" in capsys.readouterr().err


def test_a_failed_build_shows_the_compilers_messages_and_is_not_cached(sources, capsys):
    (sources / "answer.h").write_text("#error out of answers\n")
    for _ in range(2):
        with pytest.raises(ImportError, match="could not build"):
            answer()
        assert "out of answers" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written(sources, monkeypatch):
    monkeypatch.setenv("LOWCAST_CACHE_DIR", str(sources / "answer.h"))
    with pytest.raises(ImportError, match="Name another folder with LOWCAST_CACHE_DIR"):
        answer()


@pytest.mark.parametrize(
    ("prelude", "message"),
    [
        ("import sys; sys.modules['torch'] = None", "2.10 or later: pip install torch"),
        ("import torch; torch.__version__ = type(torch.__version__)('2.9.1')", "later, not 2.9.1"),
    ],
)
def test_a_missing_or_old_torch(prelude, message):
    process = run_python(f"{prelude}; import lowcast.torch")
    assert message in process.stderr.splitlines()[-1]
