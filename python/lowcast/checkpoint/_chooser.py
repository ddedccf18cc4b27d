"""Decides for one tensor, by its name and its shape, which scheme it gets or why it gets none."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lowcast._models import roles
from lowcast._models.families import Family, family_of
from lowcast._models.patterns import compile_pattern
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint import _experts
from lowcast.checkpoint._formats import DEFAULT_FORMAT
from lowcast.checkpoint._formats.format import Place
from lowcast.checkpoint._layer_rules import LayerRule, RuleMatcher
from lowcast.checkpoint._options import Options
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


class Choice(NamedTuple):
    """A layer's scheme, and where that came from."""

    scheme: Scheme
    # It differs if the format has a substitute there, for this reason.
    asked: Scheme
    why: str | None
    rule: LayerRule | None


class Chooser:
    def __init__(self, source: Source, options: Options, sized: Mapping[Scheme, Scheme]) -> None:
        """`sized` gives each scheme of the options its group size."""
        self._family = family = family_of(source.model_types)
        self._options, self._sized = options, sized
        self.scheme = sized[options.scheme]
        self.rules = [] if options.takes_every_matrix else _rules(source, family)
        self.splits_float_experts = options.writer.splits_float_experts or bool(
            family.experts
            and family.experts.split_when_quantized
            and options.format == DEFAULT_FORMAT
        )
        # By tensor name. Some may yet stay in float, with the layers that they are fused with.
        self.choices: dict[str, Choice] = {}
        # By module, whether its shape fits or not.
        self.wanted: dict[str, Scheme] = {}
        # The schemes that some layer did not fit.
        self.misfits: set[Scheme] = set()
        self._has_experts = any(
            roles.ROUTED_EXPERT.match(tensor.name.removesuffix(WEIGHT))
            or _experts.holds_many_experts(source, tensor)
            for tensor in source.tensors
        )
        self._matcher = RuleMatcher(options.layers)
        self._patterns = {
            pattern: compile_pattern("ignore", pattern, suffix=WEIGHT) for pattern in options.ignore
        }
        self._unused = dict.fromkeys(options.ignore)
        self._ignored("lm_head")  # It is right to name it, though a tied one is in no file.

    def by_name(self, module: str) -> Reason | None:
        pattern = self._ignored(module)
        if rule := roles.rule_for(module, self.rules):
            return Reason(rule.reason)
        if roles.ends_with(module, self._family.in_float):
            return Reason(roles.NEEDED_IN_FLOAT.reason)
        return None if pattern is None else Reason(f"ignored by {pattern}", is_exception=True)

    def reasons(self, tensors: Sequence[StreamedTensor], *aliases: str) -> dict[str, Reason]:
        """Why each tensor that stays in float does. A rule for an alias holds for them all."""
        own = {v.name: reason for v in tensors if (reason := self._own_reason(v, aliases))}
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

    def refuse_unused_patterns(self, reasons: Mapping[str, Reason]) -> None:
        for pattern in self._unused:
            raise ValueError(f"ignore {pattern!r} matches no module of the model")
        in_float = [(name.removesuffix(WEIGHT), reason.text) for name, reason in reasons.items()]
        self._matcher.refuse_unmatched([*in_float, ("lm_head", roles.HEAD.reason)])

    def _ignored(self, module: str) -> str | None:
        matching = [pattern for pattern, test in self._patterns.items() if test(module)]
        for pattern in matching:
            self._unused.pop(pattern, None)
        return matching[0] if matching else None

    def _own_reason(self, tensor: StreamedTensor, aliases: Sequence[str]) -> Reason | None:
        module = tensor.name.rpartition(".")[0]
        by_name = self.by_name(module)
        if tensor.dtype not in FLOAT_DTYPES:
            return Reason(f"stored as {tensor.dtype.name}")
        if len(tensor.shape) < 2 or tensor.name.endswith("bias"):
            return VECTOR
        is_matrix = len(tensor.shape) == 2 and tensor.name.endswith(WEIGHT)
        is_known = roles.is_projection(module, self._family.projections)
        if not (is_matrix and (is_known or self._options.takes_every_matrix)):
            if roles.is_embedding(tensor.name.removesuffix(WEIGHT)):
                return EMBEDDING
            if len(tensor.shape) > 2:
                return NOT_A_MATRIX
            return by_name._replace(is_exception=False) if by_name else UNKNOWN
        if by_name and not by_name.is_exception:
            return by_name
        stack = [tensor.origin.name.removesuffix(WEIGHT)] if aliases else []
        rule = self._matcher.first(module, *aliases, *stack)
        return by_name or self._choose(tensor, module, rule)

    def _choose(self, tensor: StreamedTensor, module: str, rule: LayerRule | None) -> Reason | None:
        if 0 in tensor.shape or tensor.shape[1] > MAX_COLUMNS:
            return Reason(f"empty, or of over {MAX_COLUMNS:,} columns", is_exception=True)
        options, writer = self._options, self._options.writer
        named = self._sized[rule.scheme] if rule else self.scheme
        asked = (options.assigned or {}).get(module, named)
        if options.keeps_source_floats and not (rule or tensor.is_decoded):
            return Reason("in float in the source", is_exception=True)
        place = Place(module, rule is not None, self._has_experts)
        scheme, why = writer.substitute(asked, place) or (asked, None)
        if scheme is None:
            return Reason(str(why))
        self.wanted[module] = scheme
        if misfit := writer.misfit(scheme, module, tensor.shape, options.loaders_that_count):
            self.misfits.add(asked)
            option = f"--layers {rule.pattern}=" if rule else "--scheme "
            remedy = writer.remedy(scheme, module, tensor.shape, option)
            return Reason(misfit, remedy, is_exception=True)
        self.choices[tensor.name] = Choice(scheme, asked, why, rule)
        return None


def _rules(source: Source, family: Family) -> list[roles.Rule]:
    """A vision or audio encoder is no tower if the model has nothing else."""
    modules = (tensor.name.removesuffix(WEIGHT) for tensor in source.tensors)
    has_more = any(
        roles.is_projection(module, family.projections) and not roles.TOWER.pattern.match(module)
        for module in modules
    )
    return [rule for rule in roles.RULES if has_more or rule is not roles.TOWER]
