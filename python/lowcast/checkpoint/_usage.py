"""The lines that load a model. In each, MODEL stands for its folder or hub id."""

from collections.abc import Mapping
from typing import Any


def in_transformers(config: Mapping[str, Any], dtype: str | None = None) -> str:
    """With the class that the config names."""
    classes, options = config.get("architectures"), f', dtype="{dtype}"' if dtype else ""
    auto_map = config.get("auto_map")
    if isinstance(auto_map, dict) and (
        custom := [name for name in auto_map if name.startswith("AutoModel")]
    ):
        classes, options = [max(custom, key=len)], f"{options}, trust_remote_code=True"
    name = classes[0] if isinstance(classes, list) and classes else None
    if not (isinstance(name, str) and name.isidentifier()):
        name = "AutoModel"
    return f"from transformers import {name}\n\nmodel = {name}.from_pretrained(MODEL{options})"


def in_vllm(flags: str) -> str:
    return f"vllm serve MODEL {flags}".strip()
