"""Tries one model family in every case and every loader, which gives its row of the table."""

import json
import shutil
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import conversions
import made_up_data
import tiny_models
import transformers_formats
import transformers_judge
from lowcast._models import trials
from lowcast._models.trials import Outcome
from lowcast.checkpoint import dequantize
from lowcast.checkpoint._formats import FORMATS
from lowcast.checkpoint._source import nested_configs
from renames import find_renames
from transformers_judge import Verdict
from variants import changes_for, other_classes, save_as_published

_TRANSFORMERS = ("transformers", trials.UNPACKING)
_DIVIDED = (
    "fp8: fp8-block",
    "gpt-oss: mxfp4",
    "ascend: w4a8",
    "w4a16",
    "fp8-block",
    "ascend: w8a8",
)
# Another head changes the layers' names and adds a float one, whatever the scheme.
_FOR_OTHER_HEADS = ("w8a8", trials.SOME_LAYERS, "ascend: w8a8")
# It says nothing of the family's real sizes, and the plan checks those.
_BY_SIZE = "must be divisible by 256"


class ConversionError(Exception):
    """lowcast's own output is wrong, whatever loads it."""


@dataclass
class Findings:
    layers: set = field(default_factory=set)
    parts: set = field(default_factory=set)
    architectures: set = field(default_factory=set)
    renames: dict = field(default_factory=lambda: defaultdict(set))
    # By column and case, the worst verdict of any variant that could be tried.
    verdicts: dict = field(default_factory=lambda: defaultdict(dict))
    cases: dict = field(default_factory=lambda: defaultdict(set))

    def add(self, column, case, verdict):
        """Returns whether it is the worst so far, and so is kept."""
        known = self.verdicts[column].get(case)
        is_worst = known is None or _badness(verdict) > _badness(known)
        if is_worst:
            self.verdicts[column][case] = verdict
        return is_worst

    def row(self, is_usual=trials.ran_on_all):
        """Only a case that `is_usual` may go under the row's usual outcome."""
        row = {
            "layers": sorted(self.layers),
            "parts": sorted(self.parts - {""} and self.parts),
            "architectures": sorted(self.architectures),
            "renames": {end: sorted(names) for end, names in sorted(self.renames.items())},
            "outcomes": {
                column: outcomes
                for column in sorted(self.verdicts)
                if (outcomes := self._outcomes(column, is_usual)) != {trials.OTHER_CASES: "untried"}
            },
        }
        return {key: value for key, value in row.items() if value}

    def _outcomes(self, column, is_usual):
        found = {case: verdict.outcome for case, verdict in self.verdicts[column].items()}
        found = dict.fromkeys(self.cases[column], "untried") | found
        counts = Counter(outcome for case, outcome in found.items() if is_usual(case))
        usual = counts.most_common(1)[0][0] if counts else "untried"
        return {trials.OTHER_CASES: usual} | {
            case: outcome
            for case, outcome in sorted(found.items())
            if outcome != (usual if is_usual(case) else "untried")
        }


def try_family(model_type, folder, servers, *, in_transformers=True, wanted=lambda case: True):
    """`servers` are the workers of vLLM and vllm-ascend, by name."""
    findings, built = Findings(), []
    published = tiny_models.published_class(model_type)
    served = {name for server in servers.values() for name in server.architectures}
    variants = [(published, changes) for changes in ({}, *changes_for(model_type))]
    variants += [(model_class, {}) for model_class in other_classes(published, served)]
    for number, (model_class, changes) in enumerate(variants):
        source = folder / str(number) / "source"
        try:
            model, inputs = tiny_models.build(model_type, model_class, **changes)
            save_as_published(model, source)
            loaded = transformers_judge.reference(model_class, source, inputs)
            if name := transformers_judge.first_difference(model, loaded.model, 40):
                raise RuntimeError(f"transformers does not load back the {name} that it saved")
        except Exception:
            if model_class is published:
                raise
            continue
        for end, names in find_renames(model, source).items():
            findings.renames[end] |= names
        built.append((source, loaded))
    # The converter writes its patterns with the names that were just found.
    trials.table()["families"][model_type] = json.dumps(findings.row())
    for source, loaded in built:
        model_class = type(loaded.model)
        cases, layers = conversions.cases(source)
        config = json.loads((source / "config.json").read_text())
        findings.layers |= layers
        findings.parts.add("/".join(part["model_type"] for part in nested_configs(config)[1:]))
        able = {k: v for k, v in servers.items() if model_class.__name__ in v.architectures}
        trial = _Trial(source, loaded, findings, able, in_transformers, model_class is published)
        for case in sorted(filter(wanted, cases), key=lambda case: case not in _FOR_OTHER_HEADS):
            if model_class is published or case in _FOR_OTHER_HEADS or trial.surprised:
                trial.run(case, cases[case])
    return findings


