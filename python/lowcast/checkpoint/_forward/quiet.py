"""Keeps transformers from writing to the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

import transformers


@contextmanager
def quiet_transformers(*, keep_bars: bool) -> Iterator[None]:
    logging = transformers.logging
    level, hides_bars = logging.get_verbosity(), logging.is_progress_bar_enabled() and not keep_bars
    logging.set_verbosity_error()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if hides_bars:
            logging.enable_progress_bar()
