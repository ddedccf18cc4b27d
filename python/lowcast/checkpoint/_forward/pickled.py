"""Reads a model whose weights are in torch's own .bin files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers.modeling_utils import load_state_dict

from lowcast._arrays import Array
from lowcast._files import safetensors
from lowcast._files.model_files import ModelFiles, read_index
from lowcast._files.model_folder import ModelFolder
from lowcast.checkpoint._forward.nested import dtype_name
from lowcast.checkpoint._forward.store import bytes_of

_FILE = "pytorch_model.bin"
_INDEX = f"{_FILE}.index.json"


@dataclass(frozen=True, slots=True)
class _MappedTensor(safetensors.Tensor):
    data: Array

    def _read(self, offset: int, shape: tuple[int, ...]) -> Array:
        size = safetensors.Spec(self.dtype, shape).nbytes
        return self.data[offset : offset + size].view(self.dtype).reshape(shape)


def is_pickled(folder: ModelFolder) -> bool:
    has_safetensors = any(
        name.startswith("model") and name.endswith(".safetensors") and "/" not in name
        for name in folder.files
    )
    return not has_safetensors and (_FILE in folder.files or _INDEX in folder.files)


def read_pickled(folder: ModelFolder) -> ModelFiles:
    """torch maps the files into memory, and runs no code from them."""
    names = [_FILE] if _FILE in folder.files else read_index(folder.fetch(_INDEX)).values()
    tensors = [
        _mapped(path, name, tensor)
        for path in map(folder.fetch, sorted(set(names)))
        for name, tensor in load_state_dict(path).items()
    ]
    return ModelFiles(tensors, folder=folder)


def _mapped(path: Path, name: str, tensor: Any) -> _MappedTensor:
    dtype, data = np.dtype(dtype_name(tensor.dtype)), bytes_of(tensor.detach().contiguous())
    return _MappedTensor(path, name, dtype, tuple(tensor.shape), 0, data)
