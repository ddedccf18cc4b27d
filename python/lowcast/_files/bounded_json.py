"""Reads a model's JSON within limits, so that no file costs much time or memory."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lowcast._files import git_lfs

# An index takes one value and about 100 bytes for each tensor, and the largest models have a few
# hundred thousand tensors.
MAX_BYTES = 100_000_000
MAX_VALUES = 2_000_000
MAX_DEPTH = 64


def read_object(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path}: over the limit of {MAX_BYTES // 10**6} MB for a JSON file")
    if not path.is_file():
        raise ValueError(f"{path}: not a regular file")
    text = path.read_bytes()
    git_lfs.refuse_pointer(text, f"{path}: ")
    try:
        document = parse(text)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path}: not a JSON object")
    if _is_too_deep(document):
        raise ValueError(f"{path}: nested over the limit of {MAX_DEPTH} levels")
    return document


def parse(text: bytes, object_pairs_hook: Callable[[Any], Any] | None = None) -> Any:
    # Each value follows one of these, and costs about 100 bytes however short it is.
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ValueError(f"over the limit of {MAX_VALUES:,} JSON values")
    try:
        return json.loads(text, object_pairs_hook=object_pairs_hook)
    except RecursionError:
        raise ValueError(f"nested over the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}") from None


def _is_too_deep(document: dict[str, Any]) -> bool:
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [value for values in members for value in values if isinstance(value, dict | list)]
    return bool(level)
