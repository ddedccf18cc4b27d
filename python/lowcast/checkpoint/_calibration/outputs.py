"""Refuses an output that would replace an input, or that could not be written in the end."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from lowcast._files import activation_scales
from lowcast._files.model_folder import list_folder

_PICTURES = (".png", ".svg", ".pdf")
_LOADED_NAME = re.compile(
    r".*\.(safetensors|bin|index\.json)|(tokenizer|added_tokens|special_tokens_map"
    r"|(generation|tokenizer|adapter|(pre)?processor)_config)\.json"
)


def check_outputs(outputs: Mapping[str, Path], data_files: Iterable[Path]) -> None:
    """`outputs` are by the option that names them."""
    from huggingface_hub.constants import HF_HUB_CACHE  # Slow to import.

    others = [("--data", path) for path in data_files]
    for option, path in outputs.items():
        for other_option, other in others:
            if _is_same(path, other):
                raise ValueError(f"{path}: {option} and {other_option} name the same file")
        others.append((option, path))
        target = Path(os.path.realpath(path))
        places = (target, Path(os.path.realpath(path.parent)))
        if any(place.is_relative_to(os.path.realpath(HF_HUB_CACHE)) for place in places):
            raise ValueError(f"{path}: {option} is inside the hub's cache; choose another folder")
        if target.exists() and not target.is_file():
            raise OSError(f"{path}: exists and is not a regular file")
        if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
            raise OSError(f"{path}: its folder does not exist, or cannot be written to")


def check_model_is_spared(outputs: Mapping[str, Path], folder: Path) -> None:
    """Any file in a model's folder may be read by its loader, but for what calibration writes."""
    for option, path in outputs.items():
        target = Path(os.path.realpath(path))
        if path.exists() and not _is_earlier_output(path):
            for file in list_folder(folder):
                if _is_same(path, folder / file):
                    raise ValueError(
                        f"{path}: {option} would replace the model's file {file}; "
                        "choose another name"
                    )
        if _is_same(target.parent, folder) and _LOADED_NAME.fullmatch(target.name):
            raise ValueError(f"{path}: a loader would take it for a file of the model's")


def _is_same(a: Path, b: Path) -> bool:
    if a.exists() and b.exists():
        return a.samefile(b)
    return os.path.realpath(a) == os.path.realpath(b)


def _is_earlier_output(path: Path) -> bool:
    if Path(os.path.realpath(path)).suffix.lower() in _PICTURES and path.stat().st_nlink == 1:
        return True
    try:
        activation_scales.read(path)
    except ValueError:
        return False
    return True