class _Trial:
    """One model's conversions."""

    def __init__(self, source, loaded, findings, servers, in_transformers, is_published):
        self._source, self._loaded, self._findings = source, loaded, findings
        self._servers, self._in_transformers = servers, in_transformers
        self._out, self._decoded = source.with_name("out"), source.with_name("float")
        self._generate = in_transformers and transformers_judge.generates(
            loaded.model, loaded.inputs
        )
        # For the other heads, the plan asks for unpacking by their names.
        self._direct = is_published and not loaded.model.can_generate()
        # Whether some verdict was worse than those of the family's earlier models.
        self.surprised = False

    def run(self, case, options):
        format = FORMATS[options["format"]]
        servers = [name for name in format.loaders if name in self._servers]
        columns = _TRANSFORMERS * (self._in_transformers and "transformers" in format.loaders)
        columns = columns if format.unpacks_on_request else columns[:1]
        parallel = trials.in_format(format.name, trials.TENSOR_PARALLEL)
        self._findings.cases[format.default_loaders[-1]].add(parallel)
        for column in (*format.loaders, *columns):
            self._findings.cases[column].add(case)
        if not (servers or columns) or (report := self._convert(case, options)) is None:
            return
        if columns:
            self._load_in_transformers(case, format)
        for name in servers:
            verdict = self._servers[name].judge(self._out, self._decoded)
            if _BY_SIZE in verdict.detail:
                continue
            self.surprised |= self._findings.add(name, case, verdict)
            if verdict.outcome == "untried":
                del self._servers[name]  # It does not load the float model either.
                continue
            self._findings.architectures.add(type(self._loaded.model).__name__)
            divides = name == format.default_loaders[-1] and 2 in report.tensor_parallel_sizes
            if divides and verdict.outcome == "right" and case in _DIVIDED:
                verdict = self._servers[name].judge(self._out, self._decoded, devices=2)
                if verdict.outcome == "untried":  # Even the float model cannot be divided.
                    verdict = Verdict("raises", verdict.detail)
                self._findings.add(name, parallel, verdict)

    def _convert(self, case, options):
        for path in (self._out, self._decoded):
            shutil.rmtree(path, ignore_errors=True)
        try:
            report = made_up_data.quantize(self._source, self._out, **options, loader="lowcast")
            dequantize(self._out, self._decoded)
        except ValueError as error:
            if "nothing can be quantized" in str(error) or "cannot split" in str(error):
                return None
            raise ConversionError(f"{case}: {error}") from error
        return report

    def _load_in_transformers(self, case, format):
        loaded = self._loaded
        expected = transformers_judge.reference(type(loaded.model), self._decoded, loaded.inputs)
        fault = transformers_judge.first_difference(loaded.model, expected.model, 8)
        if fault := fault or min(expected.faults - loaded.faults, default=None):
            raise ConversionError(f"{case}: in the dequantized model, {fault}")
        if not format.unpacks_on_request:
            verdict = transformers_formats.judge(
                format.name, self._out, expected, generate=self._generate
            )
            self.surprised |= self._findings.add("transformers", case, verdict)
            return
        direct = self._direct
        for column in reversed(_TRANSFORMERS):
            _set_unpacking(self._out, column == trials.UNPACKING)
            verdict = transformers_judge.judge(
                self._out, expected, generate=self._generate, direct=direct
            )
            # Where unpacking is no cure, what counts is the model's ordinary call.
            direct = direct and verdict.outcome == "right"
            self.surprised |= self._findings.add(column, case, verdict)


def _set_unpacking(folder, unpacking):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    config["quantization_config"].pop("dequantize", None)
    if unpacking:
        config["quantization_config"]["dequantize"] = True
    path.write_text(json.dumps(config))


def _badness(verdict):
    """A variant that could not be tried takes nothing from one that could."""
    return 0 if verdict.outcome == "untried" else Outcome[verdict.outcome.upper()]
