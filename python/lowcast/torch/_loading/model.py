"""Fills a model with a checkpoint's tensors, one at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lowcast.checkpoint._explain import explained
from lowcast.checkpoint._forward import architecture
from lowcast.checkpoint._forward.heap import Heap
from lowcast.checkpoint._forward.inventory import Inventory
from lowcast.checkpoint._source import Source

from .._packed.token_embeddings import forget_packed_ties, token_embeddings
from . import completeness
from .floats import load_floats
from .layers import LayerMaker
from .opening import OpenedModel
from .options import INT8, LoadOptions
from .packing import Packer


def load(opened: OpenedModel, options: LoadOptions) -> Any:
    source = opened.read_source()
    stored_dtype = getattr(torch, source.dtype.name)
    # What is made in inference mode could never pass a gradient on.
    with torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        model = opened.build(opened.wanted_class, options.dtype or stored_dtype)
        if model.can_generate():
            model.generation_config = opened.generation_config(type(model.generation_config))
        _drop_absent_pooler(model, source)
        if source.quantization and hasattr(model.config, "rescale_every"):
            model.config.rescale_every = 0  # RWKV would divide its weights in place, for float16.
        inventory = Inventory(model, source)
        completeness.refuse_missing(model, inventory, source.name)
        if options.is_strict:
            _refuse_unused(opened, model, source)
        with explained(f"{source.name}: cannot work out the model's tables"):
            architecture.work_out_tables(model, inventory.computed, torch.device("cpu"))
        maker = LayerMaker(source, options.activations)
        packer = Packer(model, inventory, maker, _int8_embeddings(model, source, options))
        load_floats(model, inventory, [key for key in inventory.entries if key not in packer.names])
        packer.pack()
    forget_packed_ties(model)
    for module in model.modules():
        module._is_hf_initialized = True
    model._stored_dtype = stored_dtype
    Heap().trim()
    return model.eval()


def _drop_absent_pooler(model: Any, source: Source) -> None:
    """Many encoders are published without one, and no hidden state depends on it."""
    is_stored = any("pooler" in tensor.name for tensor in source.tensors)
    has_weights = any(name.startswith("pooler.") for name, _ in model.named_parameters())
    if model.base_model is model and has_weights and not is_stored:
        model.pooler = None


def _refuse_unused(opened: OpenedModel, model: Any, source: Source) -> None:
    unused = completeness.unused_tensors(model, source)
    if unused and opened.wanted_class is not opened.saved_class:
        # To ask for another class is to leave out the parts that it lacks.
        unused &= completeness.unused_tensors(opened.build(opened.saved_class, model.dtype), source)
    completeness.refuse_unused(model, unused, source.name)


def _int8_embeddings(model: Any, source: Source, options: LoadOptions) -> Sequence[nn.Module]:
    own = source.stored.settings.get("lowcast") if source.stored else None
    stated = own.get("embeddings") if isinstance(own, dict) else None
    groups = token_embeddings(model) if (options.embeddings or stated) == INT8 else ()
    return [module for group in groups for module in group]
