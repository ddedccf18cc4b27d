"""Everything about a conversion that the headers tell: the jobs, the files and the report."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowcast._files.activation_scales import InputScales
from lowcast._models import roles
from lowcast._models.roles import WEIGHT, natural_order
from lowcast.checkpoint import _experts, _loaders, _static
from lowcast.checkpoint._formats import compressed_tensors, modelslim
from lowcast.checkpoint._jobs import Copy, Job, Quantize
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._report import Kept, Layer, Report
from lowcast.checkpoint._schemes import SCHEMES
from lowcast.checkpoint._selection import Selection, select
from lowcast.checkpoint._source import CONFIG_FILE, Source, nested_configs
from lowcast.checkpoint._values import FLOAT32, FLOAT_DTYPES, DType, Values

# A shard is what an interruption loses at most.
_MAX_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Plan:
    source: Source
    shards: dict[str, list[Job]]
    # The JSON files, in the order in which they are written.
    documents: dict[str, Any]
    report: Report


def plan_quantize(source: Source, destination: str, options: Options) -> Plan:
    scheme, is_ascend = options.scheme, options.format == modelslim.NAME
    # There, loaders look for each expert on its own even if it is not quantized.
    split_float_experts = is_ascend or _experts.fused_only_type(source) == "llama4_text"
    selection = select(source, scheme, options.ignore, split_float_experts=split_float_experts)
    jobs = list(_jobs(source, selection, options))

    config = copy.deepcopy(source.config)
    if not any(key in config for key in ("dtype", "torch_dtype")):
        # A loader would go by the first float tensor, which may be one of FP8.
        config["dtype"] = source.dtype.name
    documents: dict[str, Any] = {}
    if is_ascend:
        documents[modelslim.DESCRIPTION_FILE] = modelslim.description(scheme, jobs)
    else:
        config["quantization_config"] = compressed_tensors.quantization_config(
            scheme, _modules(selection.chosen), _float_modules(selection)
        )
    kept = [
        Kept(job.values.name, job.values.shape, _output_bytes(job), *reason)
        for job in jobs
        if (reason := selection.reasons.get(job.values.name))
    ]
    return _plan(
        source,
        jobs,
        modelslim.SHARD_STEM if is_ascend else "model",
        documents | {CONFIG_FILE: config},
        selection.chosen,
        destination=destination,
        scheme=scheme.name,
        format=options.format,
        group_size=scheme.block_columns if scheme.name == "w4a16" else None,
        dtype=source.dtype.name,
        kept=tuple(sorted(kept, key=lambda item: natural_order(item.name))),
        loaders=tuple(_loaders.loaders(source, selection, scheme, options.format)),
        tensor_parallel_sizes=tuple(_loaders.tensor_parallel_sizes(source, selection, scheme)),
        notes=tuple(_notes(source, options, selection)),
    )


def plan_dequantize(source: Source, destination: str, dtype: DType | None) -> Plan:
    if source.quantization is None:
        raise ValueError(f"{source.name}: the model is not quantized")
    target = dtype or source.dtype

    def dtype_of(values: Values) -> DType:
        # What a 16-bit model keeps in float32, such as a router's bias, needs that precision.
        is_special = values.dtype == FLOAT32 != source.dtype
        converts = dtype is not None and values.dtype in FLOAT_DTYPES and not is_special
        return target if values.is_decoded or converts else values.dtype

    config = copy.deepcopy(source.config)
    for part in nested_configs(config):
        keys = [key for key in ("dtype", "torch_dtype") if key in part]
        part |= dict.fromkeys(keys or (["dtype"] if part is config else []), target.name)
    return _plan(
        source,
        [Copy(values, dtype_of(values)) for values in _experts.join(source)],
        "model",
        {CONFIG_FILE: config},
        [values for values in source.values if values.is_decoded],
        destination=destination,
        scheme=None,
        format="float",
        group_size=None,
        dtype=target.name,
        kept=(),
        loaders=(),
        tensor_parallel_sizes=(),
        notes=tuple(_dropped(source)),
    )


def _plan(
    source: Source,
    jobs: Sequence[Job],
    stem: str,
    documents: dict[str, Any],
    converted: Sequence[Values],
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
    layers = [Layer(values.name.removesuffix(WEIGHT), values.shape) for values in converted]
    report = Report(
        source=source.name,
        source_bytes=source.stored_bytes,
        output_bytes=size,
        shards=tuple(shards),
        layers=tuple(sorted(layers, key=lambda layer: natural_order(layer.name))),
        copied_files=tuple(source.copied_files),
        skipped_files=tuple(source.skipped_files),
        **fields,
    )
    return Plan(source, shards, documents, report)


def _shards(jobs: Sequence[Job], stem: str) -> dict[str, list[Job]]:
    """One for each of the source's, or several where that would be large."""
    by_source: dict[Path, list[Job]] = {}
    for job in jobs:
        by_source.setdefault(job.values.path, []).append(job)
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


