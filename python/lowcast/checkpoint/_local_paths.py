"""Keeps the paths of the machine on which a model was made out of what is published."""

import re
from collections.abc import Iterator
from typing import Any

from lowcast._files.model_folder import HUB_ID

# Keys that only record where a model came from, and which loaders set anew.
_ORIGIN_KEY = re.compile(r".*name_or_path")
_RECORD_KEY = re.compile(
    r"(special_tokens_map|tokenizer|vocab|merges)_file|(output|logging|cache)_dir"
)
_ABSOLUTE = re.compile(r"(~?/|[A-Za-z]:[\\/]|\\\\)[\w.-]+[\\/].*")
# In prose, where a link such as /org/model is no path.
_IN_TEXT = re.compile(
    r"(?<![\w/.~])(~|/(home|Users|root|mnt|media|data|scratch|tmp|var|opt|srv|workspace|content))"
    r"/[^\s`'\")]+|(?<![^\s`'\"])/[\w.-]+/[\w.-]+/[^\s`'\")]+|(?<!\w)[A-Za-z]:\\[^\s`'\")]+"
)


def without_local_paths(config: dict[str, Any], *, nested: bool = False) -> dict[str, Any]:
    """A copy of a config without the paths that nothing reads."""
    result = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = without_local_paths(value, nested=True)
        elif isinstance(value, str) and value:
            if _RECORD_KEY.fullmatch(key) and _ABSOLUTE.fullmatch(value):
                continue
            if _ORIGIN_KEY.fullmatch(key) and not HUB_ID.fullmatch(value):
                if key == "_name_or_path" and not nested:
                    continue
                # Some models' code tells its parts apart by this name.
                value = re.split(r"[\\/]", value.rstrip("\\/"))[-1]
        result[key] = value
    return result


def keys_with_local_paths(config: dict[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in keys_with_local_paths(value))
        elif is_local_path(value):
            yield key


def is_local_path(value: object) -> bool:
    return isinstance(value, str) and bool(_ABSOLUTE.fullmatch(value))


def text_without_local_paths(text: str) -> str:
    return _IN_TEXT.sub("(a local path)", text)
