"""The records of JSON lines or of a JSON array, one at a time.

`datasets` would hold a whole array in memory, turn strings that look like dates into timestamps,
and not tell which line is bad.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import ijson

from lowcast.checkpoint._data.documents import Record
from lowcast.checkpoint._data.text import TextFile

SUFFIXES = (".json", ".jsonl", ".ndjson")
RECORD_START = re.compile(r'(\[\s*)?\{\s*"')
# A line may itself be an array: that of a chat's messages.
_CHAT_LINE = re.compile(r'\[ *\{ *"(role|content|from|value)"[^\r\n]*\] *[\r\n]\s*(\[|\Z)')
_INDENTED_OBJECT = re.compile(r"\{ *[\r\n]")


def read_json(path: Path, file: TextFile) -> Iterator[Record]:
    if file.start.startswith("[") and not _CHAT_LINE.match(file.start):
        return _values(path, file.stream, "item")
    if _INDENTED_OBJECT.match(file.start):
        return _values(path, file.stream, "")
    return _lines(path, file.stream)


def _lines(path: Path, stream: TextIO) -> Iterator[Record]:
    for number, line in enumerate(stream, 1):
        if line.isspace():
            continue
        where = f"{path}, line {number}"
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "nested too deeply, or a number is too long")
            raise ValueError(
                f"{where}: not valid JSON ({cause}) at {line.strip()[:30]!r}; each line must hold "
                "one whole record"
            ) from None
        yield Record(where, value)


def _values(path: Path, stream: TextIO, prefix: str) -> Iterator[Record]:
    number = 0
    try:
        for value in ijson.items(_Utf8(stream), prefix, multiple_values=True, use_float=True):
            number += 1
            yield Record(f"{path}, record {number}", value)
    except ijson.JSONError as error:
        cause = error.args[0]
        cause = cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
        raise ValueError(
            f"{path}, after record {number}: not valid JSON ({cause.splitlines()[0]})"
        ) from None


class _Utf8:
    """A text stream as the bytes that ijson reads."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def read(self, size: int) -> bytes:
        return self._stream.read(size).encode()
