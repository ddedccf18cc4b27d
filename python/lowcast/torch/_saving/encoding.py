"""Finds the scheme that describes a layer, and gives the tensors in which the format stores it."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from lowcast import QuantizedTensor, format_info
from lowcast._files.activation_scales import InputScales
from lowcast.checkpoint._activations import rounding_of
from lowcast.checkpoint._formats.compressed_tensors import CompressedTensors
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import FLOAT32, Array, DType

from .._packed.state import as_tensor, numpy_dtype
from .._shapes import ShapeOnly
from .contents import QuantizedLayer
from .refusals import RefusalError, refusing

_LARGEST_USUAL_GROUP = 128


def groups_in(layers: Iterable[QuantizedLayer]) -> set[tuple[str, int]]:
    """The formats and sizes of the groups that are shorter than a row."""
    matrices = (layer.codes for layer in layers)
    return {(each.format, each.block[1]) for each in matrices if each.block[1] < each.shape[1]}


def plan_layer(
    name: str, layer: QuantizedLayer, groups: Collection[tuple[str, int]], dtype: torch.dtype
) -> PlannedLayer:
    scheme, rounding = _scheme_of(layer, groups), layer.rounding
    step = rounding.scale if rounding else None
    scales = InputScales(step, step, rounding.offset) if rounding and step else None
    global_scale = rounding.global_scale if rounding else None
    described = rounding_of(scheme, scales, global_scale, with_offset=True)
    if rounding and (rounding.scale_rule or described != replace(rounding, spans_all_codes=False)):
        raise RefusalError(f"the format cannot describe how {name!r} rounds its input")
    return PlannedLayer(
        ShapeOnly(name, layer.codes.shape),
        scheme,
        _scale_dtype(name, layer.codes.scale, step, dtype),
        input_scales=scales,
        input_global_scale=global_scale,
    )


def encode(planned: PlannedLayer, layer: QuantizedLayer, *, with_offset: bool) -> dict[str, Tensor]:
    """By their names within the module. With ``with_offset``, every static input has one."""
    packing, parts = CompressedTensors().packing(planned), {}
    with refusing(f"the format cannot hold {planned.module!r}"):
        codes = _in_blocks_of(planned.scheme, layer.codes)
        if layer.column_order is not None:
            places = layer.column_order.argsort().numpy()
            codes = _with_columns(codes, places)
            parts["weight_g_idx"] = (places // codes.block[1]).astype(np.int32)
        parts |= packing.encode(codes, 0) | packing.constants()
    if with_offset and planned.input_scales:
        parts["input_zero_point"] = np.array([planned.input_scales.offset], np.int8)
    tensors = {key: as_tensor(part) for key, part in parts.items()}
    if layer.smooth_scales is not None:
        tensors["smooth_scales"] = layer.smooth_scales.detach().to("cpu", copy=True)
    return tensors


def _scheme_of(layer: QuantizedLayer, groups: Collection[tuple[str, int]]) -> Scheme:
    codes, rounding = layer.codes, layer.rounding
    (height, width), has_small_scales = codes.block, codes.scale.dtype != FLOAT32
    # A row that is one group long looks like a row with a scale of its own.
    has_groups = (
        (codes.format, width) in groups
        or has_small_scales
        or (format_info(codes.format).bits < 8 and width <= _LARGEST_USUAL_GROUP)
        or (rounding is not None and rounding.group_size == width)
    )
    scheme = Scheme(
        "saved",
        codes.format,
        height if has_groups else 1,
        width if has_groups else None,
        microscaling=codes.scale.dtype == ml_dtypes.float8_e8m0fnu,
        group_sizes=(width,) if has_groups and codes.format.startswith("int") else (),
        has_global_scale=codes.global_scale is not None,
        symmetric=codes.zero_point is None,
    )
    if rounding is None:
        return scheme
    scheme = replace(scheme, activation_format=rounding.format)
    if rounding.scale is not None:
        return replace(scheme, activations="static")
    if rounding.global_scale is not None:
        return replace(scheme, activations="local")
    return replace(scheme, activations="group" if rounding.group_size else "token")


def _scale_dtype(name: str, scale: Array, step: float | None, dtype: torch.dtype) -> DType:
    """The model's, unless it would round them. Other loaders do that anyway, as for a weight."""
    scales = np.append(scale.astype(FLOAT32) if scale.dtype == FLOAT32 else [], step or 1)
    with np.errstate(over="ignore"):
        error = np.abs(scales.astype(numpy_dtype(dtype)).astype(FLOAT32) - scales)
    if not (error <= torch.finfo(dtype).eps * scales).all():
        raise RefusalError(f"{dtype} cannot hold the scales of {name!r}")
    return FLOAT32 if error.any() else numpy_dtype(dtype)


def _in_blocks_of(scheme: Scheme, codes: QuantizedTensor) -> QuantizedTensor:
    """Its scales as a matrix, and repeated where the scheme has one for each row."""
    (rows, columns), (height, width) = codes.shape, codes.block
    if codes.zero_point is not None and codes.zero_point.dtype.kind == "f":
        raise ValueError("its zero points are floats")

    def spread(part: Array) -> Array:
        grid = part.reshape(-(-rows // height), -1)
        return grid if scheme.block_rows == height else grid.repeat(height, 0)[:rows]

    return QuantizedTensor(
        codes.codes,
        codes.format,
        spread(codes.scale),
        None if codes.zero_point is None else spread(codes.zero_point),
        block=(scheme.block_rows, min(width, columns)),
        global_scale=codes.global_scale,
    )


def _with_columns(codes: QuantizedTensor, places: Array) -> QuantizedTensor:
    """Only the codes move. The file's `weight_g_idx` says which scale each column has."""
    if format_info(codes.format).bits == 8:
        moved = codes.codes.take(places, axis=1)
    else:
        nibbles = np.stack((codes.codes & 15, codes.codes >> 4), -1).reshape(len(codes), -1)
        moved = nibbles.take(places[::2], axis=1) | nibbles.take(places[1::2], axis=1) << 4
    return QuantizedTensor(moved, codes.format, codes.scale, codes.zero_point, block=codes.block)
