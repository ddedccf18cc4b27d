"""Takes fused experts apart for a while, so that they are Linear layers like any others."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from .._linear_layers import put_in_place
from .._packed.expert_layouts import ExpertLayout, any_layout_of
from .._packed.experts import PackedExperts


class ExpertsApart:
    """A context that undoes its changes to the model. The layers are views of the stacks."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._fused: dict[nn.Module, nn.Module] = {}

    def take_apart(self) -> None:
        for module in self._model.modules():
            has_hooks = module._forward_hooks or module._forward_pre_hooks
            if (
                (layout := any_layout_of(module))
                and not has_hooks
                and "forward" not in vars(module)
            ):
                self._fused[_apart(module, layout)] = module
        put_in_place(self._model, {fused: apart for apart, fused in self._fused.items()})

    def rejoin(self, but_for: Collection[nn.Module] = ()) -> None:
        """Those that hold any of these layers stay apart."""
        unused = [apart for apart in self._fused if not any(m in but_for for m in apart.modules())]
        put_in_place(self._model, {apart: self._fused.pop(apart) for apart in unused})

    def keep(self) -> None:
        self._fused.clear()

    def __enter__(self) -> "ExpertsApart":
        return self

    def __exit__(self, *_: object) -> None:
        self.rejoin()


def _apart(module: nn.Module, layout: ExpertLayout) -> nn.Module:
    experts = [
        {member: _linear(*layout.part(module, number, member)) for member in layout.members}
        for number in range(layout.count)
    ]
    return PackedExperts(module, experts).train(module.training)


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    with torch.device("meta"):
        layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    layer.bias = None if bias is None else nn.Parameter(bias.clone(), requires_grad=False)
    return layer
