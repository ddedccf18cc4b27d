"""The installed CMake package, as the example project and docs/guides/cpp.md use it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import lowcast

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples" / "cpp"
TOOLS = Path(sys.executable).parent


def run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def manual_blocks(language: str) -> list[str]:
    page = (ROOT / "docs/guides/cpp.md").read_text()
    blocks = re.findall(rf"^```{language}\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    assert blocks, f"docs/guides/cpp.md has no {language} block"
    return blocks


def unindented(text: str) -> str:
    return "".join(f"\n{line.strip()}" for line in text.splitlines()) + "\n"


@pytest.fixture(scope="module")
def build(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("example")
    run(
        TOOLS / "cmake",
        f"-S{EXAMPLE}",
        f"-B{folder}",
        "-GNinja",
        f"-DCMAKE_MAKE_PROGRAM={TOOLS / 'ninja'}",
        f"-DCMAKE_PREFIX_PATH={lowcast.cmake_prefix_path()}",
        # Otherwise the compiler would keep quiet about warnings in the installed headers.
        "-DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON",
        "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Wpedantic -Werror",
    )
    run(TOOLS / "cmake", "--build", folder)
    return folder


def test_the_example_finds_the_copy_inside_the_python_package(build: Path) -> None:
    found = re.search(r"^lowcast_DIR:PATH=(.*)$", (build / "CMakeCache.txt").read_text(), re.M)
    assert found is not None
    assert Path(found[1]).resolve().is_relative_to(Path(lowcast.cmake_prefix_path()).resolve())


def test_the_example_prints_what_the_manual_shows(build: Path) -> None:
    assert run(build / "quantize_rows") == "".join(manual_blocks("text"))


def test_the_example_runs_on_its_own_executor(build: Path) -> None:
    # 0.5 * 128 = 2^6, whose e4m3fn exponent field is 6 + 7.
    assert run(build / "own_context") == f"amax: 3\nfirst code: {(6 + 7) << 3:#x}\n"


@pytest.mark.parametrize(("language", "files"), [("cpp", "*.cc"), ("cmake", "CMakeLists.txt")])
def test_the_manual_quotes_the_example(language: str, files: str) -> None:
    sources = [unindented(path.read_text()) for path in EXAMPLE.glob(files)]
    for block in manual_blocks(language):
        assert any(unindented(block) in source for source in sources), block
