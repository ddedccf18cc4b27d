"""Pictures that appear under their name complete, or not at all."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from lowcast._files.atomic_write import atomic_write
from lowcast._files.printable import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FILE_FORMATS = ("png", "svg", "pdf")
_MAX_LABEL_LENGTH = 48


@contextmanager
def open_figure(path: str) -> Iterator[Callable[[Callable[["Figure"], None]], None]]:
    """Give a function that draws into `path`. All that could prevent it fails on entry."""
    file_format = Path(path).suffix.lower().removeprefix(".")
    if file_format not in _FILE_FORMATS:
        raise ValueError(f"--plot {path}: the name must end in .png, .svg or .pdf")
    try:
        from matplotlib import rc_context
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("--plot needs matplotlib: pip install 'lowcast[plot]'") from error

    with atomic_write(path) as file:

        def render(draw: Callable[["Figure"], None]) -> None:
            # Names are text: a dollar sign starts no formula, and a missing glyph is no fault.
            plain_text = rc_context({"text.parse_math": False, "text.usetex": False})
            with plain_text, warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")
                figure = Figure(figsize=(12, 7.5), layout="constrained")
                draw(figure)
                figure.savefig(file, format=file_format, dpi=130)

        yield render


def label(name: str) -> str:
    """The end of a long name, with its control characters spelled out."""
    text = printable(name)
    return text if len(text) <= _MAX_LABEL_LENGTH else "…" + text[1 - _MAX_LABEL_LENGTH :]
