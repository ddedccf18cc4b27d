"""How a transformers module holds all of a layer's experts in stacks of matrices."""

from dataclasses import dataclass

from torch import Tensor, nn

GATE, UP, DOWN, GATE_UP = "gate_proj", "up_proj", "down_proj", "gate_up_proj"
# The member of an expert that is a single matrix.
ONLY = "proj"
_BIAS = "_bias"
# transformers gives most such modules the attributes that tell their layout. These lack them.
_UNMARKED_ARE_TRANSPOSED = {"Llama4TextExperts": True, "LongcatFlashExperts": False}


@dataclass(frozen=True)
class ExpertLayout:
    count: int
    members: tuple[str, ...]
    # Each matrix is [in, out].
    transposed: bool
    # The outputs of gate and up alternate.
    interleaved: bool

    def children(self, module: nn.Module) -> dict[str, nn.Module]:
        """Its activation and its norm, by their usual names."""
        return dict(module.named_children())

    def part(self, module: nn.Module, expert: int, member: str) -> tuple[Tensor, Tensor | None]:
        """Views of one layer's weight, as ``[out, in]``, and of its bias."""
        stack, rows = self.place(module, member)
        weight = getattr(module, stack).detach()[expert]
        weight = weight.T if self.transposed else weight
        biases = getattr(module, stack + _BIAS, None)
        return weight[rows], None if biases is None else biases.detach()[expert, rows]

    def place(self, module: nn.Module, member: str) -> tuple[str, slice]:
        """The name of the stack that holds such layers, and which of its outputs they are."""
        if member == DOWN or GATE not in self.members:
            return member, slice(None)
        second = int(member == UP)
        if self.interleaved:
            return GATE_UP, slice(second, None, 2)
        half = getattr(module, GATE_UP).shape[2 if self.transposed else 1] // 2
        return GATE_UP, slice(second * half, (second + 1) * half)


class _Dbrx(ExpertLayout):
    """A child holds three matrices, in each of which the experts lie one below the other."""

    def children(self, module: nn.Module) -> dict[str, nn.Module]:
        return {"act_fn": module.mlp.activation_fn}

    def part(self, module: nn.Module, expert: int, member: str) -> tuple[Tensor, None]:
        stack = getattr(module.mlp, {GATE: "w1", UP: "v1", DOWN: "w2"}[member])
        weight = stack.detach().unflatten(0, (self.count, -1))[expert]
        return weight.T if member == DOWN else weight, None


class _JetMoe(ExpertLayout):
    """The module is one product, and its parent does the rest."""

    def part(self, module: nn.Module, expert: int, member: str) -> tuple[Tensor, None]:
        return module.weight.detach()[expert], None


_OTHERS = {"DbrxExperts": (_Dbrx, (GATE, UP, DOWN)), "JetMoeParallelExperts": (_JetMoe, (ONLY,))}


def any_layout_of(module: nn.Module) -> ExpertLayout | None:
    """None unless ``PackedExperts`` can take the module's place."""
    if other := _OTHERS.get(type(module).__name__):
        return other[0](module.num_experts, other[1], transposed=False, interleaved=False)
    return layout_of(module)


def layout_of(module: nn.Module) -> ExpertLayout | None:
    """Only those of which a checkpoint can hold the codes: a stack of gate and up, one of down."""
    marks = vars(module)
    transposed = marks.get("is_transposed", _UNMARKED_ARE_TRANSPOSED.get(type(module).__name__))
    has_gate = marks.get("has_gate", True)
    stacks = {GATE_UP if has_gate else UP, DOWN}
    own = dict(module.named_parameters(recurse=False))
    if transposed is None or not stacks <= own.keys() <= stacks | {s + _BIAS for s in stacks}:
        return None
    if any(own[name].ndim != 3 for name in stacks) or marks.get("_is_expert_parallel"):
        return None
    members = (GATE, UP, DOWN) if has_gate else (UP, DOWN)
    return ExpertLayout(len(own[DOWN]), members, transposed, not marks.get("is_concatenated", True))
