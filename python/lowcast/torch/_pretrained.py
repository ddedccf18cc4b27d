"""Makes ``save_pretrained`` and ``push_to_hub`` right for a model that holds W8A8 layers.

Left alone they write the layers' buffers, and ``from_pretrained`` answers with random layers. A
W8A8 layer can be put into any model at any time, and knows nothing of its parents, so the methods
are wrapped on their classes. For a model with no such layer the wrappers only pass the call on.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

_TRANSFORMERS = ("transformers.modeling_utils", "PreTrainedModel")
# Their `from_pretrained` builds float layers, and passes over the tensors that it lacks.
_OTHERS = (
    ("huggingface_hub.hub_mixin", "PyTorchModelHubMixin"),
    ("diffusers.models.modeling_utils", "ModelMixin"),
)
_guarded: set[type] = set()


def guard_saving(layer_class: type[nn.Module]) -> None:
    """Covers the libraries that have been imported: no model can be of any other."""
    for module, name in (_TRANSFORMERS, *_OTHERS):
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and kind not in _guarded:
            _guarded.add(kind)
            is_of_transformers = (module, name) == _TRANSFORMERS
            for method in ("save_pretrained", "push_to_hub"):
                setattr(kind, method, _wrapped(kind, method, layer_class, is_of_transformers))


def _wrapped(
    kind: type, method: str, layer_class: type[nn.Module], is_of_transformers: bool
) -> Callable[..., Any]:
    original = getattr(kind, method)

    @functools.wraps(original)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        modules = (
            model.named_modules(remove_duplicate=False) if isinstance(model, nn.Module) else ()
        )
        layers = {name: module for name, module in modules if isinstance(module, layer_class)}
        # With an adapter, transformers saves nothing else.
        if not layers or getattr(model, "_hf_peft_config_loaded", False):
            return original(model, *args, **kwargs)
        from . import _checkpoint  # It imports the converter, which only saving needs.

        if not is_of_transformers:
            raise _checkpoint.refusal(f"{kind.__name__} cannot load W8A8 layers")
        if method == "push_to_hub":
            _checkpoint.check(model)  # It makes the repository before it saves.
            return original(model, *args, **kwargs)
        call = inspect.signature(original).bind(model, *args, **kwargs).arguments
        return _checkpoint.save(
            original, call.pop("self"), layers, **call.pop("kwargs", {}), **call
        )

    return wrapper
