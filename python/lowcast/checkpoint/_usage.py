"""The lines that load a model. In each, MODEL stands for its folder or hub id."""

from collections.abc import Mapping
from typing import Any

from lowcast._models import trials


def in_transformers(config: Mapping[str, Any], dtype: str | None = None) -> str:
    """With the class that the config names."""
    classes, options = config.get("architectures"), f', dtype="{dtype}"' if dtype else ""
    name = classes[0] if isinstance(classes, list) and classes else None
    auto_map = config.get("auto_map")
    if isinstance(auto_map, dict) and (
        custom := [auto for auto in auto_map if auto.startswith("AutoModel")]
    ):
        # Any other would add a random head.
        own = [auto for auto in custom if str(auto_map[auto]).endswith(f".{name}")]
        name = max(own, key=len) if own else min(custom, key=len)
        # The trials ran transformers' own code, so that is the code to use where there is any.
        if trials.trial_of(str(config.get("model_type"))) is None:
            options += ", trust_remote_code=True"
    if not (isinstance(name, str) and name.isidentifier()):
        name = "AutoModel"
    return f"from transformers import {name}\n\nmodel = {name}.from_pretrained(MODEL{options})"


def in_vllm(flags: str) -> str:
    return f"vllm serve MODEL {flags}".strip()
