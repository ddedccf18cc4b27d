"""Runs the examples of the README and the manual: each page from top to bottom."""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import lowcast
from lowcast import _cli
from lowcast._files import hub

ROOT = Path(__file__).parents[3]
BLOCK = re.compile(r"^ *```(\w+)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?lowcast ((?:.*\\\n)*.*)\n((?:(?!\$ |lowcast ).*\n)*)", re.MULTILINE)
TEXT_MAKER = re.compile(r'^python -c "(.*)" > (\S+)$', re.MULTILINE)

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
WALKTHROUGHS = [ROOT / "README.md", ROOT / "docs/guides/tutorial.md"]
GPU_PAGE = ROOT / "docs/guides/cuda.md"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The fitted weights, and so the words around it, differ a little between processors.
ANSWER = "Paris"


def examples(page):
    """Each Python block, padded so that a traceback gives its line on the page."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
        for block in BLOCK.finditer(text)
        if block[1] == "python"
    ]


def commands(page):
    """The arguments of each `lowcast` command, and the lines of output that the page shows."""
    return [
        (
            shlex.split(arguments.replace("\\\n", " "), comments=True),
            output.splitlines() if language == "console" else [],
        )
        for language, block in BLOCK.findall(page.read_text(encoding="utf-8"))
        if language in ("sh", "console")
        for arguments, output in COMMAND.findall(block)
    ]


def run_examples(page):
    namespace = {"__name__": "__main__"}
    for source in examples(page):
        exec(compile(source, str(page), "exec"), namespace)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch, restored_settings):
    monkeypatch.chdir(tmp_path)


def test_the_examples_and_commands_are_found():
    assert examples(ROOT / "docs/reference/dynamic-quant.md")
    assert examples(GPU_PAGE)
    (calibrate, shown), (quantize, _) = commands(ROOT / "docs/guides/calibrate.md")
    assert (calibrate[0], calibrate[-1], quantize[0]) == ("calibrate", "worst.png", "quantize")
    assert "Wrote calibration.json and worst.png" in shown


@each([page for page in PAGES if examples(page) and page not in (*WALKTHROUGHS, GPU_PAGE)])
def test_examples_run(page):
    run_examples(page)


def test_the_gpu_examples_run():
    status = lowcast.cuda_status()
    if not status.devices:
        pytest.skip(f"the examples of cuda.md need a GPU: {status.reason}")
    import torch

    if not torch.cuda.is_available():
        pytest.skip("the examples of cuda.md need a build of torch that can use the GPU")
    run_examples(GPU_PAGE)


@each([page for page in PAGES if commands(page)])
def test_commands_have_valid_arguments(page):
    for arguments, _ in commands(page):
        assert _cli._parser().parse_args(arguments).run


@each(WALKTHROUGHS)
def test_a_hub_model_is_quantized_and_answers(page, capsys, monkeypatch):
    try:
        hub.list_files(MODEL)
    except ConnectionError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    monkeypatch.setenv("COLUMNS", "80")
    for code, file in TEXT_MAKER.findall(page.read_text(encoding="utf-8")):
        Path(file).write_bytes(subprocess.check_output([sys.executable, "-c", code]))
    for arguments, shown in commands(page):
        assert _cli.main(arguments) == 0
        printed = [line.rstrip() for line in capsys.readouterr().out.splitlines()]
        assert [line for line in shown if line != "..." and line not in printed] == []
    run_examples(page)
    assert ANSWER in capsys.readouterr().out
    assert ANSWER in page.read_text(encoding="utf-8")


@each(sorted(ROOT.glob("docs/internals/*.md")))
def test_the_paths_in_the_internals_exist(page):
    text = page.read_text(encoding="utf-8")
    paths = re.findall(r"`((?:adapters|cmake|include|python|src|tests)/[^`]*)`", text)
    assert paths
    assert [path for path in paths if "NAME" not in path and not (ROOT / path).exists()] == []


def test_the_contents_list_every_page():
    contents = ROOT / "docs/index.md"
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", contents.read_text(encoding="utf-8"), re.MULTILINE)
    assert {ROOT / "docs" / name for name in listed} == set(ROOT.glob("docs/*/**/*.md"))


@each(sorted(ROOT.glob("*.md")))
def test_links_from_outside_the_site_lead_somewhere(page):
    """`make docs` checks those of the manual's own pages."""
    links = re.findall(r"\]\(([^:#)]+)(?:#([^)]+))?\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        text = (ROOT / name).read_text(encoding="utf-8")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        anchors = {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
        assert not anchor or anchor in anchors, f"{name}#{anchor}"
