"""A layer's routed experts, each with layers of its own."""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .expert_layouts import DOWN, GATE, ONLY, UP, any_layout_of
from .linear import grouped_product


class PackedExperts(nn.Module):  # type: ignore[misc]
    """Takes the place of a transformers module that holds its experts in stacks of matrices.

    It multiplies only the experts that tokens reach. ``self[3].down_proj`` is a layer of one.

    Args:
        original: The module to replace. Its activation, gate and norm are kept, and its stacks
            are not read, so they may be on the meta device.
        experts: For each expert, its layers with their biases: ``gate_proj``, ``up_proj`` and
            ``down_proj``. Where the original has no gate, there is no ``gate_proj``.
            JetMoE's have one layer, ``proj``.
    """

    _is_hf_initialized = True

    def __init__(self, original: nn.Module, experts: Sequence[Mapping[str, nn.Module]]) -> None:
        super().__init__()
        layout = any_layout_of(original)
        if layout is None:
            raise TypeError(f"PackedExperts: {type(original).__name__} holds no known experts")
        self.num_experts = layout.count
        if len(experts) != layout.count or any({*each} != {*layout.members} for each in experts):
            raise ValueError(
                f"PackedExperts: it needs {layout.count} experts, each with "
                f"{', '.join(layout.members)}"
            )
        self._interleaved, self._has_own_gate = layout.interleaved, hasattr(original, "_apply_gate")
        self._has_norm = getattr(original, "has_post_expert_norm", False)
        for number, layers in enumerate(experts):
            self.add_module(str(number), nn.ModuleDict(layers))
        # Only its methods are used. Its children become ours, and keep their names.
        steps = copy.copy(original)
        steps._parameters, steps._modules = {}, layout.children(original)
        self.__dict__["_steps"] = steps
        for name, child in steps._modules.items():
            self.add_module(name, child)
        self.training = original.training

    def __getitem__(self, number: int) -> nn.Module:
        return self._modules[str(range(self.num_experts)[number])]

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | list[int] | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        """It takes what the original takes. For Llama 4 and JetMoE, that is rows in the experts'
        order, and for JetMoE then the count of each expert's rows."""
        if isinstance(top_k_index, list):
            numbers = torch.repeat_interleave(
                torch.tensor(top_k_index, device=hidden_states.device)
            )
            return self._run(hidden_states, numbers)
        if top_k_index is None or top_k_weights is None:
            return self._run_copies(hidden_states)
        tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
        numbers, order = top_k_index.flatten().sort(stable=True)
        shares = top_k_weights.flatten().index_select(0, order)
        # Some routers give a larger number to a place that takes no expert.
        if torch.compiler.is_compiling():
            shares = shares * (numbers < self.num_experts)
            numbers = numbers.clamp(max=self.num_experts - 1)
        elif len(numbers) and numbers[-1] >= self.num_experts:
            numbers, order, shares = (
                x[numbers < self.num_experts] for x in (numbers, order, shares)
            )
        rows = order // top_k_index.shape[-1]
        output = self._run(tokens.index_select(0, rows), numbers) * shares[:, None]
        total = torch.zeros_like(tokens, dtype=torch.promote_types(tokens.dtype, torch.float32))
        total.index_add_(0, rows, output.to(total.dtype))
        return total.to(tokens.dtype).view(hidden_states.shape)

    def _run_copies(self, hidden_states: Tensor) -> Tensor:
        """Llama 4 zeroes the copies that it does not route, and zeros give zeros."""
        copies = hidden_states.reshape(-1, hidden_states.shape[-1])
        rows = copies.ne(0).any(1).nonzero()[:, 0]
        numbers = rows // (copies.shape[0] // self.num_experts)
        output = self._run(copies.index_select(0, rows), numbers)
        return torch.zeros_like(copies).index_copy_(0, rows, output.to(copies.dtype))

    def _run(self, x: Tensor, numbers: Tensor) -> Tensor:
        """``numbers`` has each row's expert, in rising order."""
        if torch.compiler.is_compiling() or not len(numbers):  # Then some get no rows.
            reached = list(range(self.num_experts))
            ends = (numbers[:, None] <= torch.arange(len(reached), device=x.device)).sum(0)
        else:
            found, counts = numbers.unique_consecutive(return_counts=True)
            reached, ends = found.tolist(), counts.cumsum(0)
        experts, steps = [self._modules[str(number)]._modules for number in reached], self._steps

        def product(member: str, rows: Tensor) -> Tensor:
            return grouped_product([layers[member] for layers in experts], rows, ends)

        if ONLY in experts[0]:
            return product(ONLY, x)
        if GATE in experts[0]:
            inner = self._gated(product(GATE, x), product(UP, x))
        else:
            inner = steps.act_fn(product(UP, x))
        output = product(DOWN, inner)
        return steps._apply_post_expert_norm(output, numbers) if self._has_norm else output

    def _gated(self, gate: Tensor, up: Tensor) -> Tensor:
        if not self._has_own_gate:
            return self._steps.act_fn(gate) * up
        both = (
            torch.stack((gate, up), 2).flatten(1) if self._interleaved else torch.cat((gate, up), 1)
        )
        return self._steps._apply_gate(both)
