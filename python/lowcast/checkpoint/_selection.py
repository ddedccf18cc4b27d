"""Decides which tensors are quantized, and gives a reason for each of the others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowcast._models import roles
from lowcast._models.conv1d import reveals_conv1d
from lowcast._models.families import Family, family_of
from lowcast._models.patterns import compile_pattern
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint import _experts
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import FLOAT_DTYPES, MAX_COLUMNS, StreamedTensor


class Reason(NamedTuple):
    text: str
    remedy: str | None = None
    # It would have been quantized, but for the user's wish or its shape.
    is_exception: bool = False


UNKNOWN = Reason("not a projection that lowcast knows")
EMBEDDING = Reason("embedding")
VECTOR = Reason("norm, bias or other vector")
NOT_A_MATRIX = Reason("convolution, or not a matrix")


@dataclass(frozen=True)
class Selection:
    # With the group size that was chosen.
    scheme: Scheme
    # Those that apply to this model.
    rules: Sequence[roles.Rule]
    # Every tensor of the output before it is quantized, in the order of the source.
    tensors: list[StreamedTensor]
    # By tensor name. Those that are not here are quantized.
    reasons: dict[str, Reason]
    # The modules of experts that stay fused and in float.
    fused_float_experts: list[str]

    @property
    def chosen(self) -> list[StreamedTensor]:
        return [tensor for tensor in self.tensors if tensor.name not in self.reasons]


def select(
    source: Source, scheme: Scheme, ignore: Sequence[str], *, split_float_experts: bool
) -> Selection:
    """If the scheme has several group sizes, it takes the first that no later one improves on."""
    family = family_of(source.model_types)
    _refuse_conv1d(source, family)
    split_float_experts |= bool(family.experts and family.experts.split_when_quantized)
    rules, best = _rules(source, family), None
    for candidate in scheme.with_each_group_size():
        chooser = _Chooser(candidate, family, rules, ignore)
        selection = _select(source, chooser, split_float_experts)
        if best is None or len(selection.chosen) > len(best.chosen):
            best = selection
        if not any(reason.remedy for reason in selection.reasons.values()):
            break
    assert best is not None
    _refuse_if_nothing(source, best)
    return best


def _rules(source: Source, family: Family) -> list[roles.Rule]:
    """A vision or audio encoder is no tower if the model has nothing else."""
    modules = (tensor.name.removesuffix(WEIGHT) for tensor in source.tensors)
    has_more = any(
        roles.is_projection(module, family.projections) and not roles.TOWER.pattern.match(module)
        for module in modules
    )
    return [rule for rule in roles.RULES if has_more or rule is not roles.TOWER]


def _select(source: Source, chooser: "_Chooser", split_float_experts: bool) -> Selection:
    layers: dict[str, dict[str, StreamedTensor]] = defaultdict(dict)
    for tensor in source.tensors:
        if tensor.dtype in FLOAT_DTYPES and _experts.holds_many_experts(source, tensor):
            layers[_experts.owner(tensor.name)][tensor.name] = tensor

    selection = Selection(chooser.scheme, chooser.rules, [], {}, [])
    replacements: dict[str, list[StreamedTensor]] = {}
    for prefix, tensors in layers.items():
        parts = _plan_experts(source, prefix, tensors, chooser, selection, split_float_experts)
        replacements |= {name: [] for name in tensors}
        replacements[next(iter(tensors))] = parts
    for tensor in source.tensors:
        selection.tensors.extend(replacements.get(tensor.name, [tensor]))
    selection.reasons.update(
        chooser.reasons([tensor for tensor in source.tensors if tensor.name not in replacements])
    )
    chooser.refuse_unused_patterns()
    return selection


class _Chooser:
    def __init__(
        self, scheme: Scheme, family: Family, rules: Sequence[roles.Rule], ignore: Sequence[str]
    ) -> None:
        self.scheme = scheme
        self.rules = rules
        self._family = family
        self._patterns = {
            pattern: compile_pattern("ignore", pattern, suffix=WEIGHT) for pattern in ignore
        }
        self._unused = dict.fromkeys(ignore)
        self._ignored("lm_head")  # It is right to name it, though a tied one is in no file.

    def by_name(self, module: str) -> Reason | None:
        pattern = self._ignored(module)
        if rule := roles.rule_for(module, self.rules):
            return Reason(rule.reason)
        if roles.ends_with(module, self._family.in_float):
            return Reason(roles.NEEDED_IN_FLOAT.reason)
        return None if pattern is None else Reason(f"ignored by {pattern}", is_exception=True)

    def reasons(self, tensors: Sequence[StreamedTensor]) -> dict[str, Reason]:
        """Why each tensor that stays in float does."""
        own = {v.name: reason for v in tensors if (reason := self._own_reason(v))}
        causes: dict[str, Reason] = {}
        for name, reason in own.items():
            module = name.removesuffix(WEIGHT)
            if name.endswith(WEIGHT) and roles.is_projection(module, self._family.projections):
                text = f"fused with {roles.last_part(module)}: {reason.text}"
                causes.setdefault(roles.fusion_key(module), reason._replace(text=text))
        for tensor in tensors if causes else ():
            if cause := causes.get(roles.fusion_key(tensor.name.removesuffix(WEIGHT))):
                own.setdefault(tensor.name, cause)
        return own

    def refuse_unused_patterns(self) -> None:
        for pattern in self._unused:
            raise ValueError(f"ignore {pattern!r} matches no module of the model")

    def _ignored(self, module: str) -> str | None:
        matching = [pattern for pattern, test in self._patterns.items() if test(module)]
        for pattern in matching:
            self._unused.pop(pattern, None)
        return matching[0] if matching else None

    def _own_reason(self, tensor: StreamedTensor) -> Reason | None:
        module = tensor.name.rpartition(".")[0]
        by_name = self.by_name(module)
        if tensor.dtype not in FLOAT_DTYPES:
            return Reason(f"stored as {tensor.dtype.name}")
        if len(tensor.shape) < 2 or tensor.name.endswith("bias"):
            return VECTOR
        is_matrix = len(tensor.shape) == 2 and tensor.name.endswith(WEIGHT)
        if not (is_matrix and roles.is_projection(module, self._family.projections)):
            if roles.is_embedding(tensor.name.removesuffix(WEIGHT)):
                return EMBEDDING
            if len(tensor.shape) > 2:
                return NOT_A_MATRIX
            return by_name._replace(is_exception=False) if by_name else UNKNOWN
        if by_name:
            return by_name
        if 0 in tensor.shape or tensor.shape[1] > MAX_COLUMNS:
            return Reason(f"empty, or of over {MAX_COLUMNS:,} columns", is_exception=True)
        if misfit := self.scheme.misfit(tensor.shape):
            return Reason(misfit, self.scheme.remedy(tensor.shape), is_exception=True)
        return None


def _plan_experts(
    source: Source,
    prefix: str,
    tensors: dict[str, StreamedTensor],
    chooser: _Chooser,
    selection: Selection,
    split_float: bool,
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
    reasons = chooser.reasons(parts)
    weights = [part.name for part in parts if part.name.endswith(WEIGHT)]
    if reason:
        reasons |= dict.fromkeys(weights, reason)
    reason = reason or reasons.get(weights[0])
    if reason is None or (split_float and parts):
        selection.reasons.update(reasons)
        return parts
    selection.reasons.update(dict.fromkeys(tensors, reason))
    selection.fused_float_experts.append(prefix)
    return list(tensors.values())


def _refuse_conv1d(source: Source, family: Family) -> None:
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
