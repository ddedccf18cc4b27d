"""Decides which tensors are quantized, and gives a reason for each of the others."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowcast._models import roles
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint import _experts
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._values import FLOAT_DTYPES, MAX_COLUMNS, Values

# Their Conv1D weights are [in, out]. A square one looks like any other weight.
_CONV1D_MODELS = frozenset({"gpt2", "openai-gpt", "imagegpt", "clvp", "decision_transformer"})


class Reason(NamedTuple):
    text: str
    remedy: str | None = None


UNKNOWN = Reason("not a projection that lowcast knows")


@dataclass(frozen=True)
class Selection:
    # Every tensor of the output before it is quantized, in the order of the source.
    values: list[Values]
    # By tensor name. Those that are not here are quantized.
    reasons: dict[str, Reason]
    # The modules of single experts that a loader will build, but that stay fused and in float.
    fused_float_modules: list[str]

    @property
    def chosen(self) -> list[Values]:
        return [values for values in self.values if values.name not in self.reasons]


def select(
    source: Source, scheme: Scheme, ignore: Sequence[str], *, split_float_experts: bool
) -> Selection:
    _refuse_conv1d(source)
    judge = _Judge(scheme, ignore)
    layers: dict[str, dict[str, Values]] = defaultdict(dict)
    for values in source.values:
        if values.dtype in FLOAT_DTYPES and _experts.holds_many_experts(source, values):
            layers[_experts.owner(values.name)][values.name] = values

    selection = Selection([], {}, [])
    replacements: dict[str, list[Values]] = {}
    for prefix, tensors in layers.items():
        parts = _plan_experts(source, prefix, tensors, judge, selection, split_float_experts)
        replacements |= {name: [] for name in tensors}
        replacements[next(iter(tensors))] = parts
    for values in source.values:
        selection.values.extend(replacements.get(values.name, [values]))
    selection.reasons.update(
        judge.reasons([values for values in source.values if values.name not in replacements])
    )
    judge.refuse_unused_patterns()
    _refuse_if_nothing(source, scheme, selection)
    return selection


class _Judge:
    def __init__(self, scheme: Scheme, ignore: Sequence[str]) -> None:
        self._scheme = scheme
        self._patterns = {pattern: roles.compile_ignore(pattern) for pattern in ignore}
        self._unused = dict.fromkeys(ignore)
        self._ignored("lm_head")  # It is right to name it, though a tied one is in no file.

    def by_name(self, module: str) -> Reason | None:
        pattern = self._ignored(module)
        if rule := roles.rule_for(module):
            return Reason(rule.reason)
        return None if pattern is None else Reason(f"ignored by {pattern}")

    def reasons(self, tensors: Sequence[Values]) -> dict[str, Reason]:
        """Why each tensor that stays in float does."""
        own = {v.name: reason for v in tensors if (reason := self._own_reason(v))}
        causes: dict[str, Reason] = {}
        for name, reason in own.items():
            module = name.removesuffix(WEIGHT)
            if name.endswith(WEIGHT) and roles.is_projection(module):
                text = f"fused with {roles.last_part(module)}: {reason.text}"
                causes.setdefault(roles.fusion_key(module), reason._replace(text=text))
        for values in tensors if causes else ():
            if cause := causes.get(roles.fusion_key(values.name.removesuffix(WEIGHT))):
                own.setdefault(values.name, cause)
        return own

    def refuse_unused_patterns(self) -> None:
        for pattern in self._unused:
            raise ValueError(f"ignore {pattern!r} matches no module of the model")

    def _ignored(self, module: str) -> str | None:
        matching = [pattern for pattern, test in self._patterns.items() if test(module)]
        for pattern in matching:
            self._unused.pop(pattern, None)
        return matching[0] if matching else None

    def _own_reason(self, values: Values) -> Reason | None:
        module = values.name.rpartition(".")[0]
        by_name = self.by_name(module)
        if values.dtype not in FLOAT_DTYPES:
            return Reason(f"stored as {values.dtype.name}")
        if len(values.shape) < 2 or values.name.endswith("bias"):
            return Reason("norm, bias or other vector")
        if by_name:
            return by_name
        is_matrix = len(values.shape) == 2 and values.name.endswith(WEIGHT)
        if not (is_matrix and roles.is_projection(module)):
            if roles.is_embedding(module):
                return Reason("embedding")
            return UNKNOWN if len(values.shape) == 2 else Reason("convolution, or not a matrix")
        if 0 in values.shape or values.shape[1] > MAX_COLUMNS:
            return Reason(f"empty, or of over {MAX_COLUMNS:,} columns")
        if misfit := self._scheme.misfit(values.shape):
            return Reason(misfit, self._scheme.remedy(values.shape))
        return None


def _plan_experts(
    source: Source,
    prefix: str,
    tensors: dict[str, Values],
    judge: _Judge,
    selection: Selection,
    split_float: bool,
) -> list[Values]:
    """What takes the place of one layer's fused experts. Reasons for float go in `selection`."""
    by_name = [judge.by_name(name.removesuffix(WEIGHT)) for name in (prefix, *tensors)]
    reason = next(filter(None, by_name), None)
    try:
        parts = _experts.split(source, prefix, tensors)
    except ValueError:
        if reason is None:
            raise
        parts = []
    reasons = judge.reasons(parts)
    weights = [part.name for part in parts if part.name.endswith(WEIGHT)]
    if reason:
        reasons |= dict.fromkeys(weights, reason)
    reason = reason or reasons.get(weights[0])
    if reason is None or (split_float and parts):
        selection.reasons.update(reasons)
        return parts
    selection.reasons.update(dict.fromkeys(tensors, reason))
    selection.fused_float_modules.extend(name.removesuffix(WEIGHT) for name in weights)
    return list(tensors.values())


def _refuse_conv1d(source: Source) -> None:
    # c_attn makes q, k and v at once, so it has more outputs than inputs.
    is_transposed = (
        values.name.endswith("c_attn.weight") and values.rows < values.columns
        for values in source.values
    )
    if source.model_types & _CONV1D_MODELS or any(is_transposed):
        raise ValueError(
            f"{source.name}: the model type {source.config.get('model_type')!r} stores its weights "
            "transposed, as Conv1D, and no loader takes those quantized"
        )


def _refuse_if_nothing(source: Source, scheme: Scheme, selection: Selection) -> None:
    if len(selection.reasons) < len(selection.values):
        return
    matrices = [(v, selection.reasons[v.name]) for v in selection.values if len(v.shape) > 1]
    matrices.sort(key=lambda item: -item[0].stored_bytes)
    misfits = [item for item in matrices if item[1].remedy]
    causes: dict[Reason, str] = {}
    for values, reason in misfits[:1] or matrices:
        remedy = f"; try {reason.remedy}" if reason.remedy else ""
        causes.setdefault(reason, f"{values.name}: {reason.text}{remedy}")
    raise ValueError(
        f"{source.name}: nothing can be quantized as {scheme.name} "
        f"({'; '.join(list(causes.values())[:3]) or 'there is no matrix'})"
    )
