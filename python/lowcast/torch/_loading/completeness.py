"""Refuses a checkpoint whose tensors are not those of the model."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from lowcast._torch_base.linear import is_linear
from lowcast.checkpoint import _experts
from lowcast.checkpoint._forward.inventory import Inventory
from lowcast.checkpoint._forward.origins import find_origins
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import StreamedTensor

# Published files often have these, and no output of a model that lacks them depends on them.
_SPARE = (
    r"(^|\.)(inv_freq|position_ids|masked_bias|causal_mask)$",  # Tables that are now computed.
    r"(^|\.)(attn|attention)\.bias$",  # The causal mask.
    r"(^|\.)(pooler|seq_relationship|mtp)\.",  # Heads that only training or drafting uses.
)


def refuse_missing(model: Any, inventory: Inventory, name: str) -> None:
    inventory.require(inventory.entries)
    for key in inventory.computed:
        # transformers lets some of these be absent, and then draws them at random.
        if is_linear(model.get_submodule(key.rpartition(".")[0])) and key.endswith("weight"):
            raise ValueError(f"{name}: the files lack {key}, and a random one would be wrong")


def unused_tensors(model: Any, source: Source) -> set[str]:
    """The names of those that hold something for which the model has no place."""
    tensors = _experts.join(source)
    origins = find_origins(model, tensors).values()
    used = {part.name for origin, _ in origins for part in origin.parts}
    spare = re.compile("|".join(f"(?:{pattern})" for pattern in _spare_patterns(model)))
    unused = (each for each in tensors if each.name not in used and not spare.search(each.name))
    return {each.name for each in unused if not _is_zero_bias(each)}


def refuse_unused(model: Any, names: Iterable[str], source: str) -> None:
    if names := sorted(names):
        raise ValueError(
            f"{source}: {type(model).__name__} has no place for {len(names)} of the files' "
            f"tensors, such as {names[0]}; strict=False, or --no-strict, leaves them out"
        )


def _spare_patterns(model: Any) -> Iterator[str]:
    yield from _SPARE
    yield from model._keys_to_ignore_on_load_unexpected or ()
    prefix = f"{model.base_model_prefix}."
    for name, _ in model.named_non_persistent_buffers(remove_duplicate=False):
        yield rf"(^|\.){re.escape(name.removeprefix(prefix))}$"


def _is_zero_bias(tensor: StreamedTensor) -> bool:
    """Some quantizers give every layer one."""
    return tensor.name.endswith(".bias") and not tensor.origin.read().any()
