"""How model families lay their weights out, where the tensors' names and shapes do not tell."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ExpertStacks:
    """Two tensors that hold a layer's experts: gate and up as `[E, 2I, H]`, down as `[E, H, I]`."""

    # Their names, within the module that holds the layer's router.
    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    # What loaders call one expert's gate, up and down.
    members: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # The last two axes are swapped. A source shows that by its shapes; a float output follows this.
    transposed: bool = False
    # The rows of gate and up alternate.
    interleaved: bool = False
    # transformers reads the float model only in this form, and never expert by expert.
    required: bool = False
    # transformers swaps the axes if they do not fit, so square matrices must not be transposed.
    axes_by_shape: bool = False
    # In a compressed-tensors model, transformers builds a module for each expert.
    split_when_quantized: bool = False


@dataclass(frozen=True)
class Family:
    experts: ExpertStacks | None = None
    # Its Conv1D weights are [in, out]. A square one looks like any other weight.
    conv1d: bool = False
    # The ends of names that are projections here, though too vague to be that in every model.
    projections: tuple[str, ...] = ()
    # The ends of names that a loader builds in float whatever the config says, or reads directly.
    in_float: tuple[str, ...] = ()
    # transformers joins or splits some float tensors as it loads them, as it does experts.
    converts_floats: bool = False


_EITHER_WAY = ExpertStacks()
_STACKED = ExpertStacks(required=True)
_GRANITE = ExpertStacks("input_linear.weight", "output_linear.weight", required=True)
_GRANITE_SPEECH_ENCODER = (
    *("to_q", "to_kv", "to_out"),
    *("ff1.up_proj", "ff1.down_proj", "ff2.up_proj", "ff2.down_proj"),
)


def _each(names: str, family: Family) -> dict[str, Family]:
    return dict.fromkeys(names.split(), family)


FAMILIES = {
    **_each("gpt2 openai-gpt imagegpt clvp decision_transformer", Family(conv1d=True)),
    **_each(
        "afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe "
        "flex_olmo glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe olmoe qwen2_moe "
        "qwen3_moe qwen3_next qwen3_5_moe_text qwen3_omni_moe solar_open axk1 axk2 bailing_hybrid "
        "beam flint glm5_next_text hy_v3 laguna longcat_flash mellum mimo_v2_flash minicpm5_moe "
        "param2moe qwen4_exp_text qwen4_moe_text sarvam_mla sarvam_moe",
        Family(_EITHER_WAY),
    ),
    **_each("gemma4_text mistral4", Family(_STACKED)),
    **_each(
        "granitemoe granitemoehybrid granitemoeshared",
        Family(_GRANITE, projections=("shared_mlp.input_linear", "shared_mlp.output_linear")),
    ),
    **_each("gemma4_audio gemma4_vision levit moshi zamba zamba2", Family(projections=("linear",))),
    "cpmant": Family(
        projections=("project_q", "project_k", "project_v", "attention_out", "w_0", "w_1", "w_out")
    ),
    "deepseek_v4": Family(in_float=("compressor.wkv", "compressor.wgate")),
    "minicpm3": Family(in_float=("q_a_proj",)),
    "olmo_hybrid": Family(projections=("g_proj",), converts_floats=True),
    "ovis2_5": Family(converts_floats=True),
    **_each("granite_speech granite_speech_plus", Family(in_float=_GRANITE_SPEECH_ENCODER)),
    "gpt_oss": Family(replace(_STACKED, transposed=True, interleaved=True)),
    "llama4_text": Family(replace(_STACKED, transposed=True, split_when_quantized=True)),
    "qwen3_vl_moe": Family(replace(_STACKED, transposed=True, axes_by_shape=True)),
}


def family_of(model_types: Iterable[str]) -> Family:
    """What holds for a model whose config nests these types, outermost first."""
    parts = [FAMILIES[name] for name in model_types if name in FAMILIES]
    return Family(
        experts=next((part.experts for part in parts if part.experts), None),
        conv1d=any(part.conv1d for part in parts),
        projections=tuple(name for part in parts for name in part.projections),
        in_float=tuple(name for part in parts for name in part.in_float),
        converts_floats=any(part.converts_floats for part in parts),
    )
