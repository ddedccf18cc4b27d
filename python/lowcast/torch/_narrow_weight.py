"""A float32 model's matrix that stays in the 16 bits in which it was stored.

Models look at a weight's dtype to choose the type of their activations, so it has to say float32.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ._narrow_product import narrow_product

aten = torch.ops.aten


class NarrowWeight(Tensor):  # type: ignore[misc]
    """Products, lookups and views read ``stored`` as it is. Anything else gets a widened copy."""

    stored: Tensor

    def __new__(cls, stored: Tensor, dtype: torch.dtype) -> "NarrowWeight":
        # A view shares its count of writes with the weight, and inference tensors have none.
        with torch.inference_mode(stored.is_inference()):
            weight: NarrowWeight = Tensor._make_wrapper_subclass(
                cls,
                stored.shape,
                strides=stored.stride(),
                storage_offset=stored.storage_offset(),
                dtype=dtype,
                device=stored.device,
            )
        weight.stored = stored
        return weight

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        # In inference mode, operators such as `linear` arrive before they are taken apart.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if not kwargs and (product := _product(func, *args)) is not None:
            return product
        if func._schema.is_mutable:  # It rounds what is written, as a 16-bit model would.
            args, kwargs = tree_map_only(NarrowWeight, lambda each: each.stored, (args, kwargs))
            result = func(*args, **kwargs)
            return first if result is args[0] else result
        if not (isinstance(first, NarrowWeight) and (func.is_view or func in _LOOKUPS)):
            args, kwargs = _widened((args, kwargs))
            return func(*args, **kwargs)
        result = func(first.stored, *args[1:], **kwargs)
        if func in _LOOKUPS:
            return result.to(first.dtype)
        return tree_map_only(Tensor, lambda view: NarrowWeight(view, first.dtype), result)

    def widened(self) -> Tensor:
        return self.stored.to(self.dtype)

    def requires_grad_(self, requires_grad: bool = True) -> "NarrowWeight":
        self.requires_grad = requires_grad
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value:  # 16 bits would lose most of an optimizer's steps.
            self.stored = self.widened().detach()
        super().__setattr__(name, value)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """``model.to`` and ``resize_token_embeddings`` give a parameter its new values so."""
        stored = values.stored if isinstance(values, NarrowWeight) else values.detach()
        Tensor.data.__set__(self, NarrowWeight(stored, values.dtype))
        self.stored = stored

    def element_size(self) -> int:
        """So that those who count a model's memory find what it takes."""
        return int(self.stored.element_size())

    @property
    def nbytes(self) -> int:
        return int(self.stored.nbytes)

    def data_ptr(self) -> int:
        return int(self.stored.data_ptr())

    def untyped_storage(self) -> Any:
        # The compiler asks for it to learn which tensors are views of which.
        return Tensor.untyped_storage(self if torch.compiler.is_compiling() else self.stored)

    def numpy(self, *, force: bool = False) -> Any:
        return self.widened().numpy(force=force)

    def tolist(self) -> Any:
        return self.stored.tolist()

    def __repr__(self) -> str:
        return f"NarrowWeight({self.stored!r}, dtype={self.dtype})"

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return _rebuilt, (
            self.stored,
            self.dtype,
            isinstance(self, nn.Parameter),
            self.requires_grad,
        )

    def __deepcopy__(self, _memo: object) -> Tensor:
        is_parameter = isinstance(self, nn.Parameter)
        return _rebuilt(self.stored.clone(), self.dtype, is_parameter, self.requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return ["stored"], self.dtype

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], dtype: torch.dtype, *_: object) -> Tensor:
        return NarrowWeight(parts["stored"], dtype)


def frozen_parameter(values: Tensor, dtype: torch.dtype) -> Tensor:
    """One of this type, that takes no more memory than the values do."""
    is_narrower = values.dtype.itemsize < dtype.itemsize
    weight = NarrowWeight(values, dtype) if is_narrower else values.to(dtype)
    return nn.Parameter(weight, requires_grad=False)


def keep_narrow_in_state(module: nn.Module) -> None:
    """Its ``state_dict`` then has the 16-bit tensors, since files can hold only plain ones."""
    if _save_as_stored not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_save_as_stored)


def _save_as_stored(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for name, parameter in module._parameters.items():
        # With `keep_vars`, the caller asks for the parameter itself.
        if isinstance(parameter, NarrowWeight) and state[prefix + name] is not parameter:
            state[prefix + name] = parameter.stored.detach()


_LOOKUPS = (aten.embedding.default, aten.index.Tensor, aten.index_select.default)


def _product(func: Any, *args: Any) -> Tensor | None:
    if func is aten.bmm.default and isinstance(args[1], NarrowWeight):
        return torch.stack([x @ weight for x, weight in zip(*args, strict=True)])
    if func not in (aten.mm.default, aten.addmm.default):
        return None
    *bias, x, weight = args
    if not isinstance(weight, NarrowWeight) or isinstance(x, NarrowWeight) or not x.is_cpu:
        return None
    result = narrow_product(x, weight.stored.T)
    return result.add_(bias[0]) if bias else result


def _widened(tree: Any) -> Any:
    return tree_map_only(NarrowWeight, NarrowWeight.widened, tree)


def _rebuilt(stored: Tensor, dtype: torch.dtype, is_parameter: bool, is_trained: bool) -> Tensor:
    weight = NarrowWeight(stored, dtype)
    return nn.Parameter(weight, requires_grad=is_trained) if is_parameter else weight
