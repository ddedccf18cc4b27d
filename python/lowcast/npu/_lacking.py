"""How the stand-in refuses what the real torch_npu may have."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn


class LackingAttributeError(NotImplementedError, AttributeError):
    """An AttributeError too, so that ``hasattr`` answers False."""


def lacking_function(name: str) -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_kwargs: object) -> NoReturn:
        raise NotImplementedError(f"the npu stand-in lacks {name}")

    return refuse


def lacking_attributes(module: str) -> Callable[[str], NoReturn]:
    """A ``__getattr__`` for a module."""

    def refuse(name: str) -> NoReturn:
        raise LackingAttributeError(f"the npu stand-in lacks {module}.{name}")

    return refuse


def name_lacking_operators(namespace: Any) -> None:
    """Makes a namespace of ``torch.ops`` refuse in the same way."""
    refuse = lacking_attributes(f"torch.ops.{namespace.name}")

    class Namespace(type(namespace)):  # type: ignore[misc]
        def __getattr__(self, name: str) -> Any:
            with contextlib.suppress(AttributeError):
                return super().__getattr__(name)
            return refuse(name)

    namespace.__class__ = Namespace
