"""One line for whatever another library raises on the user's model or data."""

from collections.abc import Iterator
from contextlib import contextmanager

_MOST_CHARACTERS = 400


@contextmanager
def explained(what_failed: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except RecursionError:
        raise ValueError(f"{what_failed}: it is nested too deeply") from None
    except Exception as error:  # The types are those of whichever libraries are at work.
        cause = " ".join(str(error).split()) or type(error).__name__
        if len(cause) > _MOST_CHARACTERS:
            cause = cause[:_MOST_CHARACTERS] + "..."
        raise ValueError(f"{what_failed}: {cause}") from error


@contextmanager
def needing_the_extra(command: str, extra: str = "calibrate") -> Iterator[None]:
    """For the imports of what runs a model or reads data."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{command} needs {error.name}: pip install 'lowcast[{extra}]'"
        ) from error
