"""Takes what blocks are given and give back apart, into tensors and a JSON outline of the rest."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# An outline names its containers, and can bring back only the kinds that have been seen.
_KINDS: dict[str, Any] = {}


class UnstorableError(TypeError):
    pass


class Packed(NamedTuple):
    outline: str
    tensors: list[Tensor]


def pack(value: Any) -> Packed:
    """A tensor that appears twice is listed once."""
    tensors: dict[int, Tensor] = {}

    def outline(part: Any) -> Any:
        if isinstance(part, Tensor):
            tensors.setdefault(id(part), part)
            return ["tensor", list(tensors).index(id(part))]
        if part is None or isinstance(part, bool | int | float | str):
            return part
        if isinstance(part, torch.dtype):
            return ["dtype", dtype_name(part)]
        if not isinstance(part, Mapping | list | tuple):
            raise UnstorableError(f"a block takes or gives a {type(part).__name__}")
        _KINDS[kind := f"{type(part).__module__}.{type(part).__qualname__}"] = type(part)
        if isinstance(part, Mapping):
            return [kind, [[outline(key), outline(item)] for key, item in part.items()]]
        return [kind, [outline(item) for item in part]]

    body = outline(value)
    specs = [[dtype_name(each.dtype), list(each.shape)] for each in tensors.values()]
    return Packed(sys.intern(json.dumps([specs, body])), list(tensors.values()))


def unpack(outline: str, tensors: Sequence[Tensor]) -> Any:
    def build(part: Any) -> Any:
        if not isinstance(part, list):
            return part
        name, content = part
        if name == "tensor":
            return tensors[content]
        if name == "dtype":
            return getattr(torch, content)
        kind = _KINDS[name]
        if issubclass(kind, MutableMapping):
            result = kind()
            for key, item in content:
                result[build(key)] = build(item)
            return result
        return getattr(kind, "_make", kind)([build(item) for item in content])

    return build(json.loads(outline)[1])


def specs_of(outline: str) -> list[tuple[torch.dtype, tuple[int, ...]]]:
    """The type and shape of each tensor."""
    return [(getattr(torch, name), tuple(shape)) for name, shape in json.loads(outline)[0]]


def copy_of(value: Any) -> Any:
    outline, tensors = pack(value)
    return unpack(outline, [tensor.clone() for tensor in tensors])


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def main_state(tensors: Iterable[Tensor]) -> Tensor:
    """The hidden state comes first among a block's inputs, and among its outputs."""
    for tensor in tensors:
        if tensor.is_floating_point():
            return tensor
    raise UnstorableError("a block takes or gives no hidden state")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
