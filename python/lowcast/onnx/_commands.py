"""What `lowcast onnx` does to a file. Its external data is never held in memory."""

from pathlib import Path

from ._files import load_structure, save
from ._inspect import NodeSupport, inspect_model
from ._lower import Lowered, lower_model


def inspect_file(path: Path) -> list[NodeSupport]:
    return list(inspect_model(load_structure(path)))


def lower_file(source: Path, target: Path) -> tuple[Lowered, Path | None]:
    """Also returns the file of external data, if it wrote one."""
    lowered = lower_model(load_structure(source))
    return lowered, save(lowered.model, source, target)
