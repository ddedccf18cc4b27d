"""Puts packed modules in the place of those whose weights the checkpoint has quantized."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from lowcast import QuantizedTensor
from lowcast._models.conv1d import is_conv1d
from lowcast._torch_base.linear import has_own_forward, is_linear, is_plain_product
from lowcast.checkpoint._forward.inventory import Inventory
from lowcast.checkpoint._forward.matrices import Layout, Matrix
from lowcast.checkpoint._streamed import PartOfStack, StreamedTensor

from .._packed.choice import int8_rows, sharing
from .._packed.expert_layouts import ExpertLayout, layout_of
from .._packed.experts import PackedExperts
from .held import HeldMatrices, JoinedLayers
from .layers import LayerMaker, Rows, rows_of


class Packer:
    """It decides from the headers, and reads nothing until `pack`.

    Attributes:
        names: Those of the model's tensors that it takes. The others are to be loaded first.
    """

    def __init__(
        self, model: Any, inventory: Inventory, maker: LayerMaker, to_int8: Sequence[nn.Module]
    ) -> None:
        self._model, self._inventory, self._maker = model, inventory, maker
        self._owners = {name: self._owner(name) for name in inventory.entries}
        self._new: dict[nn.Module, nn.Module] = {}
        self._embeddings = list(self._shared_rows(to_int8))
        self.names = {name for names in self._embeddings for name in names}
        self._coded = [name for name in inventory.entries if self._is_coded(name)]
        self.names |= set(self._coded)
        # An experts module is replaced whole, with any stack of it that is in float.
        self._experts = {self._owners[name] for name in self._coded if self._fits_experts(name)}
        stacks = (name for name, entry in inventory.entries.items() if len(entry.shape) == 3)
        self.names |= {name for name in stacks if self._owners[name] in self._experts}

    def pack(self) -> None:
        for names in self._embeddings:
            modules = list(dict.fromkeys(self._owners[name] for name in names))
            self._new |= zip(modules, self._sharing(modules, names[0]), strict=True)
        for name in self._coded:
            module, leaf = self._owners[name], name.rpartition(".")[2]
            if module in self._new or leaf not in module._parameters:  # It has several names.
                continue
            if module in self._experts:
                self._new[module] = self._packed_experts(name.removesuffix(leaf), module)
            elif rows := self._plain_product(name):
                dtype = self._inventory.entries[name].dtype
                self._new[module] = self._maker.linear(rows, module.bias, dtype)
            else:
                self._held(name).take_place(module, leaf)
        for parent in list(self._model.modules()):
            for key, child in parent._modules.items():
                parent._modules[key] = self._new.get(child, child)

    def _owner(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])

    def _layout(self, name: str) -> Layout | None:
        """Each part's rows are outputs."""
        layout = self._inventory.layout(name)
        if layout is None or not is_conv1d(self._owners[name]):
            return layout
        (part,) = layout.matrices[0].parts
        turned = PartOfStack(part.name, part, 0, range(part.columns), transposed=True)
        return layout._replace(matrices=[Matrix([turned])])

    def _is_coded(self, name: str) -> bool:
        origin = self._inventory.entries[name].origin
        if origin is None or not any(part.is_decoded for part in origin.parts):
            return False
        matrices = layout.matrices if (layout := self._layout(name)) else ()
        is_parameter = name.rpartition(".")[2] in self._owners[name]._parameters
        return is_parameter and any(part.coding for matrix in matrices for part in matrix.parts)

    def _shared_rows(self, to_int8: Sequence[nn.Module]) -> Iterator[list[str]]:
        """The names of each embedding matrix that is to be packed, with those of its tied heads."""
        tied = defaultdict(list)
        for name, entry in self._inventory.entries.items():
            tied[entry.made_as].append(name)
        for names in tied.values():
            stored, modules = self._inventory.unconverted(names[0]), map(self._owners.get, names)
            tables = [each for each in modules if isinstance(each, nn.Embedding)]
            if not (stored and tables and all(map(self._can_share, names))):
                continue
            if _has_plain_codes(stored) or any(table in to_int8 for table in tables):
                yield names

    def _can_share(self, name: str) -> bool:
        module = self._owners[name]
        if isinstance(module, nn.Embedding):
            return name.endswith(".weight") and module.max_norm is None
        return isinstance(module, nn.Linear) and not has_own_forward(module)

    def _sharing(self, modules: Sequence[nn.Module], name: str) -> list[nn.Module]:
        return sharing(modules, self._rows(name), self._maker.activations)

    def _rows(self, name: str) -> QuantizedTensor:
        stored = self._inventory.unconverted(name)
        assert stored is not None
        if _has_plain_codes(stored):
            return stored.read_codes(0, stored.rows)
        return int8_rows(stored.read(0, stored.rows, stored.dtype))

    def _plain_product(self, name: str) -> Rows | None:
        """The stored rows, if the module does nothing but multiply by them."""
        module, layout = self._owners[name], self._layout(name)
        assert layout is not None
        is_usual = is_plain_product(module)
        if not (is_linear(module) and is_usual and layout.is_transposed == is_conv1d(module)):
            return None
        rows, *others = rows_of(layout.matrices[0])
        return None if others else rows

    def _fits_experts(self, name: str) -> bool:
        module = self._owners[name]
        if (experts := layout_of(module)) is None:
            return False
        prefix = name.rpartition(".")[0]
        return all(
            self._expert_rows(f"{prefix}.", experts, expert, member)
            for expert in range(experts.count)
            for member in experts.members
        )

    def _expert_rows(
        self, prefix: str, experts: ExpertLayout, expert: int, member: str
    ) -> Rows | None:
        stack, outputs = experts.place(self._owner(prefix), member)
        layout = self._layout(prefix + stack)
        if layout is None or layout.is_transposed != experts.transposed:
            return None
        rows, *others = rows_of(layout.matrices[expert], outputs)
        return None if others else rows

    def _packed_experts(self, prefix: str, module: nn.Module) -> nn.Module:
        experts = layout_of(module)
        assert experts is not None

        def layer(expert: int, member: str) -> nn.Module:
            weight, bias = experts.part(module, expert, member)
            rows = self._expert_rows(prefix, experts, expert, member)
            assert rows is not None
            own_bias: Tensor | None = None if bias is None else bias.clone()
            return self._maker.linear(rows, own_bias, weight.dtype)

        layers = [{m: layer(e, m) for m in experts.members} for e in range(experts.count)]
        return PackedExperts(module, layers)

    def _held(self, name: str) -> HeldMatrices:
        entry, layout = self._inventory.entries[name], self._layout(name)
        assert layout is not None
        matrices = []
        for matrix in layout.matrices:
            pieces = list(rows_of(matrix))
            layers = [self._maker.linear(rows, None, entry.dtype) for rows in pieces]
            matrices.append(JoinedLayers(layers, [rows.places for rows in pieces]))
        return HeldMatrices(matrices, len(entry.shape), is_transposed=layout.is_transposed)


def _has_plain_codes(stored: StreamedTensor) -> bool:
    coding = stored.coding
    return coding is not None and not coding.is_smoothed and stored.column_order() is None
