"""Whether each loader takes an output, by what it did with a small model of the same family."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lowcast._models import trials
from lowcast._models.families import family_of
from lowcast._models.trials import Outcome
from lowcast.checkpoint import _loader_limits, _tensor_parallel, _usage
from lowcast.checkpoint._evidence import Evidence, Finding
from lowcast.checkpoint._formats import DEFAULT_FORMAT, FORMATS
from lowcast.checkpoint._formats.format import listed
from lowcast.checkpoint._own_format import own_format
from lowcast.checkpoint._own_loader import own_verdict
from lowcast.checkpoint._report import Loader
from lowcast.checkpoint._source import Source

_TITLES = {"transformers": "transformers", "vllm": "vLLM", "vllm-ascend": "vllm-ascend"}
_WITHOUT_GENERATION = re.compile(r"((?<!LMHead)Model|ForSequenceClassification)$")


@dataclass(frozen=True)
class Verdicts:
    loaders: tuple[Loader, ...]
    tensor_parallel_sizes: tuple[int, ...]
    unpack_at_load: bool


def judge(evidence: Evidence, counting: Collection[str]) -> Verdicts:
    """Raises ValueError if a loader that counts would run a wrong model with no error."""
    sizes = _tensor_parallel.sizes(evidence.source, evidence.model)
    sizes = [size for size in sizes if evidence.format.divides(evidence.model, size)]
    in_transformers, unpack_at_load = _in_transformers(evidence)
    findings = {
        "transformers": in_transformers,
        "vllm": _in_vllm(evidence, "vllm", sizes),
        "vllm-ascend": _in_vllm(evidence, "vllm-ascend", sizes),
    }
    for loader in findings:
        if objection := evidence.format.objection(loader, evidence.model):
            findings[loader] = Finding(Outcome.RAISES, objection, tried=False)
    for loader in findings.keys() - evidence.format.loaders:
        findings[loader] = Finding(Outcome.RAISES, "it does not read this format", tried=False)
    for loader in counting:
        if loader in findings and findings[loader].is_refused:
            raise ValueError(_refusal(evidence, loader, findings))
    loaders = tuple(_loader(evidence, name, finding) for name, finding in findings.items())
    column = "vllm" if "vllm" in evidence.format.loaders else "vllm-ascend"
    case = trials.in_format(evidence.format.name, trials.TENSOR_PARALLEL)
    if evidence.finding(column, [case]).outcome > Outcome.UNTRIED:
        sizes = sizes[:1]
    return Verdicts((*loaders, own_verdict(evidence.source)), tuple(sizes), unpack_at_load)


def _in_transformers(evidence: Evidence) -> tuple[Finding, bool]:
    if not evidence.format.unpacks_on_request:
        return _in_transformers_as_stored(evidence), False
    finding, unpack_at_load = _by_trials_of_transformers(evidence)
    experts = family_of(evidence.source.model_types).experts
    is_safe = finding.outcome == Outcome.RIGHT or (experts and experts.split_when_quantized)
    if not is_safe and (limit := _loader_limits.of_fused_experts(evidence.model)):
        outcome, cause = limit
        tried = finding.tried and finding.outcome >= outcome
        finding = Finding(max(outcome, finding.outcome), "", tried, cause)
    return finding, unpack_at_load


def _in_transformers_as_stored(evidence: Evidence) -> Finding:
    """For a format that leaves no choice in how it is loaded."""
    finding = evidence.own_finding("transformers")
    layout = family_of(evidence.source.model_types).experts
    is_apart = evidence.makeup.experts and not evidence.format.stacks_experts
    if is_apart and layout and layout.required and finding.outcome == Outcome.UNTRIED:
        return Finding(
            Outcome.WRONG, "", False, "it reads this family's experts only as one tensor"
        )
    return finding


def _by_trials_of_transformers(evidence: Evidence) -> tuple[Finding, bool]:
    plain, unpacking = map(evidence.own_finding, _columns("transformers"))
    if not _loader_limits.can_unpack_at_load(evidence.model):
        if plain.outcome == Outcome.RIGHT and _may_embed_sentences(evidence.source):
            plain = plain._replace(note="sentence-transformers needs one scheme for all layers")
        return plain, False
    # Unpacking depends on no module's name, which makes it the safer way for an untried family.
    is_new = unpacking.outcome == Outcome.UNTRIED
    is_new &= evidence.alike("transformers").outcome != Outcome.RIGHT
    wins_a_tie = is_new or _may_embed_sentences(evidence.source)
    if plain.outcome < unpacking.outcome or (plain.outcome == unpacking.outcome and not wins_a_tie):
        return plain, False
    rounds_inputs = any(scheme.activations for scheme in evidence.model.schemes)
    if unpacking.outcome == Outcome.RIGHT and rounds_inputs:
        unpacking = unpacking._replace(note="it keeps the activations in float")
    return unpacking, True


def _may_embed_sentences(source: Source) -> bool:
    """sentence-transformers calls a model in a way that skips the hook that unpacks it."""
    classes = source.config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    return "modules.json" in source.files or bool(_WITHOUT_GENERATION.search(name))


def _in_vllm(evidence: Evidence, loader: str, sizes: Sequence[int]) -> Finding:
    finding, model = evidence.own_finding(loader), evidence.model
    if finding.outcome > Outcome.UNTRIED:
        return finding
    limit = _loader_limits.of_vllm_kernels(model)
    if loader == "vllm-ascend" and evidence.format.name == DEFAULT_FORMAT:
        limit = limit or _loader_limits.of_ascend_schemes(model)
    if limit:
        return Finding(Outcome.RAISES, limit, tried=False)
    if 1 not in sizes:
        # Whether that raises depends on how its code for the family builds the layer.
        return Finding(Outcome.UNTRIED, "the parts of a fused layer are not whole blocks", False)
    if finding.outcome == Outcome.RIGHT:
        notes = dict.fromkeys(_loader_limits.hardware_notes(loader, model))
        return finding._replace(note="; ".join(notes))
    return finding


def _columns(loader: str) -> tuple[str, ...]:
    return (loader, trials.UNPACKING) if loader == "transformers" else (loader,)


def _loader(evidence: Evidence, name: str, finding: Finding) -> Loader:
    title, source = _TITLES[name], evidence.source
    if finding.outcome > Outcome.UNTRIED:
        return Loader(title, False, finding.tried, finding.note or _fault(evidence, name, finding))
    if name == "transformers":
        # It decodes MX and NVFP4 to bfloat16, whatever the model's type.
        needs_type = source.dtype.name != "bfloat16" and any(
            scheme.microscaling or scheme.has_global_scale for scheme in evidence.model.schemes
        )
        usage = _usage.in_transformers(source.config, "bfloat16" if needs_type else None)
        argument = 'dtype="bfloat16"' * needs_type
    else:
        dtype = evidence.format.loaded_dtype(source.dtype, evidence.model.schemes)
        argument = evidence.format.server_flags(dtype)
        usage = _usage.in_vllm(argument)
    note = "; ".join(filter(None, (argument and f"with {argument}", finding.note)))
    loads = finding.outcome == Outcome.RIGHT or None
    return Loader(title, loads, finding.tried, note, usage, argument)


def _fault(evidence: Evidence, loader: str, finding: Finding) -> str:
    is_silent = finding.outcome == Outcome.WRONG
    fault = "it would run a wrong model with no error" if is_silent else "it raises an error"
    fault += f", as {finding.cause}" if finding.cause else ""
    cures = list(evidence.cures(_columns(loader)))
    schemes = evidence.makeup.schemes
    for other in FORMATS.values():
        cases = [trials.in_format(other.name, scheme.label) for scheme in schemes]
        fits = loader in other.loaders and all(other.holds(other.as_stored(s)) for s in schemes)
        is_right = fits and evidence.finding(loader, cases).outcome == Outcome.RIGHT
        if is_right and other is not evidence.format and not other.model_types:
            cures.insert(0, f"--format {other.name}")
    if (own := own_format(evidence.source)) and own is not evidence.format:
        case = trials.in_format(own.name, own.held_schemes)
        if evidence.finding(loader, [case]).outcome == Outcome.RIGHT:
            cures.insert(0, f"--scheme {own.held_schemes} --format {own.name}")
    return f"{fault}; it takes {', or '.join(cures) or 'the output of `lowcast dequantize`'}"


def _refusal(evidence: Evidence, loader: str, findings: dict[str, Finding]) -> str:
    source = evidence.source
    fault = _fault(evidence, loader, findings[loader]).removeprefix("it ")
    working = [name for name, finding in findings.items() if finding.outcome == Outcome.RIGHT]
    untried = [name for name, finding in findings.items() if finding.outcome == Outcome.UNTRIED]
    way_out = " or ".join(f"--for {name}" for name in working or [*untried[:1], "lowcast"])
    schemes = listed(sorted({scheme.label for scheme in evidence.makeup.schemes}))
    return (
        f"{source.name}: with {source.model_types[0]} in {schemes}, "
        f"{_TITLES[loader]} {fault}. To write it for another loader, add {way_out}"
    )
