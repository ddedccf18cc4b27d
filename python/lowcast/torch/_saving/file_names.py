"""What a checkpoint calls a model's layers, which transformers may rename as it loads them."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from lowcast._models.roles import ROUTED_EXPERT, WEIGHT
from lowcast.checkpoint import _experts

from .._packed.expert_layouts import ExpertLayout, layout_of


def renamed_modules(skeleton: Any) -> dict[str, str]:
    """Those whose weight is only renamed. One that is also split or joined is not among them."""
    probes = {name: tensor.detach() for name, tensor in skeleton.state_dict().items()}
    reverted = revert_weight_conversion(skeleton, dict(probes))
    in_file = {id(tensor): name for name, tensor in reverted.items()}
    return {
        name.removesuffix(WEIGHT): in_file[id(tensor)].removesuffix(WEIGHT)
        for name, tensor in probes.items()
        if name.endswith(WEIGHT) and in_file.get(id(tensor), "").endswith(WEIGHT)
    }


def expert_layers(skeleton: Any, fused: Mapping[str, nn.Module]) -> dict[str, str]:
    """For each layer of these modules' experts, from its name in a ``PackedExperts``."""
    return {
        inner: stored
        for name, module in fused.items()
        if (layout := layout_of(module))
        for inner, stored in _expert_layers(skeleton, name, module, layout)
    }


def _expert_layers(
    skeleton: Any, name: str, module: nn.Module, layout: ExpertLayout
) -> Iterator[tuple[str, str]]:
    stacks: dict[str, list[str]] = {}
    for member in layout.members:
        stacks.setdefault(layout.place(module, member)[0], []).append(member)
    for stack, members in stacks.items():
        probe = {f"{name}.{stack}": getattr(module, stack).detach()}
        keys = list(revert_weight_conversion(skeleton, probe))
        parts = list(filter(None, (ROUTED_EXPERT.match(key.removesuffix(WEIGHT)) for key in keys)))
        # A family that stores whole stacks is split as the converter splits it.
        prefix = parts[0][1] if parts else _experts.owner(keys[0])
        leaves = list(dict.fromkeys(part[3] for part in parts))
        for member, leaf in zip(
            members, leaves if len(leaves) == len(members) else members, strict=True
        ):
            for number in range(layout.count):
                yield f"{name}.{number}.{member}", f"{prefix}.{number}.{leaf}"
