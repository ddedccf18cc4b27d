"""Which of the loaders' trials a conversion is like."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from lowcast._models import roles, trials
from lowcast.checkpoint._layers import PlannedModel
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._selection import Selection


@dataclass(frozen=True)
class Makeup:
    """All that the trials tell apart in a conversion."""

    # The schemes that were asked for, outside the routed experts and within them.
    dense: frozenset[Scheme]
    experts: frozenset[Scheme]
    has_float_experts: bool
    # A dense model of a family that was tried with experts is like one that leaves them alone.
    tried_with_experts: bool
    # Some dense layers are in float by exception, or have no static scale.
    treats_layers_apart: bool

    @property
    def schemes(self) -> frozenset[Scheme]:
        return self.dense | self.experts

    def in_one_scheme(self, scheme: Scheme) -> "Makeup":
        only = frozenset([scheme])
        return replace(self, dense=self.dense and only, experts=self.experts and only)

    def with_float_experts(self) -> "Makeup":
        dense = self.dense or self.experts
        return replace(self, dense=dense, experts=frozenset(), has_float_experts=True)

    def cases(self) -> list[str]:
        if len(self.schemes) > 1:
            return self._of_a_mix()
        (scheme,) = self.schemes
        cases = [scheme.label]
        if self.treats_layers_apart:
            is_static = scheme.activations == "static"
            cases.append(trials.SOME_STATIC if is_static else trials.SOME_LAYERS)
        if not self.experts:
            return self._beside_float_experts(cases)
        if self.has_float_experts:
            return [*cases, trials.some_experts(4 if scheme.is_packed else 8)]
        if not self.dense and scheme.label in trials.TRIED_IN_EXPERTS_ALONE:
            return [trials.only_experts(scheme.label)]
        return cases

    def _of_a_mix(self) -> list[str]:
        """Each scheme where it stands, and then each kind of meeting between schemes."""
        none: frozenset[Scheme] = frozenset()
        cases = []
        for scheme in self.dense:
            cases += self.with_float_experts_if_any().in_one_scheme(scheme).cases()
        for scheme in self.experts:
            alone = replace(self, dense=none, treats_layers_apart=False)
            cases += alone.in_one_scheme(scheme).cases()
        if len(self.dense) > 1:
            is_packed = any(scheme.is_packed for scheme in self.dense)
            cases += self._beside_float_experts([trials.mixed(4 if is_packed else 8)])
        if self.dense and self.experts and self.dense != self.experts:
            cases.append(trials.EXPERTS_APART)
        if len(self.experts) > 1:
            cases.append(trials.MIXED_EXPERTS)
        return sorted(set(cases))

    def with_float_experts_if_any(self) -> "Makeup":
        return self.with_float_experts() if self.experts else self

    def _beside_float_experts(self, cases: list[str]) -> list[str]:
        has_experts = self.has_float_experts or self.tried_with_experts or self.experts
        return list(map(trials.float_experts, cases)) if has_experts else cases

    def plainest(self, held: Collection[Scheme]) -> "Makeup":
        """The same layers in the scheme that is stored most alike, and that every family tried."""
        packed, plain = SCHEMES["w4a16"], SCHEMES["w8a8"]
        is_packed = any(scheme.is_packed for scheme in self.experts or self.dense)
        like = self.in_one_scheme(packed if is_packed and packed in held else plain)
        return replace(like, treats_layers_apart=self.treats_layers_apart or len(self.dense) > 1)


def makeup_of(selection: Selection, model: PlannedModel, trial: trials.Trial | None) -> Makeup:
    dense, experts, apart = set(), set(), False
    for layer in model.layers:
        choice = selection.choices[layer.weight.name]
        if roles.ROUTED_EXPERT.match(layer.module):
            experts.add(choice.asked)
        else:
            dense.add(choice.asked)
            apart |= layer.scheme != choice.scheme
    in_float = set(model.float_modules)
    for name, reason in selection.reasons.items():
        module = name.removesuffix(roles.WEIGHT)
        apart |= reason.is_exception and module in in_float and not _is_expert(module)
    tried_with_experts = trial is not None and trials.EXPERTS in trial.layers
    has_float_experts = any(map(_is_expert, in_float))
    return Makeup(
        frozenset(dense), frozenset(experts), has_float_experts, tried_with_experts, apart
    )


def _is_expert(module: str) -> bool:
    return bool(roles.ROUTED_EXPERT.match(module)) or module.endswith(".experts")
