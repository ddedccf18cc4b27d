"""What ``save_pretrained`` and ``push_to_hub`` become. A model in float is only passed on."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from . import _pretrained
from ._packed.matrix import PackedLayer
from ._saving.refusals import RefusalError
from ._w8a8_linear import W8A8Linear


def _wrapped(kind: type, method: str, is_of_transformers: bool) -> Callable[..., Any]:
    original = getattr(kind, method)

    @functools.wraps(original)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        modules = (
            model.named_modules(remove_duplicate=False) if isinstance(model, nn.Module) else ()
        )
        layers = {
            name: each for name, each in modules if isinstance(each, W8A8Linear | PackedLayer)
        }
        # With an adapter, transformers saves nothing else.
        if not layers or getattr(model, "_hf_peft_config_loaded", False):
            return original(model, *args, **kwargs)
        if not is_of_transformers:
            raise RefusalError(f"{kind.__name__} cannot load quantized layers")
        from ._saving.save import check, save  # It imports the converter and transformers.

        if method == "push_to_hub":
            check(model)  # It makes the repository before it saves.
            return original(model, *args, **kwargs)
        call = inspect.signature(original).bind(model, *args, **kwargs).arguments
        return save(original, call.pop("self"), layers, **call.pop("kwargs", {}), **call)

    return wrapper


_pretrained.wrappers.append(_wrapped)
