"""Checks that each quantized layer treats its inputs as the checkpoint says.

A layer's tensors in the file are found by their codes, so that no renaming by vLLM is assumed.
That needs the first rank, which holds the start of each matrix.
"""

import json
import re
from collections import defaultdict

import torch
from safetensors.torch import load_file

from vllm_weights import quantized_weights

_MARK_BYTES = 16


def differences(model, folder, inputs_of):
    """`inputs_of(layer)` is "static", "dynamic" or "float"; None where the GPU decides."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    sources = _modules_by_mark(tensors)
    settings = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    yield from _cache_differences(model, tensors)
    for name, layer, codes, _ in quantized_weights(model):
        held = getattr(layer, name.rpartition(".")[2].replace("weight", "input_scale"), None)
        if held is not None and held.isnan().any():
            yield f"{name}: its input scale was never loaded"
            continue
        for module in filter(None, map(sources.get, _marks(codes))):
            stored = tensors.get(f"{module}.input_scale")
            wanted = "static" if stored is not None else _declared_inputs(settings, module)
            used = inputs_of(layer)
            if wanted and used and wanted != used:
                yield f"{name}: its inputs are {used}, but those of {module} are {wanted}"
            elif stored is not None and held is not None:
                ours, theirs = stored.float().max().item(), held.float().max().item()
                if abs(ours - theirs) > 2**-8 * ours:
                    yield f"{name}: its input scale is {theirs:g}, but {module} has {ours:g}"
            if (stored := tensors.get(f"{module}.input_global_scale")) is not None:
                key = name.rpartition(".")[2].replace("weight", "input_global_scale")
                if not (getattr(layer, key) == stored).all():
                    yield f"{name}: its {key} is not that of {module}"
            if (offset := getattr(layer, "input_offset", None)) is not None:
                if (stored := tensors.get(f"{module}.input_offset")) is None:
                    yield f"{name}: the file has no input_offset, so unset memory is used"
                elif stored.item() != offset.item():
                    yield f"{name}: its input offset is not that of {module}"


def _cache_differences(model, tensors):
    """A loader that has no place for these scales keeps its cache in float."""
    for key in (".k_scale", ".v_scale"):
        stored = sorted(x.item() for name, x in tensors.items() if name.endswith(key))
        held = sorted(x.item() for name, x in model.named_parameters() if name.endswith(key))
        if stored and held and stored != held:
            yield f"the values of {key} are {held}, but the file has {stored}"


def _modules_by_mark(tensors):
    """The file's quantized modules by their first codes, but for those that start alike."""
    modules = defaultdict(list)
    for name, tensor in tensors.items():
        module, _, key = name.rpartition(".")
        if key in ("weight", "weight_packed") and tensor.dtype.itemsize != 2 and tensor.ndim > 1:
            modules[_marks(tensor.flatten(0, -2)[:1])[0]].append(module)
    return {mark: names[0] for mark, names in modules.items() if len(names) == 1}


def _marks(codes):
    starts = codes.flatten(0, -2).contiguous().view(torch.uint8)[:, :_MARK_BYTES]
    return [row.tobytes() for row in starts.numpy()]


def _declared_inputs(settings, module):
    """By compressed-tensors' order: a full name, then a pattern, then the class."""
    groups = {
        target: group
        for group in settings.get("config_groups", {}).values()
        for target in group["targets"]
    }
    patterns = (t for t in sorted(groups) if t.startswith("re:") and re.match(t[3:], module))
    group = groups.get(module) or groups.get(next(patterns, "Linear"))
    if group is None:
        return None
    if not (inputs := group.get("input_activations")):
        return "float"
    return "dynamic" if inputs.get("dynamic") else "static"
