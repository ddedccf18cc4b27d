"""What the loaders' source code says of schemes and shapes, whatever the model's family."""

from collections.abc import Iterator

from lowcast._models import roles
from lowcast._models.trials import Outcome
from lowcast.checkpoint._layers import PlannedModel
from lowcast.checkpoint._schemes import SCHEMES, Scheme

_VLLM_GROUP_SIZES = (32, 64, 128)


def of_fused_experts(model: PlannedModel) -> tuple[Outcome, str] | None:
    """What transformers does with experts that it joins into one tensor, if that is not right."""
    schemes = _of_experts(model)
    if any(scheme.has_global_scale for scheme in schemes):
        return Outcome.WRONG, "it drops the global scale of NVFP4 experts"
    if len({(each.format, *_layout(each)) for each in schemes}) > 1:
        return Outcome.WRONG, "it reads the experts of all layers by one scheme"
    if not all(scheme.symmetric for scheme in schemes):
        return Outcome.RAISES, "it reads no zero points of experts"
    return None


def can_unpack_at_load(model: PlannedModel) -> bool:
    """When told to, transformers decodes all dense layers by the scheme of the first."""
    dense = {layer.scheme for layer in model.layers if not roles.ROUTED_EXPERT.match(layer.module)}
    return len(set(map(_layout, dense))) <= 1


def _layout(scheme: Scheme) -> tuple[object, ...]:
    """Codes that are not packed show their format by their type."""
    packed_format = scheme.is_packed and scheme.format
    scales = (scheme.block_rows, scheme.block_columns, scheme.microscaling, scheme.symmetric)
    return packed_format, scheme.has_global_scale, *scales


def of_vllm_kernels(model: PlannedModel) -> str | None:
    """Why no kernel of vLLM takes some layer."""
    kinds = {
        (layer.scheme, layer.weight.columns, bool(roles.ROUTED_EXPERT.match(layer.module)))
        for layer in model.layers
    }
    causes = set()
    for scheme, columns, is_expert in kinds:
        usual = SCHEMES[scheme.name]
        if scheme.group_size not in (None, *_VLLM_GROUP_SIZES):
            causes.add("its kernels take groups of 32, 64 and 128")
        elif usual.group_size and scheme.group_size not in (None, *usual.group_sizes):
            causes.add(f"its kernels take {scheme.name} in groups of {usual.group_size}")
        elif is_expert and columns % (multiple := expert_columns(scheme)):
            causes.add(f"its kernels take {scheme.name} experts in multiples of {multiple} columns")
    return min(causes, default=None)


def expert_columns(scheme: Scheme) -> int:
    """vLLM's kernel for integer experts and FP8 inputs works on tiles of this many columns."""
    return 256 if scheme.is_integer and scheme.input_format == "float8_e4m3fn" else 1


def of_ascend_schemes(model: PlannedModel) -> str | None:
    """Why vllm-ascend has no method for some layer of a compressed-tensors model."""
    for scheme in model.schemes:
        is_plain_int4 = scheme.bits == 4 and scheme.symmetric and not scheme.activations
        if scheme.has_global_scale or (
            scheme.is_packed and scheme.is_integer and not is_plain_int4
        ):
            return f"it has no {scheme.label} in this format"
    return None


def hardware_notes(loader: str, model: PlannedModel) -> Iterator[str]:
    for scheme in model.schemes:
        if loader == "vllm-ascend":
            if not scheme.is_integer:
                yield "only an Ascend 950 runs float codes"
        elif scheme.microscaling:
            yield "on Blackwell GPUs it quantizes the activations too"
        elif scheme.format == scheme.input_format == "int8":
            yield "int8 is reported to fail on Blackwell GPUs"
        elif scheme.activations == "local":
            yield "only Blackwell GPUs multiply in FP4"
        elif expert_columns(scheme) > 1:
            yield f"only Hopper GPUs run {scheme.name}"
    by_row = (each.takes_zero_points and not each.group_size for each in _of_experts(model))
    if loader == "vllm" and any(by_row):
        yield "experts with no --group-size need an NVIDIA GPU"


def _of_experts(model: PlannedModel) -> set[Scheme]:
    return {layer.scheme for layer in model.layers if roles.ROUTED_EXPERT.match(layer.module)}
