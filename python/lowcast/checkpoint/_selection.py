"""Decides which tensors are quantized, and gives a reason for each of the others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from lowcast._models import roles
from lowcast._models.conv1d import reveals_conv1d
from lowcast._models.families import family_of
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint import _experts
from lowcast.checkpoint._chooser import Choice, Chooser, Reason
from lowcast.checkpoint._layer_rules import refuse_split_sets
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import FLOAT_DTYPES, StreamedTensor


@dataclass(frozen=True)
class Selection:
    # That of --scheme, with the group size that was chosen.
    scheme: Scheme
    # Those that apply to this model.
    rules: Sequence[roles.Rule]
    # Every tensor of the output before it is quantized, in the order of the source.
    tensors: list[StreamedTensor]
    # By tensor name. Those that are not here are quantized.
    reasons: dict[str, Reason]
    # The modules of experts that stay fused and in float.
    fused_float_experts: list[str]
    # By tensor name, for those that are quantized.
    choices: dict[str, Choice] = field(default_factory=dict)

    @property
    def schemes(self) -> dict[str, Scheme]:
        return {name: choice.scheme for name, choice in self.choices.items()}

    @property
    def chosen(self) -> list[StreamedTensor]:
        return [tensor for tensor in self.tensors if tensor.name not in self.reasons]


def select(source: Source, options: Options) -> Selection:
    """A scheme with several group sizes takes the first that no later one improves on."""
    _refuse_conv1d(source)
    sized = {scheme: scheme for scheme in options.schemes}
    chooser = Chooser(source, options, sized)
    best, wanted = _select(source, chooser), chooser.wanted
    for scheme in options.schemes:
        latest = scheme
        for candidate in list(scheme.with_each_group_size())[1:]:
            if latest not in chooser.misfits:
                break
            latest, chooser = candidate, Chooser(source, options, sized | {scheme: candidate})
            selection = _select(source, chooser)
            if len(selection.choices) > len(best.choices):
                best, wanted, sized = selection, chooser.wanted, sized | {scheme: candidate}
    refuse_split_sets(source.name, wanted)
    _refuse_if_nothing(source, best)
    return best


def _select(source: Source, chooser: Chooser) -> Selection:
    layers: dict[str, dict[str, StreamedTensor]] = defaultdict(dict)
    for tensor in source.tensors:
        if tensor.dtype in FLOAT_DTYPES and _experts.holds_many_experts(source, tensor):
            layers[_experts.owner(tensor.name)][tensor.name] = tensor

    selection = Selection(chooser.scheme, chooser.rules, [], {}, [])
    replacements: dict[str, list[StreamedTensor]] = {}
    for prefix, tensors in layers.items():
        parts = _plan_experts(source, prefix, tensors, chooser, selection)
        replacements |= {name: [] for name in tensors}
        replacements[next(iter(tensors))] = parts
    for tensor in source.tensors:
        selection.tensors.extend(replacements.get(tensor.name, [tensor]))
    selection.reasons.update(
        chooser.reasons([tensor for tensor in source.tensors if tensor.name not in replacements])
    )
    selection.choices.update((each.name, chooser.choices[each.name]) for each in selection.chosen)
    chooser.refuse_unused_patterns(selection.reasons)
    return selection


def _plan_experts(
    source: Source,
    prefix: str,
    tensors: dict[str, StreamedTensor],
    chooser: Chooser,
    selection: Selection,
) -> list[StreamedTensor]:
    """What takes the place of one layer's fused experts. Reasons for float go in `selection`."""
    by_name = [chooser.by_name(name.removesuffix(WEIGHT)) for name in (prefix, *tensors)]
    reason = next(filter(None, by_name), None)
    try:
        parts = _experts.split(source, prefix, tensors)
    except ValueError:
        if reason is None:
            raise
        parts = []
    reasons = chooser.reasons(parts, prefix)
    weights = [part.name for part in parts if part.name.endswith(WEIGHT)]
    if reason:
        reasons |= dict.fromkeys(weights, reason)
    reason = reason or reasons.get(weights[0])
    if reason is None or (chooser.splits_float_experts and parts):
        selection.reasons.update(reasons)
        return parts
    selection.reasons.update(dict.fromkeys(tensors, reason))
    selection.fused_float_experts.append(prefix)
    return list(tensors.values())


def _refuse_conv1d(source: Source) -> None:
    family = family_of(source.model_types)
    if family.conv1d or any(reveals_conv1d(each.name, each.shape) for each in source.tensors):
        raise ValueError(
            f"{source.name}: the model type {source.config.get('model_type')!r} stores its weights "
            "transposed, as Conv1D, and no loader takes those quantized"
        )


def _refuse_if_nothing(source: Source, selection: Selection) -> None:
    if len(selection.reasons) < len(selection.tensors):
        return
    matrices = [(v, selection.reasons[v.name]) for v in selection.tensors if len(v.shape) > 1]
    matrices.sort(key=lambda item: -item[0].stored_bytes)
    misfits = [item for item in matrices if item[1].remedy]
    causes: dict[Reason, str] = {}
    for tensor, reason in misfits[:1] or matrices:
        remedy = f"; try {reason.remedy}" if reason.remedy else ""
        causes.setdefault(reason, f"{tensor.name}: {reason.text}{remedy}")
    raise ValueError(
        f"{source.name}: nothing can be quantized as {selection.scheme.name} "
        f"({'; '.join(list(causes.values())[:3]) or 'there is no matrix'})"
    )
