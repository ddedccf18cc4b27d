"""A Linear layer whose weight stays packed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._library import ops
from .._w8a8_linear import _result_dtype
from . import inputs, state
from .matrix import AnyWeight, PackedLayer

if TYPE_CHECKING:
    from lowcast.checkpoint._activations import InputRounding

_COLUMN_VECTORS = {"smooth_scales": torch.float32, "column_order": torch.int64}


class PackedLinear(PackedLayer, nn.Linear):  # type: ignore[misc]
    """An ``nn.Linear`` with a quantized weight. Gradients pass to its input and its bias.

    Args:
        weight: ``[out, in]``. To share another packed layer's weight, give its ``quantized``.
        bias: ``[out]``. A Parameter is kept as it is, and any other tensor is frozen.
        activations: As for ``linear``.
        dtype: That of ``weight``. A result has the dtype of its input.
        input_rounding: How the layer's checkpoint says that its input is rounded.
        rounds_input: If false, ``input_rounding`` is only kept, to be saved with the layer.
        smooth_scales: ``[in]``. The input is first multiplied by them.
        column_order: ``[in]``. For each column of the codes, the column of the input that it takes.
    """

    def __init__(
        self,
        weight: AnyWeight,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
        dtype: torch.dtype = torch.float32,
        input_rounding: "InputRounding | None" = None,
        rounds_input: bool = True,
        smooth_scales: Tensor | None = None,
        column_order: Tensor | None = None,
    ) -> None:
        super().__init__(weight, dtype)
        self.out_features, self.in_features = self.quantized.shape
        bias = _checked("bias", bias, self.out_features)
        if bias is not None and not isinstance(bias, nn.Parameter):
            bias = nn.Parameter(bias.detach().to(dtype), requires_grad=False)
        self.register_parameter("bias", bias)
        given = (smooth_scales, column_order)
        for (name, own_dtype), vector in zip(_COLUMN_VECTORS.items(), given, strict=True):
            vector = _checked(name, vector, self.in_features)
            self.register_buffer(name, None if vector is None else vector.detach().to(own_dtype))
        self._set_inputs(activations, inputs.describe(input_rounding), rounds_input)

    def forward(self, input: Tensor) -> Tensor:
        if self._takes_input_as_it_is() and input.dtype != torch.float64:
            return self._product(input)
        x, smooth, order = input.float(), self.smooth_scales, self.column_order
        if x.shape[-1:] == (self.in_features,):  # Else the product names the fault.
            x = x if smooth is None else x * smooth
            if self._applied_rounding is not None:
                x = ops._round_input.default(x, self._applied_rounding)
            x = x if order is None else x.index_select(-1, order)
        with torch.autocast("cpu", enabled=False):
            product = self._product(x)
        return product.to(_result_dtype(input))

    @property
    def input_rounding(self) -> "InputRounding | None":
        return None if self._rounding is None else inputs.described(self._rounding)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activations={self.activations!r}"

    def _takes_input_as_it_is(self) -> bool:
        buffers = self._buffers  # As an attribute, each would take a microsecond.
        has_no_vectors = buffers["smooth_scales"] is None and buffers["column_order"] is None
        return has_no_vectors and self._applied_rounding is None

    def _product(self, x: Tensor) -> Tensor:
        packed, bias = self._modules["quantized"]._buffers["packed"], self._parameters["bias"]
        return ops.linear.default(x, packed, self.out_features, bias, self.activations)

    def _set_inputs(self, activations: str | None, rounding: str | None, rounds: bool) -> None:
        activations = None if activations == "float" else activations  # As `linear` takes it.
        if activations not in inputs.MODES:
            raise ValueError(
                f"PackedLinear: activations must be one of {inputs.MODES}, not {activations!r}"
            )
        self.activations, self._rounding = activations, rounding
        is_in_product = activations == "int8" and inputs.is_int8_per_token(self.input_rounding)
        self._applied_rounding = rounding if rounds and not is_in_product else None

    def _float_weight(self) -> Tensor:
        if self.smooth_scales is None and self.column_order is None:
            return super()._float_weight()
        weight = self.quantized.values(torch.float32)
        if self.column_order is not None:
            weight = weight.index_select(1, self.column_order.argsort())
        if self.smooth_scales is not None:
            weight = weight * self.smooth_scales
        return weight.to(self.quantized.dtype)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """The vectors follow a move to another device, but not ``.half()``."""
        vectors = {name: self._buffers[name] for name in _COLUMN_VECTORS}
        super()._apply(fn, recurse)
        for name, vector in vectors.items():
            if vector is not None and self._buffers[name].dtype != vector.dtype:
                self._buffers[name] = vector.to(self._buffers[name].device)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        rounds = self._applied_rounding is not None
        settings = {"activations": self.activations, "rounding": self._rounding, "rounds": rounds}
        destination[prefix + "inputs"] = state.settings_tensor(settings)

    def _load_from_state_dict(self, tensors: dict[str, Any], prefix: str, *others: Any) -> None:
        """Takes its input as the saved layer did, so loading needs no calibration."""
        if (settings := tensors.pop(prefix + "inputs", None)) is not None:
            self._set_inputs(**state.read_settings(settings))
            for name, dtype in _COLUMN_VECTORS.items():
                is_saved = prefix + name in tensors
                place = torch.zeros(self.in_features, dtype=dtype, device="cpu")
                self.register_buffer(name, place if is_saved else None)
        super()._load_from_state_dict(tensors, prefix, *others)


def grouped_product(layers: Sequence[nn.Module], x: Tensor, ends: Tensor) -> Tensor:
    """Each layer takes the rows up to its end. Plain packed layers take theirs in one call."""
    first = layers[0]
    if x.dtype != torch.float64 and all(_are_alike(first, layer) for layer in layers):
        packed = [layer._modules["quantized"]._buffers["packed"] for layer in layers]
        has_bias = first._parameters["bias"] is not None
        bias = torch.stack([layer._parameters["bias"] for layer in layers]) if has_bias else None
        mode = first.activations
        return ops.grouped_linear.default(x, packed, first.out_features, ends, bias, mode)
    parts = x.split(ends.diff(prepend=ends.new_zeros(1)).tolist())
    return torch.cat([layer(part) for layer, part in zip(layers, parts, strict=True)])


def _are_alike(first: nn.Module, layer: nn.Module) -> bool:
    return (
        type(layer) is PackedLinear
        and layer._takes_input_as_it_is()
        and not (layer._forward_hooks or layer._forward_pre_hooks)
        and layer.activations == first.activations
        and _kind_of_weight(layer) == _kind_of_weight(first)
        and (layer._parameters["bias"] is None) == (first._parameters["bias"] is None)
    )


def _kind_of_weight(layer: nn.Module) -> tuple[str, int]:
    """Other groups, or zero points, show in the count of its bytes."""
    matrix = layer._modules["quantized"]
    return matrix.format, matrix._buffers["packed"].numel()


def _checked(name: str, vector: Tensor | None, length: int) -> Tensor | None:
    if vector is not None and vector.shape != (length,):
        raise ValueError(
            f"PackedLinear: {name} must have shape [{length}], not {list(vector.shape)}"
        )
    return vector
