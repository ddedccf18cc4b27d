"""Runs the Python examples of the README and the manual: each page from top to bottom."""

import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PYTHON_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def examples(page):
    """Each block, padded so that a traceback gives its line on the page."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])
        for block in PYTHON_BLOCK.finditer(text)
    ]


PAGES = [page for page in (*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")) if examples(page)]


def test_the_examples_are_found():
    assert ROOT / "docs/reference/dynamic-quant.md" in PAGES


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_examples_run(page, tmp_path, monkeypatch, restored_settings):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for source in examples(page):
        exec(compile(source, str(page), "exec"), namespace)
