"""Everything about a conversion that the headers tell: the jobs, the files and the report."""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lowcast._files.model_folder import CONFIG_FILE
from lowcast._models.roles import WEIGHT, natural_order
from lowcast.checkpoint import _experts, _notes
from lowcast.checkpoint._chooser import Choice
from lowcast.checkpoint._evidence import Evidence
from lowcast.checkpoint._jobs import Copy, Job, Quantize
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._loaders import judge
from lowcast.checkpoint._methods.nearest import round_rows
from lowcast.checkpoint._methods.repacked import repack_rows
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._own_format import with_format_for
from lowcast.checkpoint._planned_model import Fitted, planned_model
from lowcast.checkpoint._report import Kept, Layer, Report, SchemeUse
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._selection import select
from lowcast.checkpoint._source import Source, nested_configs
from lowcast.checkpoint._stacked_jobs import with_stacked_experts
from lowcast.checkpoint._streamed import FLOAT32, FLOAT_DTYPES, DType, StreamedTensor

# A shard is what an interruption loses at most.
_MAX_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Plan:
    source: Source
    shards: dict[str, list[Job]]
    # The JSON files, in the order in which they are written.
    documents: dict[str, Any]
    report: Report
    # By the name of each quantized weight.
    choices: Mapping[str, Choice] = field(default_factory=dict)
    # False if data could add nothing to the source's own codes.
    uses_data: bool = True

    def jobs(self) -> list[Job]:
        return [job for jobs in self.shards.values() for job in jobs]

    def layers(self) -> dict[str, PlannedLayer]:
        return {each.module: each.layer for job in self.jobs() for each in job.quantizing}


def plan_quantize(
    source: Source, destination: str, options: Options, fitted: Fitted | None = None
) -> Plan:
    """With data, the plan is made again once it is `fitted`. A layer not in that is rounded."""
    options = with_format_for(source, options)
    format = options.writer
    if options.kv_cache and not format.holds_kv_cache:
        raise ValueError(f"the format {format.name} has no place for the scales of --kv-cache")
    selection = select(source, options)
    model = planned_model(source, selection, options, fitted)
    verdicts = judge(Evidence(source, selection, model, format), options.loaders_that_count)
    model = replace(model, unpack_at_load=verdicts.unpack_at_load)

    layers = {layer.weight.name: layer for layer in model.layers}
    methods = {module + WEIGHT: stored.method for module, stored in (fitted or {}).items()}
    methods |= {name: repack_rows for name, layer in layers.items() if layer.repacking}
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
    notes = [share_note, *_notes.of_quantizing(source, options, selection, model)]
    notes += format.notes(model)
    if fitted is not None:
        notes += _notes.of_fitting(reported)
    plan = _plan(
        source,
        with_stacked_experts(source, jobs) if format.stacks_experts else jobs,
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
        schemes=_scheme_uses(jobs),
        notes=tuple(filter(None, notes)),
        kv_cache=options.kv_cache,
    )
    return replace(plan, choices=selection.choices)


def _reported(layer: PlannedLayer, fitted: Fitted | None) -> Layer:
    plain = Layer(layer.module, layer.weight.shape, scheme=layer.scheme.name)
    plain = replace(plain, repacked=layer.repacking is not None)
    if stored := (fitted or {}).get(layer.module):
        return replace(plain, tokens=stored.tokens, fitted=not stored.is_nearest)
    return plain


def _scheme_uses(jobs: Iterable[Job]) -> tuple[SchemeUse, ...]:
    layers, sizes = Counter[Scheme](), Counter[Scheme]()
    for job in jobs:
        for each in job.quantizing:
            layers[each.scheme] += 1
            sizes[each.scheme] += _output_bytes(each)
    return tuple(
        SchemeUse(scheme.name, scheme.group_size, not scheme.symmetric, layers[scheme], size)
        for scheme, size in sizes.most_common()
    )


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
