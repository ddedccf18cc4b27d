"""An embedding whose rows stay packed."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .matrix import AnyWeight, PackedLayer


class PackedEmbedding(PackedLayer, nn.Embedding):  # type: ignore[misc]
    """An ``nn.Embedding`` with a quantized weight, of which a call decodes only the rows it needs.

    Args:
        weight: ``[rows, width]``. To share a packed head's weight, give the head's ``quantized``.
        dtype: That of the results.
    """

    # The subclass of nn.Embedding whose methods it keeps.
    _original_class: Any = nn.Embedding

    def __init__(self, weight: AnyWeight, *, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(weight, dtype)
        self.num_embeddings, self.embedding_dim = self.quantized.shape
        self.padding_idx = self.max_norm = None
        self.norm_type, self.scale_grad_by_freq, self.sparse = 2.0, False, False

    @staticmethod
    def replacing(original: nn.Embedding, weight: AnyWeight) -> "PackedEmbedding":
        """One that behaves as ``original`` does, which may be of a subclass that scales its rows.

        It takes over the original's attributes, and its other parameters and buffers.
        """
        if original.max_norm is not None:
            raise ValueError("PackedEmbedding: max_norm changes the weight, so it cannot be packed")
        layer = _blank(type(original))
        PackedEmbedding.__init__(layer, weight, dtype=original.weight.dtype)
        if (shape := layer.quantized.shape) != original.weight.shape:
            raise ValueError(
                f"PackedEmbedding: weight must have shape {list(original.weight.shape)}, "
                f"not {list(shape)}"
            )
        for name, value in vars(original).items():
            if isinstance(value, dict | set) and name in vars(layer):
                vars(layer)[name].update(value)
            else:
                layer.__dict__[name] = value
        del layer._parameters["weight"]
        return layer

    def forward(self, input: Tensor) -> Tensor:
        matrix = self._modules["quantized"]
        return matrix.rows(input, matrix.dtype)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        if type(self) is _class_for(self._original_class):
            return _blank, (self._original_class,), self.__getstate__()
        return super().__reduce_ex__(2)  # type: ignore[no-any-return]


def _blank(original_class: Any) -> PackedEmbedding:
    """Pickles call it by this name."""
    return object.__new__(_class_for(original_class))


@functools.cache
def _class_for(original_class: Any) -> type[PackedEmbedding]:
    """In it, the original's ``super().forward`` leads to the packed rows."""
    if original_class is nn.Embedding:
        return PackedEmbedding
    bases = (original_class, PackedEmbedding)
    return type(f"Packed{original_class.__name__}", bases, {"_original_class": original_class})
