"""Puts a guard on ``save_pretrained`` and ``push_to_hub`` once a quantized layer exists.

Left alone they write the layers' buffers, and ``from_pretrained`` answers with random layers. Such
a layer can be put into any model at any time, and knows nothing of its parents, so the methods are
wrapped on their classes.
"""

import sys
from collections.abc import Callable
from typing import Any

_TRANSFORMERS = ("transformers.modeling_utils", "PreTrainedModel")
# Their `from_pretrained` builds float layers, and passes over the tensors that it lacks.
_OTHERS = (
    ("huggingface_hub.hub_mixin", "PyTorchModelHubMixin"),
    ("diffusers.models.modeling_utils", "ModelMixin"),
)
_guarded: set[type] = set()

# Each takes a class, the name of its method, and whether it is of transformers. Saving builds on
# the layers, and the layers on this module, so `_saving_guard` adds itself here.
wrappers: list[Callable[[type, str, bool], Callable[..., Any]]] = []


def guard_saving() -> None:
    """Covers the libraries that have been imported: no model can be of any other."""
    for module, name in (_TRANSFORMERS, *_OTHERS):
        kind = getattr(sys.modules.get(module), name, None)
        if kind is not None and kind not in _guarded:
            _guarded.add(kind)
            for wrapped in wrappers:
                for method in ("save_pretrained", "push_to_hub"):
                    setattr(kind, method, wrapped(kind, method, (module, name) == _TRANSFORMERS))
