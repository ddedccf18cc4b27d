"""Reads a ModelSlim checkpoint, as `lowcast quantize --format ascend` writes it."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

# A layer's tensors, by the last part of their names.
Parts = dict[str, Tensor]

DESCRIPTION = "quant_model_description.json"
MODEL_TYPES = ("llama", "qwen3", "qwen3_moe")
# Layers that are joined read one input, so they must agree on how it is quantized.
OF_THE_INPUT = ("input_scale", "input_offset")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        if not (folder / DESCRIPTION).is_file():
            raise ValueError(f"{folder} has no {DESCRIPTION}: convert with --format ascend")
        self.labels: dict[str, str] = json.loads((folder / DESCRIPTION).read_bytes())
        self.config = transformers.AutoConfig.from_pretrained(folder)
        check_architecture(self.config)
        # W8A8_DYNAMIC's scales take the model's dtype, and its products refuse float16 ones.
        in_float16 = self.config.dtype == torch.float16
        is_dynamic = "W8A8_DYNAMIC" in self.labels.values()
        self.dtype = torch.float16 if in_float16 and not is_dynamic else torch.bfloat16
        self.modules: dict[str, Parts] = {}
        for shard in sorted(folder.glob("*.safetensors")):
            for name, tensor in load_file(shard).items():
                module, _, part = name.rpartition(".")
                self.modules.setdefault(module, {})[part] = tensor

    def weight(self, module: str) -> Tensor:
        """That of a module which is never quantized."""
        return self.modules[module]["weight"].to("npu", self.dtype)

    def label(self, modules: Sequence[str]) -> str:
        """ModelSlim's type, which layers that run in one call must share."""
        labels = {self.labels[f"{module}.weight"] for module in modules}
        if len(labels) > 1:
            raise ValueError(f"{modules[0]} is among layers of several types: {sorted(labels)}")
        return labels.pop()

    def joined(self, modules: Sequence[str]) -> Parts:
        """The parts of one layer that has the outputs of all of these, on the device."""
        parts = {}
        for name in self.modules[modules[0]]:
            each = [self.modules[module][name] for module in modules]
            if name in OF_THE_INPUT and not all(tensor.equal(each[0]) for tensor in each):
                raise ValueError(f"{' and '.join(modules)} must have the same {name}")
            parts[name] = (each[0] if name in OF_THE_INPUT else torch.cat(each)).npu()
        return parts


def check_architecture(config: transformers.PreTrainedConfig) -> None:
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"this example runs {', '.join(MODEL_TYPES)}, not {config.model_type}")
    if (
        config.rope_parameters["rope_type"] != "default"
        or config.hidden_act != "silu"
        or getattr(config, "sliding_window", None)
    ):
        raise ValueError("this example has only SiLU, unscaled rotary angles and full attention")
