"""One call of a block: what the model gave it, and all that came of it."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from lowcast.checkpoint._forward import nested

# Positional arguments by their numbers, and then the others by their names.
Arguments = dict[int | str, Any]
# What the block returned, and those of its arguments that it changed, such as shared keys.
Result = tuple[Any, Arguments]


def call(block: Callable[..., Any], arguments: Arguments) -> Any:
    named = {key: value for key, value in arguments.items() if isinstance(key, str)}
    return block(*(value for key, value in arguments.items() if key not in named), **named)


def result_of(block: Callable[..., Any], arguments: Arguments) -> Result:
    before = {key: nested.pack(value) for key, value in arguments.items()}
    output = call(block, arguments)
    changed = {key: value for key, value in arguments.items() if _differs(value, before[key])}
    return output, changed


def repeat(result: Result, arguments: Arguments) -> Any:
    """Has the effect that the block had."""
    output, changed = result
    for key, content in changed.items():
        container = arguments[key]
        if isinstance(container, list):
            container[:] = content
        elif isinstance(container, MutableMapping):
            container.clear()
            container.update(content)
        else:
            raise nested.UnstorableError(f"a block changes what its argument {key!r} holds")
    return output


@contextmanager
def intercepted(
    blocks: Mapping[str, nn.Module], stand_in: Callable[[str, Arguments], Any]
) -> Iterator[None]:
    """The model's call of any of the blocks goes to `stand_in`, and past the block's hooks."""

    def forward(name: str, /, *args: Any, **kwargs: Any) -> Any:
        return stand_in(name, dict([*enumerate(args), *kwargs.items()]))

    for name, block in blocks.items():
        vars(block).update(dict.fromkeys(("forward", "_call_impl"), partial(forward, name)))
    try:
        yield
    finally:
        for block in blocks.values():
            for method in ("forward", "_call_impl"):
                vars(block).pop(method, None)


def _differs(value: Any, before: nested.Packed) -> bool:
    outline, tensors = nested.pack(value)
    return outline != before.outline or list(map(id, tensors)) != list(map(id, before.tensors))
