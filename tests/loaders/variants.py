"""The other forms in which a family is published, beside its default config and usual head."""

import re
import sys

from safetensors.torch import load_file, save_file

# Changes to the config.
VARIANTS = {
    "t5": [{"feed_forward_proj": "gated-gelu", "is_gated_act": True}],
    "deepseek_v2": [{"q_lora_rank": None}],
    "deepseek_v3": [{"q_lora_rank": None}],
}

_WRAPPED_TOWERS = ("clip_vision_model", "siglip_vision_model", "siglip2_vision_model")
_IN_TOWER = re.compile(r"^((\w+\.)?vision_tower\.)(?!vision_model)")


def other_classes(published, names):
    """Those of these names that take the same config."""
    module = vars(sys.modules[published.__module__])
    classes = (module[name] for name in sorted(names & module.keys()))
    return [c for c in classes if c is not published and c.config_class is published.config_class]


def save_as_published(model, folder):
    """Published towers lie in a `vision_model`, which vLLM needs and transformers leaves out."""
    model.save_pretrained(folder)
    if getattr(getattr(model.config, "vision_config", None), "model_type", "") in _WRAPPED_TOWERS:
        path = folder / "model.safetensors"
        tensors = {_IN_TOWER.sub(r"\1vision_model.", k): x for k, x in load_file(path).items()}
        save_file({k: x.clone() for k, x in tensors.items()}, path, {"format": "pt"})
