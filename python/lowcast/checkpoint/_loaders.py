"""Which programs load an output, and over how many devices."""

from collections.abc import Iterator

from lowcast._models import roles
from lowcast.checkpoint import _experts
from lowcast.checkpoint._formats import modelslim
from lowcast.checkpoint._report import Loader
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._selection import Selection
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._values import Values

_MAX_DEVICES = 64
_VLLM_GROUP_SIZES = (32, 64, 128)
_KEY_OR_VALUE = frozenset({"k_proj", "v_proj", "wk", "wv"})
# transformers reaches for `weight` while it initialises these, and 4-bit layers have none.
_NEED_UNPACKED_WEIGHTS = frozenset(
    {"t5", "mt5", "umt5", "longt5", "switch_transformers", "pix2struct", "pop2piano", "udop"}
    | {"mamba", "mamba2", "falcon_mamba", "rwkv", "recurrent_gemma"}
    | {"falcon", "gpt_bigcode", "kosmos-2", "nanochat"}
)


def loaders(source: Source, selection: Selection, scheme: Scheme, format: str) -> Iterator[Loader]:
    if format == modelslim.NAME:
        yield Loader("transformers", False, False, "it does not know ModelSlim's format")
        yield Loader("vLLM", False, False, "it needs the vllm-ascend plugin for this format")
        flags = f"--quantization ascend --dtype {modelslim.loaded_dtype(source.dtype).name}"
        yield Loader("vllm-ascend", True, False, f"with {flags}")
        return
    experts = [values for values in selection.values if _is_expert(values)]
    quantized = sum(values.name not in selection.reasons for values in experts)
    fault = _transformers_fault(source, scheme, quantized > 0, quantized < len(experts))
    advice = "with dtype=torch.bfloat16" if scheme.microscaling else ""
    yield Loader("transformers", fault is None, True, fault or advice)

    if scheme.name == "w4a16" and scheme.block_columns not in _VLLM_GROUP_SIZES:
        yield Loader("vLLM", False, False, "it takes the group sizes 32, 64 and 128")
    else:
        advice = "int8 is reported to fail on Blackwell GPUs" if scheme.format == "int8" else ""
        yield Loader("vLLM", True, False, advice)

    if scheme.name == "w4a16":
        loads = quantized == len(selection.chosen)
        yield Loader("vllm-ascend", loads, False, "" if loads else "it takes w4a16 only in experts")
    else:
        loads = scheme.block_columns is None
        yield Loader("vllm-ascend", loads, False, "" if loads else f"it has no {scheme.name}")


def _is_expert(values: Values) -> bool:
    module, _, kind = values.name.rpartition(".")
    return kind == "weight" and bool(roles.ROUTED_EXPERT.match(module))


def _transformers_fault(
    source: Source, scheme: Scheme, quantized_experts: bool, float_experts: bool
) -> str | None:
    if scheme.bits == 4 and source.model_types & _NEED_UNPACKED_WEIGHTS:
        return "it cannot build this model type with packed weights"
    fused_only = _experts.fused_only_type(source)
    if fused_only == "llama4_text":  # It gets a Linear for each expert.
        return None
    if quantized_experts and fused_only:
        return "it would make up random experts; it loads this model type with --ignore experts"
    if quantized_experts and scheme.name not in ("fp8", "w4a16", "mxfp4"):
        return "it reads experts only in fp8, w4a16 and mxfp4"
    if float_experts and scheme.format != "float8_e4m3fn":
        return f"beside {scheme.name}, it fails on float experts or makes up random ones"
    return None


def attention_heads(source: Source) -> int | None:
    return source.setting(
        "num_attention_heads", "num_heads", "n_head", "n_heads", "encoder_attention_heads"
    )


def tensor_parallel_sizes(source: Source, selection: Selection, scheme: Scheme) -> list[int]:
    """The device counts that divide the heads, and leave whole blocks in every slice."""
    heads = attention_heads(source)
    key_heads = source.setting("num_key_value_heads", "num_kv_heads") or heads
    layers = {
        (roles.last_part(values.name.removesuffix(roles.WEIGHT)), values.shape)
        for values in selection.chosen
    }

    def fits(name: str, shape: tuple[int, ...], devices: int) -> bool:
        if name in roles.SPLIT_BY_COLUMNS:
            return shape[1] % (devices * (scheme.block_columns or 1)) == 0
        if name in _KEY_OR_VALUE and key_heads:  # With more devices than heads, heads are copied.
            devices = min(devices, key_heads)
        if name == "gate_up_proj":  # Each half is divided on its own.
            devices *= 2 if devices > 1 else 1
        return name not in roles.SPLIT_BY_ROWS or shape[0] % (devices * scheme.block_rows) == 0

    return [
        devices
        for devices in range(1, _MAX_DEVICES + 1)
        if (heads or devices) % devices == 0
        and (key_heads is None or key_heads % devices == 0 or devices % key_heads == 0)
        and all(fits(name, shape, devices) for name, shape in layers)
    ]
