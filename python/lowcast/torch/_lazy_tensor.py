"""A quantized layer's float weight: it is computed only if it is used, and is read-only."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

READ_ONLY = (
    "a quantized layer's weight is computed from its codes, and cannot be changed; change the "
    "float model and quantize it again, or change a clone()"
)

_PROPERTIES = (Tensor.dtype, Tensor.device, Tensor.shape, Tensor.ndim, Tensor.requires_grad)
_NEED_NO_VALUES = {*(each.__get__ for each in _PROPERTIES), Tensor.size, Tensor.dim, Tensor.numel}


class ReadOnlyTensor(Tensor):  # type: ignore[misc]
    """A write to it would be lost, so it raises. Its views are read-only too."""

    def _values(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.as_subclass(Tensor)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        _types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in _NEED_NO_VALUES:
                return function(*args, **(kwargs or {}))
        if function == Tensor.data.__set__ and isinstance(args[0], ReadOnlyTensor):
            raise RuntimeError(READ_ONLY)
        versions: list[tuple[Tensor, int]] = []

        def unwrapped(tensor: ReadOnlyTensor) -> Tensor:
            with torch.inference_mode(False):  # Its tensors do not count their writes.
                values = tensor._values()
            versions.append((values, values._version))
            return values

        def guarded(result: Tensor) -> Tensor:
            if not any(torch._C._is_alias_of(result, values) for values, _ in versions):
                return result
            with torch.inference_mode(False):
                return result.as_subclass(ReadOnlyTensor)

        args, kwargs = tree_map_only(ReadOnlyTensor, unwrapped, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if any(values._version != version for values, version in versions):
            raise RuntimeError(READ_ONLY)
        if function in (Tensor.numpy, Tensor.__array__):
            result.flags.writeable = False
        return tree_map_only(Tensor, guarded, result)


class LazyTensor(ReadOnlyTensor):
    """Knows its dtype, device and shape. Any other use calls ``compute``, and takes its result."""

    compute: Callable[[], Tensor]

    def __new__(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], like: Tensor
    ) -> "LazyTensor":
        # Code that gets past __torch_function__ finds NaN, and no plausible wrong value.
        lazy: LazyTensor = Tensor._make_subclass(cls, like.new_full((), math.nan).expand(shape))
        lazy.compute = compute
        return lazy

    def _values(self) -> Tensor:
        return self.compute()


class _ExportedWeight(LazyTensor):
    """``torch.export`` keeps every step that it sees, so it is shown none until a value is used."""

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> Any:
        if function in _NEED_NO_VALUES:
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return function(*args, **kwargs)


def lazy_weight(
    compute: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if not torch.compiler.is_compiling():
        return LazyTensor(compute, shape, torch.empty(0, dtype=dtype, device=device))
    if torch.compiler.is_dynamo_compiling():  # Its compilers drop what is not used.
        return compute()
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        return _ExportedWeight(compute, shape, torch.empty(0, dtype=dtype, device=device))
