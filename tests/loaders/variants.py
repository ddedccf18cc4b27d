"""The other forms in which a family is published, beside its default config and usual head."""

import re
import sys

from safetensors.torch import load_file, save_file

import tiny_models

_CHANGES = {
    "t5": [{"feed_forward_proj": "gated-gelu", "is_gated_act": True}],
    "deepseek_v2": [{"q_lora_rank": None}],
    "deepseek_v3": [{"q_lora_rank": None}],
}
# The other dense language models that a vision-language family is published with.
_LANGUAGE_MODELS = {
    "llava": ["mistral", "qwen2"],
    "llava_next": ["mistral"],
    "mistral3": ["ministral3"],
}

_WRAPPED_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
_IN_TOWER = re.compile(r"^((\w+\.)?vision_tower\.)(?!vision_model)")


def changes_for(model_type):
    """To the config, for each variant."""
    yield from _CHANGES.get(model_type, ())
    for inner in _LANGUAGE_MODELS.get(model_type, ()):
        yield {"text_config": tiny_models.build(inner)[0].config.to_dict()}


def other_classes(published, names):
    """Those of these names that take the same config."""
    module = vars(sys.modules[published.__module__])
    classes = (module[name] for name in sorted(names & module.keys()))
    return [c for c in classes if c is not published and c.config_class is published.config_class]


def save_as_published(model, folder):
    """vLLM reads the layouts of published files, which transformers no longer writes."""
    model.save_pretrained(folder)
    path = folder / "model.safetensors"
    tensors = load_file(path)
    if getattr(getattr(model.config, "vision_config", None), "model_type", "") in _WRAPPED_TOWERS:
        tensors = {_IN_TOWER.sub(r"\1vision_model.", k): x for k, x in tensors.items()}
    if model.config.model_type == "qwen3_vl_moe":
        tensors |= {k: x.mT.contiguous() for k, x in tensors.items() if ".experts." in k}
    save_file({k: x.clone() for k, x in tensors.items()}, path, {"format": "pt"})
