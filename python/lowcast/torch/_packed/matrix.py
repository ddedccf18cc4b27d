"""A packed weight as a module of its own, so that several layers can share it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from lowcast import QuantizedTensor

from .. import _pretrained
from .._lazy_tensor import READ_ONLY, lazy_weight
from .._library import ops
from .._products import PackedWeight, pack
from . import state


class PackedMatrix(nn.Module):  # type: ignore[misc]
    """Its state and its pickles hold the codes and scales, since the packed layout is private.

    ``dtype`` is that of the weight which it stands for, and follows ``.to(dtype)``.
    """

    # transformers would otherwise try to give it random values.
    _is_hf_initialized = True

    def __init__(self, weight: QuantizedTensor | PackedWeight | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.register_buffer("packed", None, persistent=False)
        if weight is not None:
            self._hold(weight)

    @staticmethod
    def on_meta(shape: Sequence[int], format: str, dtype: torch.dtype) -> "PackedMatrix":
        """One with no values, for ``load_state_dict`` to fill."""
        matrix = PackedMatrix(None, dtype)
        matrix.shape, matrix.format = tuple(shape), format
        matrix.packed = torch.empty(0, dtype=torch.uint8, device="meta")
        return matrix

    def unpack(self) -> QuantizedTensor:
        if self.packed.is_meta:
            raise ValueError("a packed layer on the meta device has no values")
        return PackedWeight.from_data(self.packed).unpack()

    def rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype == torch.float64:
            return self.rows(indices, torch.float32).double()
        return ops.weight_rows.default(self._buffers["packed"], self.shape[1], indices, dtype)

    def values(self, dtype: torch.dtype) -> Tensor:
        return self.rows(torch.arange(self.shape[0], device=self.packed.device), dtype)

    def extra_repr(self) -> str:
        return f"format={self.format!r}, shape={self.shape}"

    def _hold(self, weight: QuantizedTensor | PackedWeight) -> None:
        packed = weight if isinstance(weight, PackedWeight) else pack(weight)
        self.shape, self.format = tuple(packed.shape), packed.format
        self._buffers["packed"] = packed.data

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        moved = fn(torch.empty(0, dtype=self.dtype, device=self.packed.device))
        if moved.device.type not in ("cpu", "meta"):
            raise RuntimeError(
                f"packed layers run only on the CPU, not on {moved.device}; to run there, "
                "call save_pretrained and load the folder with transformers or vLLM"
            )
        self.dtype = moved.dtype
        if moved.is_meta:
            self._buffers["packed"] = self.packed.to("meta")
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedMatrix":
        """Within one process, the bytes can be copied as they are."""
        twin = memo[id(self)] = object.__new__(PackedMatrix)
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        fields = super().__getstate__()
        if self.packed.is_meta:
            return dict(fields)
        return {**fields, "_buffers": {}, "stored": state.matrix_state(self.unpack())}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        stored = fields.pop("stored", None)
        super().__setstate__(fields)
        if stored is not None:
            self._hold(state.read_matrix(stored))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        if not self.packed.is_meta:
            parts = state.matrix_state(self.unpack())
            destination.update({prefix + name: part for name, part in parts.items()})

    def _load_from_state_dict(
        self,
        tensors: dict[str, Any],
        prefix: str,
        _metadata: object,
        _strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """The saved matrix may be of another format, but not of another shape."""
        given = {
            key.removeprefix(prefix): v for key, v in tensors.items() if key.startswith(prefix)
        }
        known = (*state.REQUIRED_PARTS, *state.OPTIONAL_PARTS)
        unexpected += [prefix + name for name in given if name not in known]
        if absent := [prefix + name for name in state.REQUIRED_PARTS if name not in given]:
            missing += absent
            return
        try:
            matrix = state.read_matrix({name: given[name] for name in known if name in given})
            if matrix.shape != self.shape:
                raise ValueError(f"its shape is {list(matrix.shape)}, not {list(self.shape)}")
            self._hold(matrix)
        except (TypeError, ValueError) as error:
            errors.append(f"cannot load {prefix}codes: {error}")


AnyWeight: TypeAlias = QuantizedTensor | PackedWeight | PackedMatrix


class PackedLayer(nn.Module):  # type: ignore[misc]
    """What a packed Linear layer and a packed embedding have in common."""

    _is_hf_initialized = True

    def __init__(self, weight: AnyWeight, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)  # A subclass's other base would make a float weight.
        if not isinstance(weight, AnyWeight):
            kind = type(weight)  # NumPy's packed weight has the same name as torch's.
            raise TypeError(
                f"{type(self).__name__}: weight must be a QuantizedTensor or a "
                f"lowcast.torch.PackedWeight, not {kind.__module__}.{kind.__name__}"
            )
        self.quantized = weight if isinstance(weight, PackedMatrix) else PackedMatrix(weight, dtype)
        _pretrained.guard_saving()

    @property
    def weight(self) -> Tensor:
        """The weight that the codes stand for. It is computed if used, and cannot be changed."""
        matrix = self._modules["quantized"]
        return lazy_weight(self._float_weight, matrix.shape, matrix.dtype, matrix.packed.device)

    def _float_weight(self) -> Tensor:
        return self.quantized.values(self.quantized.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(READ_ONLY)
        super().__setattr__(name, value)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        super().__setstate__(fields)
        _pretrained.guard_saving()
