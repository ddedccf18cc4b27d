"""Autograd for the calls that take lists of tensors, which a Function does not look into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from lowcast.torch._autograd import autograd_kernel


@dataclass(frozen=True)
class _Flattened:
    """An operator that takes each entry of its lists as an argument of its own."""

    op: Any
    layout: TreeSpec

    @property
    def overloadpacket(self) -> Any:
        return self.op.overloadpacket

    def __call__(self, *leaves: Any) -> Any:
        args, kwargs = tree_unflatten(leaves, self.layout)
        return self.op(*args, **kwargs)


def autograd_kernel_for_lists(op: Any, function: type) -> Callable[..., Any]:
    returns_a_list = len(op._schema.returns) == 1

    def kernel(*args: Any, **kwargs: Any) -> Any:
        leaves, layout = tree_flatten((args, kwargs))
        result = autograd_kernel(_Flattened(op, layout), function)(*leaves)
        return list(result) if returns_a_list else result

    return kernel