def _jobs(source: Source, selection: Selection, options: Options) -> Iterator[Job]:
    is_ascend = options.format == modelslim.NAME
    dtype = modelslim.loaded_dtype(source.dtype) if is_ascend else source.dtype
    scales: dict[str, InputScales] = {}
    if options.calibration is not None:
        # An expert sees too few tokens to be calibrated, and no loader takes a static one.
        dense = [name for name in _modules(selection.chosen) if not roles.ROUTED_EXPERT.match(name)]
        scales = _static.input_scales(
            options.calibration_file, options.calibration, dense, _modules(selection.values), dtype
        )
    biases = {values.name: values for values in selection.values if values.name.endswith(".bias")}
    for values in selection.values:
        if values.name in selection.reasons:
            yield Copy(values, source.dtype if values.is_decoded else values.dtype)
        else:
            module = values.name.removesuffix(WEIGHT)
            bias = biases.get(f"{module}.bias")
            yield _quantize_job(values, dtype, options, scales.get(module), bias)


def _quantize_job(
    values: Values, dtype: DType, options: Options, scales: InputScales | None, bias: Values | None
) -> Quantize:
    scheme = options.scheme
    if scheme.activations == "static" and scales is None:
        scheme = SCHEMES["w8a8"]
    if options.format == compressed_tensors.NAME:
        input_scale = None if scales is None else scales.symmetric_scale
        return compressed_tensors.Linear(values, scheme, dtype, input_scale)
    if scales is None:
        return modelslim.DynamicLinear(values, scheme, dtype)
    return modelslim.StaticLinear(values, scheme, dtype, scales.scale, scales.offset, bias)


def _modules(tensors: Sequence[Values]) -> list[str]:
    return [values.name.removesuffix(WEIGHT) for values in tensors if values.name.endswith(WEIGHT)]


def _float_modules(selection: Selection) -> list[str]:
    """Those that may be a Linear. Only the model's code knows which are."""
    matrices = [v for v in selection.values if len(v.shape) == 2 and v.name in selection.reasons]
    return sorted([*_modules(matrices), *selection.fused_float_modules], key=natural_order)


def _notes(source: Source, options: Options, selection: Selection) -> Iterator[str]:
    if _loaders.attention_heads(source) is None:
        yield "The config has no count of heads, which a tensor-parallel size must also divide."
    if source.quantization:
        yield (
            f"The source is already quantized ({source.quantization}). "
            "Errors are measured against its decoded weights."
        )
    yield from _dropped(source)
    if calibration := options.calibration:
        yield (
            f"Input scales are from {calibration.model}, by {calibration.method} "
            f"over {calibration.tokens:,} tokens."
        )
        if any(map(roles.ROUTED_EXPERT.match, _modules(selection.chosen))):
            yield "Routed experts scale their inputs per token, as in w8a8."


def _dropped(source: Source) -> Iterator[str]:
    if names := source.dropped_tensors:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        yield f"The source's activation scales are dropped: {names[0]}{more}."
