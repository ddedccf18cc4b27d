"""What the trials of small models say of one conversion."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lowcast._models import roles, trials
from lowcast._models.trials import Outcome
from lowcast.checkpoint._formats.format import WritableFormat
from lowcast.checkpoint._layers import PlannedModel
from lowcast.checkpoint._schemes import SCHEMES
from lowcast.checkpoint._selection import Selection
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._trial_cases import Makeup, makeup_of


class Finding(NamedTuple):
    outcome: Outcome
    note: str = ""
    tried: bool = True
    # Why it fails, where that is known. With a cause, the loader must not count.
    cause: str = ""

    @property
    def is_refused(self) -> bool:
        return self.outcome == Outcome.WRONG or bool(self.cause)


@dataclass(frozen=True)
class Evidence:
    """The trials that bear on one conversion."""

    source: Source
    selection: Selection
    model: PlannedModel
    format: WritableFormat

    @cached_property
    def _trial(self) -> trials.Trial | None:
        return trials.trial_of(self.source.model_types[0])

    @cached_property
    def makeup(self) -> Makeup:
        return makeup_of(self.selection, self.model, self._trial)

    @property
    def _has_experts(self) -> bool:
        return bool(self.makeup.experts) or self.makeup.has_float_experts

    def cases(self, makeup: Makeup | None = None) -> list[str]:
        """The trials that this conversion is like, or would be like with other options."""
        cases = (makeup or self.makeup).cases() + [trials.KV_CACHE] * self.model.has_kv_cache
        return [trials.in_format(self.format.name, case) for case in cases]

    @cached_property
    def _layer_names(self) -> set[str]:
        """As a trial records them."""
        names = {roles.last_part(layer.module) for layer in self.model.layers}
        return names | {trials.EXPERTS} if self._has_experts else names

    def own_finding(self, column: str) -> Finding:
        """That of this conversion. A family that was misread in a like scheme is not trusted."""
        finding = self.finding(column, self.cases())
        if finding.outcome == Outcome.UNTRIED and self.alike(column).outcome == Outcome.WRONG:
            return Finding(Outcome.WRONG, tried=False, cause="it did in a trial of a like scheme")
        return finding

    def alike(self, column: str) -> Finding:
        """For a conversion that only some families were tried in, that of the nearest one."""
        if all(map(trials.ran_on_all, self.cases())):
            return Finding(Outcome.UNTRIED, tried=False)
        held = [scheme for scheme in SCHEMES.values() if self.format.holds(scheme)]
        cases = self.cases(self.makeup.plainest(held))
        return self.finding(column, [case for case in cases if case != trials.KV_CACHE])

    def finding(self, column: str, cases: Sequence[str]) -> Finding:
        outer, *inner = self.source.model_types
        trial = self._trial
        outcome = trial.outcome(column, cases) if trial else Outcome.UNTRIED
        if inner and not (trial and "/".join(inner) in trial.parts):
            # What went wrong with the language model alone would go wrong here too.
            alone = trials.trial_of(inner[-1])
            if alone and (self._has_experts or trials.EXPERTS not in alone.layers):
                outcome = max(outcome, alone.outcome(column, cases))
        if outcome > Outcome.UNTRIED:
            return Finding(outcome)
        if difference := self._difference(column) or (
            outcome == Outcome.UNTRIED and f"no such trial ran for the model type {outer!r}"
        ):
            return Finding(Outcome.UNTRIED, difference, tried=False)
        return Finding(outcome)

    def _difference(self, column: str) -> str | None:
        """What this model has that those of the trials did not."""
        trial, (outer, *inner) = self._trial, self.source.model_types
        if trial is None:
            return None
        # Older configs, such as Qwen2.5-VL's, hold their own language model's settings at the top.
        if "/".join(inner) not in trial.parts and (inner or f"{outer}_text" not in trial.parts):
            return f"no trial had a language model of the type {(inner or ['none'])[-1]!r}"
        if unknown := sorted(self._layer_names.difference(trial.layers)):
            return f"no trial of this model type had a layer called {unknown[0]}"
        classes = self.source.config.get("architectures")
        # vLLM has code of its own for each class, where transformers' heads share theirs.
        by_class = column.startswith("vllm") and trial.architectures and isinstance(classes, list)
        if by_class and classes and classes[0] not in trial.architectures:
            return f"no trial of this model type had the class {classes[0]}"
        return None

    def cures(self, columns: Sequence[str]) -> Iterator[str]:
        """Other options with which one of these columns is right."""

        def works(cases: Sequence[str]) -> bool:
            return any(self.finding(column, cases).outcome == Outcome.RIGHT for column in columns)

        makeup, is_mixed = self.makeup, len(self.makeup.schemes) > 1
        schemes = [
            name
            for name, each in SCHEMES.items()
            if self.format.holds(self.format.as_stored(each))
            and works(self.cases(makeup.in_one_scheme(each)))
        ]
        if schemes:
            yield f"--scheme {' or '.join(schemes[:3])}" + " for all layers" * is_mixed
        if makeup.experts and works(self.cases(makeup.with_float_experts())):
            yield "--ignore experts"
        if not is_mixed and len(self.cases()) > 1 and works(self.cases()[:1]):
            yield "one scheme for all layers"


def renames(source: Source) -> dict[str, list[str]]:
    found: dict[str, list[str]] = defaultdict(list)
    for trial in filter(None, map(trials.trial_of, source.model_types)):
        for name, others in trial.renames.items():
            found[name] += others
    return found
