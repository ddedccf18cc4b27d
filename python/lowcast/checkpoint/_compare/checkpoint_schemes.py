"""The schemes of `lowcast quantize`, as `lowcast compare` measures them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import lowcast
from lowcast._files.model_files import ModelFiles, ReadableTensor
from lowcast.checkpoint._compare.candidates import Candidate
from lowcast.checkpoint._formats import DEFAULT_FORMAT
from lowcast.checkpoint._jobs import Quantize
from lowcast.checkpoint._like_the_source import plan_like_the_source
from lowcast.checkpoint._methods.nearest import nearest
from lowcast.checkpoint._options import OWN_LOADER, Options, read_options
from lowcast.checkpoint._schemes import SCHEMES, Scheme
from lowcast.checkpoint._source import read_source
from lowcast.checkpoint._streamed import DType, StreamedTensor


@dataclass(frozen=True)
class PlannedScheme:
    """What `lowcast quantize` would make of the model in one scheme."""

    # The source's tensors that it converts. None for a source that is not a whole model.
    converted: frozenset[str] | None = None
    layers: int = 0
    bytes: int | None = None
    refusal: str | None = None
    # Those of the converted whose codes it keeps, from a source that is quantized already.
    repacked: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Checkpoint:
    # Decoded, if `lowcast quantize` would decode them.
    tensors: Sequence[ReadableTensor]
    candidates: Sequence[Candidate]
    plans: Mapping[str, PlannedScheme]
    # By the name of a tensor that is not quantized as it lies: the matrices that it is cut into.
    parts: Mapping[str, Sequence[StreamedTensor]] = field(default_factory=dict)


class _DecodedView:
    def __init__(self, tensor: StreamedTensor, dtype: np.dtype[Any]) -> None:
        self._tensor = tensor
        self.name = tensor.name
        self.dtype = dtype
        self.shape = tensor.shape
        self.nbytes = tensor.stored_bytes

    def read(self) -> NDArray[Any]:
        return self.read_rows(0, self.shape[0])

    def read_rows(self, start: int, stop: int) -> NDArray[Any]:
        step = self._tensor.rows // self.shape[0]
        return self._tensor.read(start * step, stop * step, self.dtype).reshape(-1, *self.shape[1:])


def read_schemes(group_size: int | None, asymmetric: bool | None = None) -> list[Options]:
    """Those whose weights differ. No loader's limits apply to them."""
    return [
        read_options(
            name,
            DEFAULT_FORMAT,
            group_size if scheme.group_sizes else None,
            (),
            OWN_LOADER,
            None,
            asymmetric=asymmetric and scheme.takes_zero_points,
        )
        for name, scheme in SCHEMES.items()
        if not (scheme.needs_data or scheme.activation_format)
    ]


def as_checkpoint(name: str, model: ModelFiles, schemes: Sequence[Options]) -> Checkpoint:
    try:
        source = read_source(name, model)
    except (OSError, ValueError) as error:
        refused = PlannedScheme(refusal=_cause(name, error))
        candidates = [_candidate(options.scheme, None) for options in schemes]
        return Checkpoint(model.tensors, candidates, {each.name: refused for each in candidates})
    tensors: list[ReadableTensor] = [
        _DecodedView(tensor, source.dtype) if tensor.is_decoded else tensor.origin
        for tensor in source.tensors
    ]
    tensors += [tensor for tensor in model.tensors if tensor.name in source.dropped_tensors]
    wholes = {tensor.origin.name: tensor for tensor in source.tensors}
    candidates, plans = [], {}
    parts: dict[str, dict[str, StreamedTensor]] = defaultdict(dict)
    for options in schemes:
        try:
            plan = plan_like_the_source(source, "", options)
        except ValueError as error:
            plans[options.scheme.name] = PlannedScheme(frozenset(), refusal=_cause(name, error))
            candidates.append(_candidate(options.scheme, source.dtype))
            continue
        jobs = [job for shard in plan.shards.values() for job in shard if isinstance(job, Quantize)]
        for job in jobs:
            if (whole := wholes[job.tensor.origin.name]) is not job.tensor:
                parts[whole.name][job.tensor.name] = job.tensor
        converted = frozenset(wholes[job.tensor.origin.name].name for job in jobs)
        rounded = {wholes[job.tensor.origin.name].name for job in jobs if not job.layer.repacking}
        report = plan.report
        plans[options.scheme.name] = PlannedScheme(
            converted, len(report.layers), report.output_bytes, repacked=converted - rounded
        )
        candidates.append(_candidate(jobs[0].scheme, source.dtype))  # With the plan's group size.
    return Checkpoint(tensors, candidates, plans, {k: list(v.values()) for k, v in parts.items()})


def _cause(source: str, error: Exception) -> str:
    return str(error).removeprefix(f"{source}: ")


def _candidate(scheme: Scheme, dtype: DType | None) -> Candidate:
    method = partial(_quantize, scheme, dtype)
    return Candidate(scheme.name, scheme.format, _scales(scheme), method, True, dtype)


def _scales(scheme: Scheme) -> str:
    kind = "e8m0 " if scheme.microscaling else "e4m3 " if scheme.has_global_scale else ""
    kind += "" if scheme.symmetric else "asym. "
    if scheme.block_columns is None:
        return f"{kind}per channel"
    if scheme.block_rows > 1:
        return f"per {scheme.block_rows}x{scheme.block_columns}"
    return f"{kind}per {scheme.block_columns}"


def _quantize(
    scheme: Scheme, dtype: DType | None, matrix: NDArray[Any], _: str
) -> lowcast.QuantizedTensor:
    return nearest(matrix, scheme, matrix.dtype if dtype is None else dtype)
