"""Text files of any size, in whatever encoding and compression they were saved."""

import bz2
import gzip
import io
import lzma
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import chardet

_START_BYTES = 1 << 20
# A tokenizer needs many times the memory of its text, and a whole corpus may be one line.
PIECE = 1 << 18


def _open_zstd(path: Path, mode: str) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(path.open(mode), "zstd")


_DECOMPRESSORS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


@dataclass(frozen=True)
class TextFile:
    stream: TextIO
    start: str
    """What `stream` will give first, from its first character that is not white space."""


def kind_of(path: Path) -> str:
    """The suffix that tells the format: `.csv` for `TRAIN.CSV.GZ`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _DECOMPRESSORS else name.suffix


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    """It never seeks, so `path` may be a pipe."""
    with _DECOMPRESSORS.get(path.suffix.lower(), Path.open)(path, "rb") as file:
        try:
            buffered = io.BufferedReader(file, _START_BYTES)
            start = buffered.peek()
            encoding = _encoding(start)
            yield TextFile(
                io.TextIOWrapper(buffered, encoding), start.decode(encoding, "ignore").lstrip()
            )
        except UnicodeError:
            raise ValueError(
                f"{path}: this is not text, or not all in one encoding; save it as UTF-8. "
                f"A compressed file's name must end in one of {', '.join(_DECOMPRESSORS)}"
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{path}: the file is damaged or cut off ({error})") from None


def _encoding(start: bytes) -> str:
    # The two that are left out are ASCII with escapes, which source code can resemble.
    name = chardet.detect(start, max_bytes=_START_BYTES, exclude_encodings=["utf-7", "hz"])
    # That the start is ASCII says nothing of the rest.
    return "utf-8" if name["encoding"] in ("ascii", None) else str(name["encoding"])


def tidy(text: str) -> str:
    """The same for texts that look the same, whichever system or web page they came through."""
    lines = unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").split("\n")
    return "\n".join(line.rstrip() for line in lines).strip()


def pieces(chunks: Iterable[str]) -> Iterator[str]:
    """The text of `chunks`, cut before a line or a word into parts of at most `PIECE` letters."""
    rest = ""
    for chunk in chunks:
        text, first = rest + chunk, 0
        while len(text) - first > PIECE:
            span = (first + PIECE // 2, first + PIECE)
            end = text.rfind("\n", *span) + 1 or max(text.rfind(" ", *span), 0) or span[1]
            yield text[first:end]
            first = end
        rest = text[first:]
    yield rest
