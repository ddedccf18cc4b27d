"""Why a model cannot be saved."""

from collections.abc import Iterator
from contextlib import contextmanager


class RefusalError(ValueError):
    def __str__(self) -> str:
        return (
            f"this quantized model cannot be saved for from_pretrained: {self.args[0]}; save its "
            "state_dict() instead"
        )


@contextmanager
def refusing(failure: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError, RefusalError):
        raise
    except Exception as error:  # The types are those of whichever libraries the model uses.
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise RefusalError(f"{failure} ({cause})") from error
