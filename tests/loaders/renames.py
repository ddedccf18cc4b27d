"""Finds what transformers calls each matrix of a checkpoint, by the values that they hold."""

from collections import defaultdict

import torch
from safetensors.torch import load_file

from lowcast._models import roles
from lowcast.checkpoint._formats.targets import within_block


def find_renames(model, folder):
    """From a name within a block to the other names of its rows, which may be split or joined."""
    owners = defaultdict(set)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.Linear) and ".experts." not in name:
            for row in _rows(module.weight):
                owners[row].add(within_block(name))
    renames = defaultdict(set)
    tensors = load_file(folder / "model.safetensors")
    # A tower is known by its own name, unless there is nothing else.
    others = [key for key in tensors if not roles.TOWER.pattern.match(key)]
    if not any(roles.is_projection(key.removesuffix(roles.WEIGHT)) for key in others):
        others = tensors
    for key in others:
        tensor = tensors[key]
        module = key.removesuffix(roles.WEIGHT)
        end = within_block(module)
        if tensor.ndim == 2 and key != module != end:
            renames[end] |= {name for row in _rows(tensor) for name in owners.get(row, ())} - {end}
    return {end: names for end, names in renames.items() if names}


def _rows(matrix):
    return map(tuple, matrix.detach()[:, :8].float().tolist())
