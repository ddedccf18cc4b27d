"""Gives a model the tensors that stay in float."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowcast.checkpoint._forward import architecture
from lowcast.checkpoint._forward.inventory import Inventory
from lowcast.checkpoint._forward.reading import read_whole

from .._narrow_weight import NarrowWeight, frozen_parameter, keep_narrow_in_state
from .layers import held_dtype


def load_floats(model: Any, inventory: Inventory, names: Sequence[str]) -> None:
    """Tied tensors become one, unless the files hold them with different values."""
    blanks = model.state_dict(keep_vars=True)
    by_source: dict[tuple[str, torch.dtype], Tensor] = {}
    by_tie: dict[int, Tensor] = {}
    for name in names:
        entry, blank = inventory.entries[name], blanks[name]
        if (key := (entry.made_as, entry.dtype)) not in by_source:
            tensor = _read(model, inventory, name, blank)
            twin = by_tie.setdefault(id(blank), tensor)
            by_source[key] = twin if twin is tensor or _are_equal(twin, tensor) else tensor
        architecture.put(model, name, by_source[key])
        if isinstance(by_source[key], NarrowWeight):
            keep_narrow_in_state(model.get_submodule(name.rpartition(".")[0]))


def _read(model: Any, inventory: Inventory, name: str, blank: Tensor) -> Tensor:
    entry = inventory.entries[name]
    assert entry.origin is not None
    dtypes = {held_dtype(part, entry.dtype) for part in entry.origin.parts}
    is_matrix = blank.is_floating_point() and inventory.layout(name) is not None
    if is_matrix and isinstance(blank, nn.Parameter) and len(dtypes) == 1:
        (dtype,) = dtypes
        values = entry.origin.make(model, lambda part: read_whole(part, dtype))[entry.made_as]
    else:
        values = inventory.convert(name)
    values = values.contiguous()
    if not isinstance(blank, nn.Parameter):
        tensor = values
    elif values.dtype.itemsize < entry.dtype.itemsize:
        tensor = frozen_parameter(values, entry.dtype)
    else:
        tensor = nn.Parameter(values.to(entry.dtype), requires_grad=blank.requires_grad)
    tensor._is_hf_initialized = True
    return tensor


def _are_equal(first: Tensor, second: Tensor) -> bool:
    first, second = (getattr(each, "stored", each) for each in (first, second))
    return first.dtype == second.dtype and bool(torch.equal(first, second))
