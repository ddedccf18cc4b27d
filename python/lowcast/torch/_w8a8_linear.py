"""A Linear layer with int8 weights and int8 activations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _pretrained
from ._lazy_tensor import READ_ONLY, LazyTensor
from ._operators import dequantize
from ._w8a8_product import w8a8_product

# A sum of more products of int8 values could overflow int32.
MAX_IN_FEATURES = (2**31 - 1) // (128 * 128)

_OPTIONAL_SCALES = ("smooth_scales", "input_scale", "input_offset")
_SCALES = ("weight_scale", *_OPTIONAL_SCALES)


class W8A8Linear(nn.Linear):  # type: ignore[misc]
    """What ``quantize_model`` puts in place of an ``nn.Linear``. Adapters take it for one.

    Its weight is frozen. Gradients pass to its input as though that had not been rounded.

    Args:
        weight_codes: int8 ``[out, in]``: the codes of ``weight / smooth_scales``.
        weight_scale: ``[out]``.
        bias: ``[out]``.
        smooth_scales: ``[in]``. The input is multiplied by them before it is quantized.
        input_scale, input_offset: ``[1]`` each. Without them, each token gets its own scale.
        dtype: That of ``weight``. A result has the dtype of its input.
    """

    _summed: tuple[int, int] | None  # The identity and version of the codes behind `_sums`.
    # transformers would otherwise try to give it random values.
    _is_hf_initialized = True

    def __init__(
        self,
        weight_codes: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None = None,
        *,
        smooth_scales: Tensor | None = None,
        input_scale: Tensor | None = None,
        input_offset: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear would make a float weight.
        if weight_codes.dtype != torch.int8 or weight_codes.ndim != 2:
            raise TypeError(
                "W8A8Linear: weight_codes must be an int8 matrix, not "
                f"{weight_codes.dtype} {list(weight_codes.shape)}"
            )
        self.out_features, self.in_features = weight_codes.shape
        if self.in_features > MAX_IN_FEATURES:
            raise ValueError(
                f"W8A8Linear: int32 sums allow {MAX_IN_FEATURES} input features at most, "
                f"not {self.in_features}"
            )
        self.register_buffer("weight_codes", weight_codes)
        given = (weight_scale, smooth_scales, input_scale, input_offset, bias)
        for name, tensor in zip((*_SCALES, "bias"), given, strict=True):
            if tensor is not None and tensor.shape != self._shape_of(name):
                raise ValueError(
                    f"W8A8Linear: {name} must have shape {list(self._shape_of(name))}, "
                    f"not {list(tensor.shape)}"
                )
            own_dtype = dtype if name == "bias" else torch.float32
            self.register_buffer(name, None if tensor is None else tensor.detach().to(own_dtype))
        # It follows `.to(dtype)`, as a float weight would.
        self.register_buffer("_like", weight_codes.new_empty(0, dtype=dtype), persistent=False)
        self._prepare()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim == 0 or input.shape[-1] != self.in_features:
            raise ValueError(
                f"W8A8Linear: the input's last axis must have {self.in_features} values, but its "
                f"shape is {list(input.shape)}"
            )
        dtype = _result_dtype(input)
        output = w8a8_product(
            input,
            self._buffers["weight_codes"],
            *self._operands(),
            torch.float32 if dtype == torch.float64 else dtype,
        )
        return output.double() if dtype == torch.float64 else output

    @property
    def weight(self) -> Tensor:
        """The weight that the codes stand for. Writing to it raises an error.

        Some models read a layer's weight themselves, and many look at its dtype on every call, so
        its values are computed only when they are used.
        """
        if torch.compiler.is_compiling():
            return self._dequantized_weight()
        return LazyTensor(self._dequantized_weight, self.weight_codes.shape, self._like)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, static={self.input_scale is not None}, "
            f"smoothed={self.smooth_scales is not None}"
        )

    def _dequantized_weight(self) -> Tensor:
        weight = dequantize(self.weight_codes, "int8", self.weight_scale, axis=0)
        if self.smooth_scales is not None:
            weight = weight * self.smooth_scales
        return weight.to(self._like.dtype)

    def _shape_of(self, name: str) -> tuple[int]:
        lengths = {"input_scale": 1, "input_offset": 1, "smooth_scales": self.in_features}
        return (lengths.get(name, self.out_features),)

    def _operands(self) -> tuple[Tensor | None, Tensor | None, Tensor, Tensor | None]:
        """What the product takes after the codes. It is made anew, so that any write counts."""
        buffers = self._buffers  # Reading them as attributes takes a microsecond each.
        smooth, scale, bias = buffers["smooth_scales"], buffers["weight_scale"], self.bias
        input_scale, offset = buffers["input_scale"], buffers["input_offset"]
        if input_scale is None:
            return smooth, None, scale, bias
        factors = input_scale.reciprocal() if smooth is None else smooth / input_scale
        scale = scale * input_scale
        if offset is None:
            return factors, torch.zeros_like(input_scale), scale, bias
        # The offset adds its product with each row of codes to the sums.
        excess = self._sums_of_codes() * offset * scale
        return factors, offset, scale, -excess if bias is None else bias - excess

    def _sums_of_codes(self) -> Tensor:
        """They cost as much as a product with one token, so they last until the codes change."""
        buffers = self._buffers
        codes = buffers["weight_codes"]
        if torch.compiler.is_compiling():
            return codes.sum(1, dtype=torch.int32) if buffers["_sums"] is None else buffers["_sums"]
        if (stamp := (id(codes), 0 if codes.is_inference() else codes._version)) != self._summed:
            buffers["_sums"], self._summed = codes.sum(1, dtype=torch.int32), stamp
        return buffers["_sums"]

    def _prepare(self) -> None:
        """Follows whatever gives the layer its buffers."""
        if self.input_scale is None and self.input_offset is not None:
            raise ValueError("W8A8Linear: input_offset needs an input_scale")
        self.register_buffer("weight_codes", self.weight_codes.contiguous())
        self.register_buffer("_sums", None, persistent=False)
        self._summed = None
        if self.input_offset is not None:
            self._sums_of_codes()
        _pretrained.guard_saving()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in self._non_persistent_buffers_set - {"_like"}:  # They follow from the others.
            delattr(self, name)
        self._prepare()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(READ_ONLY)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Scales follow a move to another device, but not ``.half()``, which would lose them."""
        scales = {name: self._buffers[name] for name in _SCALES}
        super()._apply(fn, recurse)
        for name, scale in scales.items():
            if scale is not None and self._buffers[name].dtype != torch.float32:
                self._buffers[name] = scale.to(self._buffers[name].device)
        self._prepare()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Becomes static or smoothed if the saved layer was, so loading needs no calibration."""
        if prefix + "weight_codes" in state:
            for name in _OPTIONAL_SCALES:
                is_saved = prefix + name in state
                place = self.weight_scale.new_ones(self._shape_of(name)) if is_saved else None
                self.register_buffer(name, place)
        super()._load_from_state_dict(state, prefix, *others)
        if self._like.device != self.weight_codes.device:  # After assign=True.
            self.register_buffer(
                "_like", self.weight_codes.new_empty(0, dtype=self._like.dtype), persistent=False
            )
        self._prepare()


def _result_dtype(x: Tensor) -> torch.dtype:
    """As ``nn.Linear``'s."""
    if x.dtype != torch.float64 and torch._C._is_any_autocast_enabled():
        device = x.device.type
        if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    return x.dtype
