"""Everything about a conversion that the headers tell: the jobs, the files and the report."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lowcast._files.activation_scales import InputScales
from lowcast._files.model_folder import CONFIG_FILE
from lowcast._models import roles
from lowcast._models.families import family_of
from lowcast._models.roles import WEIGHT, natural_order
from lowcast.checkpoint import _experts, _notes, _static
from lowcast.checkpoint._jobs import Copy, Job, Quantize
from lowcast.checkpoint._layers import PlannedLayer, PlannedModel
from lowcast.checkpoint._loaders import Evidence, judge, renames
from lowcast.checkpoint._methods.nearest import round_rows
from lowcast.checkpoint._methods.stored import StoredLayer
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._report import Kept, Layer, Report
from lowcast.checkpoint._selection import EMBEDDING, Selection, select
from lowcast.checkpoint._source import Source, nested_configs
from lowcast.checkpoint._streamed import FLOAT32, FLOAT_DTYPES, DType, StreamedTensor

# A shard is what an interruption loses at most.
_MAX_SHARD_BYTES = 5 * 10**9
# It stands in for each input's scales until the data has given them.
_SCALES_TO_COME = InputScales(1, 1, 0)

# By module.
Fitted = Mapping[str, StoredLayer]


@dataclass(frozen=True)
class Plan:
    source: Source
    shards: dict[str, list[Job]]
    # The JSON files, in the order in which they are written.
    documents: dict[str, Any]
    report: Report

    def jobs(self) -> list[Job]:
        return [job for jobs in self.shards.values() for job in jobs]

    def layers(self) -> dict[str, PlannedLayer]:
        return {job.module: job.layer for job in self.jobs() if isinstance(job, Quantize)}


def plan_quantize(
    source: Source, destination: str, options: Options, fitted: Fitted | None = None
) -> Plan:
    """With data, the plan is made again once it is `fitted`. A layer not in that is rounded."""
    format = options.writer
    selection = select(
        source, options.scheme, options.ignore, split_float_experts=format.splits_float_experts
    )
    model = _planned_model(source, selection, options, fitted)
    verdicts = judge(Evidence(source, selection, model, format), options.loaders_that_count)
    model = replace(model, unpack_at_load=verdicts.unpack_at_load)

    layers = {layer.weight.name: layer for layer in model.layers}
    methods = {module + WEIGHT: stored.method for module, stored in (fitted or {}).items()}
    jobs = [
        Quantize(methods.get(tensor.name, round_rows), format.packing(layers[tensor.name]))
        if tensor.name in layers
        else Copy(tensor, source.dtype if tensor.is_decoded else tensor.dtype)
        for tensor in selection.tensors
    ]
    config = copy.deepcopy(source.config)
    if not any(key in config for key in ("dtype", "torch_dtype")):
        # A loader would go by the first float tensor, which may be one of FP8.
        config["dtype"] = source.dtype.name
    outputs = ((name, job.scheme) for job in jobs for name in job.outputs())
    documents = format.describe(model, outputs, config)
    kept = [
        Kept(job.tensor.name, job.tensor.shape, _output_bytes(job), reason.text, reason.remedy)
        for job in jobs
        if (reason := selection.reasons.get(job.tensor.name))
    ]
    share, share_note = _notes.quantized_share(selection)
    reported = [_reported(layer, fitted) for layer in model.layers]
    notes = [share_note, *_notes.of_quantizing(source, options, model)]
    if fitted is not None:
        notes += _notes.of_fitting(reported)
    return _plan(
        source,
        jobs,
        format.shard_stem,
        documents | {CONFIG_FILE: config},
        reported,
        destination=destination,
        scheme=model.scheme.name,
        format=format.name,
        group_size=model.scheme.group_size,
        dtype=source.dtype.name,
        kept=tuple(sorted(kept, key=lambda item: natural_order(item.name))),
        loaders=verdicts.loaders,
        tensor_parallel_sizes=verdicts.tensor_parallel_sizes,
        quantized_share=share,
        share_note=share_note,
        notes=tuple(filter(None, notes)),
    )


def _reported(layer: PlannedLayer, fitted: Fitted | None) -> Layer:
    plain = Layer(layer.module, layer.weight.shape, scheme=layer.scheme.name)
    if stored := (fitted or {}).get(layer.module):
        return replace(plain, tokens=stored.tokens, fitted=not stored.is_nearest)
    return plain


def _input_scales(
    selection: Selection, options: Options, fitted: Fitted | None, dense: list[str], dtype: DType
) -> dict[str, InputScales]:
    if options.calibration is not None:
        file, modules = options.calibration_file, _modules(selection.tensors)
        return _static.input_scales(file, options.calibration, dense, modules, dtype)
    if fitted is None:
        return dict.fromkeys(dense, _SCALES_TO_COME)
    found = {name: fitted[name].input_scales if name in fitted else None for name in dense}
    return _static.loadable_scales("--data", found, dtype)


def _planned_model(
    source: Source, selection: Selection, options: Options, fitted: Fitted | None
) -> PlannedModel:
    scheme, dtype = selection.scheme, options.writer.loaded_dtype(source.dtype)
    drafts = roles.draft_blocks(source.setting("num_hidden_layers"))
    scales: dict[str, InputScales] = {}
    if scheme.activations == "static":
        # An expert sees too few tokens to be calibrated, and no loader takes a static one.
        # Calibration never runs a draft block.
        dense = [
            name
            for name in _modules(selection.chosen)
            if not (roles.ROUTED_EXPERT.match(name) or drafts.pattern.match(name))
        ]
        scales = _input_scales(selection, options, fitted, dense, dtype)
    without_scales = scheme.per_token() if scheme.activations == "static" else scheme
    biases = {tensor.name: tensor for tensor in selection.tensors if tensor.name.endswith(".bias")}
    layers = []
    for weight in selection.chosen:
        module = weight.name.removesuffix(WEIGHT)
        own = scheme if module in scales else without_scales
        bias = biases.get(f"{module}.bias")
        layers.append(PlannedLayer(weight, own, dtype, bias, scales.get(module)))

    in_float = _modules(
        tensor
        for tensor in selection.tensors
        if len(tensor.shape) == 2 and selection.reasons.get(tensor.name, EMBEDDING) != EMBEDDING
    )
    in_float += selection.fused_float_experts
    # A tied head is in no file, and a draft head may be in one that is only copied.
    parts = [roles.HEAD, roles.PREDICTOR]
    if roles.TOWER in selection.rules and any(map(roles.TOWER.pattern.match, in_float)):
        parts.append(roles.TOWER)
    has_more_weights = sum(file.endswith(".safetensors") for file in source.files) > len(
        source.shards
    )
    if has_more_weights and not any(drafts.pattern.match(layer.module) for layer in layers):
        parts.append(drafts)
    in_float = [module for module in in_float if not roles.rule_for(module, parts)]
    converts_floats = family_of(source.model_types).converts_floats
    return PlannedModel(scheme, layers, in_float, parts, renames(source), converts_floats)


def plan_dequantize(source: Source, destination: str, dtype: DType | None) -> Plan:
    if source.quantization is None:
        raise ValueError(f"{source.name}: the model is not quantized")
    target = dtype or source.dtype

    def dtype_of(tensor: StreamedTensor) -> DType:
        # What a 16-bit model keeps in float32, such as a router's bias, needs that precision.
        is_special = tensor.dtype == FLOAT32 != source.dtype
        converts = dtype is not None and tensor.dtype in FLOAT_DTYPES and not is_special
        return target if tensor.is_decoded or converts else tensor.dtype

    config = copy.deepcopy(source.config)
    for part in nested_configs(config):
        keys = [key for key in ("dtype", "torch_dtype") if key in part]
        part |= dict.fromkeys(keys or (["dtype"] if part is config else []), target.name)
    return _plan(
        source,
        [Copy(tensor, dtype_of(tensor)) for tensor in _experts.join(source)],
        "model",
        {CONFIG_FILE: config},
        [Layer(v.name.removesuffix(WEIGHT), v.shape) for v in source.tensors if v.is_decoded],
        destination=destination,
        scheme=None,
        format="float",
        group_size=None,
        dtype=target.name,
        kept=(),
        loaders=(),
        tensor_parallel_sizes=(),
        notes=tuple(_notes.of_dropped_tensors(source)),
    )


def _plan(
    source: Source,
    jobs: Sequence[Job],
    stem: str,
    documents: dict[str, Any],
    layers: Sequence[Layer],
    **fields: Any,
) -> Plan:
    shards = _shards(jobs, stem)
    weight_map: dict[str, str] = {}
    size = 0
    for file, members in shards.items():
        for job in members:
            for name, spec in job.outputs().items():
                if name in weight_map:
                    raise ValueError(f"{source.name}: the output would hold {name!r} twice")
                weight_map[name] = file
                size += spec.nbytes
    if len(shards) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(weight_map.items()))}
        documents = {f"{stem}.safetensors.index.json": index} | documents
    report = Report(
        source=source.name,
        source_bytes=source.stored_bytes,
        output_bytes=size,
        shards=tuple(shards),
        layers=tuple(sorted(layers, key=lambda layer: natural_order(layer.name))),
        copied_files=(),
        skipped_files=(),
        **fields,
    )
    return Plan(source, shards, documents, report)


def _shards(jobs: Sequence[Job], stem: str) -> dict[str, list[Job]]:
    """One for each of the source's, or several where that would be large."""
    by_source: dict[Path, list[Job]] = {}
    for job in jobs:
        by_source.setdefault(job.tensor.path, []).append(job)
    groups: list[list[Job]] = []
    for members in by_source.values():
        room = -1
        for job in members:
            size = _output_bytes(job)
            if size > room:
                groups.append([])
                room = _MAX_SHARD_BYTES
            groups[-1].append(job)
            room -= size
    if len(groups) == 1:
        return {f"{stem}.safetensors": groups[0]}
    return {
        f"{stem}-{number:05}-of-{len(groups):05}.safetensors": group
        for number, group in enumerate(groups, 1)
    }


def _output_bytes(job: Job) -> int:
    return sum(spec.nbytes for spec in job.outputs().values())


def _modules(tensors: Iterable[StreamedTensor]) -> list[str]:
    return [tensor.name.removesuffix(WEIGHT) for tensor in tensors if tensor.name.endswith(WEIGHT)]
