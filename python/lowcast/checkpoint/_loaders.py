"""Whether each loader takes an output, by what it did with a small model of the same family."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lowcast._models import roles, trials
from lowcast._models.trials import Outcome
from lowcast.checkpoint import _tensor_parallel, _usage
from lowcast.checkpoint._formats import FORMATS
from lowcast.checkpoint._formats.format import WritableFormat
from lowcast.checkpoint._layers import PlannedModel
from lowcast.checkpoint._report import Loader
from lowcast.checkpoint._schemes import SCHEMES
from lowcast.checkpoint._selection import Selection
from lowcast.checkpoint._source import Source

_TITLES = {"transformers": "transformers", "vllm": "vLLM", "vllm-ascend": "vllm-ascend"}
_VLLM_GROUP_SIZES = (32, 64, 128)
_WITHOUT_GENERATION = re.compile(r"((?<!LMHead)Model|ForSequenceClassification)$")


class Finding(NamedTuple):
    outcome: Outcome
    note: str = ""
    tried: bool = True


@dataclass(frozen=True)
class Verdicts:
    loaders: tuple[Loader, ...]
    tensor_parallel_sizes: tuple[int, ...]
    unpack_at_load: bool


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
    def _experts(self) -> tuple[bool, bool]:
        """Whether some routed experts are quantized, and whether some are in float."""
        in_float = self.model.float_modules
        return (
            any(roles.ROUTED_EXPERT.match(layer.module) for layer in self.model.layers),
            any(map(roles.ROUTED_EXPERT.match, in_float))
            or any(module.endswith(".experts") for module in in_float),
        )

    def cases(self, scheme: str | None = None, *, float_experts: bool = False) -> list[str]:
        """The trials that this conversion is like, or would be like with other options."""
        scheme = scheme or self.model.scheme.name
        quantized, in_float = self._experts
        apart = (
            trials.SOME_STATIC if SCHEMES[scheme].activations == "static" else trials.SOME_LAYERS
        )
        cases = [scheme, apart] if self._treats_some_layers_apart else [scheme]
        # A dense model of a family that was tried with experts is like one that leaves them alone.
        may_have_experts = in_float or (self._trial and trials.EXPERTS in self._trial.layers)
        if (may_have_experts and not quantized) or float_experts:
            cases = list(map(trials.float_experts, cases))
        elif in_float:
            cases.append(trials.some_experts(SCHEMES[scheme].bits))
        elif SCHEMES[scheme].group_sizes and self._has_only_experts:
            cases = [trials.only_experts(scheme)]  # vllm-ascend has int4 for nothing else.
        return [trials.in_format(self.format.name, case) for case in cases]

    @cached_property
    def _layer_names(self) -> set[str]:
        """As a trial records them."""
        names = {roles.last_part(layer.module) for layer in self.model.layers}
        return names | {trials.EXPERTS} if any(self._experts) else names

    @cached_property
    def _has_only_experts(self) -> bool:
        return all(roles.ROUTED_EXPERT.match(layer.module) for layer in self.model.layers)

    @cached_property
    def _treats_some_layers_apart(self) -> bool:
        exceptions = (
            name.removesuffix(roles.WEIGHT)
            for name, reason in self.selection.reasons.items()
            if reason.is_exception
        )
        others = (layer.module for layer in self.model.layers if layer.scheme != self.model.scheme)
        float_modules = set(self.model.float_modules)
        return any(
            not roles.ROUTED_EXPERT.match(module)
            for module in (*(name for name in exceptions if name in float_modules), *others)
        )

    def finding(self, column: str, cases: Sequence[str]) -> Finding:
        outer, *inner = self.source.model_types
        trial = self._trial
        outcome = trial.outcome(column, cases) if trial else Outcome.UNTRIED
        if inner and not (trial and "/".join(inner) in trial.parts):
            # What went wrong with the language model alone would go wrong here too.
            alone = trials.trial_of(inner[-1])
            if alone and (any(self._experts) or trials.EXPERTS not in alone.layers):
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

        others = [name for name, each in SCHEMES.items() if self.format.holds(each)]
        if schemes := [name for name in others if works(self.cases(name))]:
            yield f"--scheme {' or '.join(schemes[:3])}"
        if self._experts[0] and works(self.cases(float_experts=True)):
            yield "--ignore experts"
        if len(self.cases()) > 1 and works(self.cases()[:1]):
            yield "one scheme for all layers"


def renames(source: Source) -> dict[str, list[str]]:
    found: dict[str, list[str]] = defaultdict(list)
    for trial in filter(None, map(trials.trial_of, source.model_types)):
        for name, others in trial.renames.items():
            found[name] += others
    return found


def judge(evidence: Evidence, counting: Collection[str]) -> Verdicts:
    """Raises ValueError if a loader that counts would run a wrong model with no error."""
    sizes = _tensor_parallel.sizes(evidence.source, evidence.model)
    in_transformers, unpack_at_load = _in_transformers(evidence)
    findings = {
        "transformers": in_transformers,
        "vllm": _in_vllm(evidence, "vllm", sizes),
        "vllm-ascend": _in_vllm(evidence, "vllm-ascend", sizes),
    }
    for loader in findings.keys() - evidence.format.loaders:
        findings[loader] = Finding(Outcome.RAISES, "it does not read this format", tried=False)
    for loader in counting:
        if loader in findings and findings[loader].outcome == Outcome.WRONG:
            raise ValueError(_refusal(evidence, loader, findings))
    loaders = tuple(_loader(evidence, name, finding) for name, finding in findings.items())
    column = "vllm" if "vllm" in evidence.format.loaders else "vllm-ascend"
    case = trials.in_format(evidence.format.name, trials.TENSOR_PARALLEL)
    if evidence.finding(column, [case]).outcome > Outcome.UNTRIED:
        sizes = sizes[:1]
    return Verdicts(loaders, tuple(sizes), unpack_at_load)


def _in_transformers(evidence: Evidence) -> tuple[Finding, bool]:
    cases = evidence.cases()
    plain, unpacking = (evidence.finding(each, cases) for each in _columns("transformers"))
    # Unpacking depends on no module's name, which makes it the safer way for an untried family.
    wins_a_tie = unpacking.outcome == Outcome.UNTRIED or _may_embed_sentences(evidence.source)
    if plain.outcome < unpacking.outcome or (plain.outcome == unpacking.outcome and not wins_a_tie):
        return plain, False
    if unpacking.outcome == Outcome.RIGHT and evidence.model.scheme.activations:
        unpacking = unpacking._replace(note="it keeps the activations in float")
    return unpacking, True


def _may_embed_sentences(source: Source) -> bool:
    """sentence-transformers calls a model in a way that skips the hook that unpacks it."""
    classes = source.config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    return "modules.json" in source.files or bool(_WITHOUT_GENERATION.search(name))


def _in_vllm(evidence: Evidence, loader: str, sizes: Sequence[int]) -> Finding:
    finding, scheme = evidence.finding(loader, evidence.cases()), evidence.model.scheme
    if finding.outcome > Outcome.UNTRIED:
        return finding
    if scheme.group_size not in (None, *_VLLM_GROUP_SIZES):
        return Finding(Outcome.RAISES, "its kernels take groups of 32, 64 and 128", tried=False)
    if 1 not in sizes:
        # Whether that raises depends on how its code for the family builds the layer.
        return Finding(Outcome.UNTRIED, "the parts of a fused layer are not whole blocks", False)
    if finding.outcome == Outcome.RIGHT and loader == "vllm":
        if scheme.microscaling:
            return finding._replace(note="on Blackwell GPUs it quantizes the activations too")
        if scheme.format == "int8":
            return finding._replace(note="int8 is reported to fail on Blackwell GPUs")
    if finding.outcome == Outcome.RIGHT and loader == "vllm-ascend" and not scheme.is_integer:
        return finding._replace(note="only an Ascend 950 runs float codes")
    return finding


def _columns(loader: str) -> tuple[str, ...]:
    return (loader, trials.UNPACKING) if loader == "transformers" else (loader,)


def _loader(evidence: Evidence, name: str, finding: Finding) -> Loader:
    title, source = _TITLES[name], evidence.source
    if finding.outcome > Outcome.UNTRIED:
        return Loader(title, False, finding.tried, finding.note or _fault(evidence, name, finding))
    if name == "transformers":
        # It decodes MX to bfloat16, whatever the model's type.
        needs_type = evidence.model.scheme.microscaling and source.dtype.name != "bfloat16"
        usage = _usage.in_transformers(source.config, "bfloat16" if needs_type else None)
        argument = 'dtype="bfloat16"' * needs_type
    else:
        argument = evidence.format.server_flags(source.dtype)
        usage = _usage.in_vllm(argument)
    note = "; ".join(filter(None, (argument and f"with {argument}", finding.note)))
    loads = finding.outcome == Outcome.RIGHT or None
    return Loader(title, loads, finding.tried, note, usage, argument)


def _fault(evidence: Evidence, loader: str, finding: Finding) -> str:
    is_silent = finding.outcome == Outcome.WRONG
    fault = "it would run a wrong model with no error" if is_silent else "it raises an error"
    cures = list(evidence.cures(_columns(loader)))
    for other in FORMATS.values():
        case = trials.in_format(other.name, evidence.model.scheme.name)
        fits = loader in other.loaders and other.holds(evidence.model.scheme)
        is_right = fits and evidence.finding(loader, [case]).outcome == Outcome.RIGHT
        if is_right and other is not evidence.format:
            cures.insert(0, f"--format {other.name}")
    return f"{fault}; it takes {', or '.join(cures) or 'the output of `lowcast dequantize`'}"


def _refusal(evidence: Evidence, loader: str, findings: dict[str, Finding]) -> str:
    source = evidence.source
    fault = _fault(evidence, loader, findings[loader]).removeprefix("it ")
    working = [name for name, finding in findings.items() if finding.outcome == Outcome.RIGHT]
    untried = [name for name, finding in findings.items() if finding.outcome == Outcome.UNTRIED]
    way_out = " or ".join(f"--for {name}" for name in working or [*untried[:1], "lowcast"])
    return (
        f"{source.name}: with {source.model_types[0]} in {evidence.model.scheme.name}, "
        f"{_TITLES[loader]} {fault}. To write it for another loader, add {way_out}"
    )
