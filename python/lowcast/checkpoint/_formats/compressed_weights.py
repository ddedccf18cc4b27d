"""Reads the weights of compressed-tensors, in each of its layouts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lowcast._files.safetensors import DTYPES, Tensor
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._activations import FP4, FP8
from lowcast.checkpoint._formats.config_groups import Group, Weights, assign, read_groups
from lowcast.checkpoint._streamed import Array, DecodedTensor, RowMajorTensor, bits
from lowcast.checkpoint._streamed.decoded import Extras, check_matrix, factor, fault_in
from lowcast.checkpoint._streamed.stacks import by_matrix

_SCALE, _PACKED, _ZEROS = "weight_scale", "weight_packed", "weight_zero_point"
_GLOBAL_SCALE, _GROUPS, _SHAPE = "weight_global_scale", "weight_g_idx", "weight_shape"
_SMOOTHING = "smooth_scales"
_OTHERS = (_ZEROS, _GLOBAL_SCALE, _GROUPS, _SHAPE, _SMOOTHING, "input_zero_point")
# By the name and the type of the tensor of codes: their kind, and the widths that it can hold.
_STORED = {
    ("weight", "int8"): ("int", range(1, 9)),
    ("weight", "float8_e4m3fn"): ("float", (8,)),
    (_PACKED, "int32"): ("int", range(1, 9)),
    (_PACKED, "uint8"): ("float", (4, 6)),
}
# Every 6-bit float is an 8-bit float too.
_FP6_AS_FP8 = np.arange(64, dtype=np.uint8).view("float6_e2m3fn").astype(np.float32).astype(FP8)

# A module's tensors, by their names within it. The codes are first, and then the scales.
Parts = dict[str, Tensor]


def take_weights(
    source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
) -> list[DecodedTensor]:
    groups, modules = read_groups(source, settings), stored_modules(tensors)
    fitting = {module: fitting_groups(groups, parts) for module, parts in modules.items()}
    weights: list[DecodedTensor] = []
    for module, group in assign(source, fitting, lambda group: group.weights).items():
        assert group.weights is not None
        weights.append(_Weight(module + WEIGHT, modules[module], group.weights))
        for part in modules[module].values():
            del tensors[part.name]
    return weights


def stored_modules(tensors: Mapping[str, Tensor]) -> dict[str, Parts]:
    modules, suffix = {}, f".{_SCALE}"
    for module in (name.removesuffix(suffix) for name in tensors if name.endswith(suffix)):
        names = {key: f"{module}.{key}" for key in (_PACKED, "weight", _SCALE, *_OTHERS)}
        parts = {key: tensors[name] for key, name in names.items() if name in tensors}
        key, codes = next(iter(parts.items()))
        if (key, codes.dtype.name) not in _STORED:
            raise fault_in(parts[_SCALE], "has no quantized weight")
        if key == _PACKED and "weight" in parts:
            raise fault_in(codes, f"lies beside {names['weight']!r}; only one can be the weight")
        check_matrix(codes)
        modules[module] = parts
    return modules


def fitting_groups(groups: Sequence[Group], parts: Parts) -> list[Group]:
    """Those that a module with these tensors could belong to."""
    key, codes = next(iter(parts.items()))
    kind, widths = _STORED[key, codes.dtype.name]
    alike = [
        (group, stated)
        for group in groups
        if (stated := group.weights) and stated.kind == kind and stated.bits in widths
    ]
    if not alike:
        raise fault_in(codes, f"is {codes.dtype.name}, which no config group stores")
    # If none fits, reading it as one of them tells what is wrong.
    return [group for group, stated in alike if _fits(parts, stated)] or [alike[0][0]]


def _fits(parts: Parts, stated: Weights) -> bool:
    if not (stated.symmetric or _ZEROS in parts):
        return False
    (*_, rows, _), columns = next(iter(parts.values())).shape, _columns(parts, stated)
    height, width = stated.block or (1, stated.group_size or max(columns, 1))
    blocks = (-(-rows // height), -(-columns // width))
    scale = parts[_SCALE].shape
    return scale[-2:] == blocks or (blocks[1] == 1 and (len(scale) < 2 or math.prod(scale) == 1))


def _columns(parts: Parts, stated: Weights) -> int:
    key, codes = next(iter(parts.items()))
    if key != _PACKED:
        return codes.shape[-1]
    word_bits = 8 * codes.dtype.itemsize
    most = codes.shape[-1] * word_bits // stated.bits
    # The last word may be partly empty.
    whole_groups = (stated.group_size or 0) * math.prod(parts[_SCALE].shape[-1:])
    return whole_groups if -(-whole_groups * stated.bits // word_bits) == codes.shape[-1] else most


class _Weight(RowMajorTensor):
    __slots__ = ("_is_packed", "_shape", "_stated", "_zeros")

    def __init__(self, name: str, parts: Parts, stated: Weights) -> None:
        columns, is_integer = _columns(parts, stated), stated.kind == "int"
        if columns == 0 or (
            _PACKED in parts and stated.bits == 6 and not is_integer and columns % 4
        ):
            raise fault_in(parts[_PACKED], f"does not hold whole rows of {stated.bits} bits")
        format = FP4 if stated.bits == 4 else FP8
        format = bits.holding_format(stated.bits, columns) if is_integer else format
        block = (1, min(stated.group_size, columns)) if stated.group_size else stated.block
        extras = _extras(parts, is_integer)
        super().__init__(name, list(parts.values()), format, block, columns=columns, extras=extras)
        if stated.group_size and self.coding.block[1] != min(stated.group_size, columns):
            fault = f"does not fit {stated.bits} bits in groups of {stated.group_size}"
            raise fault_in(self._scale, f"of {list(self._scale.shape)} {fault}")
        self._stated, self._is_packed = stated, _PACKED in parts
        self._shape, self._zeros = parts.get(_SHAPE), parts.get(_ZEROS)
        if not stated.symmetric:
            self._check_zero_points()
        self._coding = self._coding._replace(
            has_zero_points=not stated.symmetric, is_reordered=_GROUPS in parts
        )

    @property
    def _has_packed_zeros(self) -> bool:
        """The first releases left them unpacked."""
        return self._zeros is not None and self._zeros.dtype == np.int32 and self._is_packed

    def _check_zero_points(self) -> None:
        if self._zeros is None:
            raise fault_in(self._scale, f"is of asymmetric weights, but has no {_ZEROS}")
        expected = self._scale.shape
        if self._has_packed_zeros:
            *stack, rows, columns = self.shape
            words = -(-rows * self._stated.bits // 32)
            expected = (*stack, words, -(-columns // self.coding.block[1]))
        if self._zeros.shape != expected or self._zeros.dtype.kind != "i":
            raise fault_in(self._zeros, f"must be integers of {list(expected)}")

    def _codes(self, start: int, stop: int) -> Array:
        self._check_unused_parts(start)
        stored, width = super()._codes(start, stop), self._stated.bits
        if self._stated.kind == "float":
            return _FP6_AS_FP8[bits.unpack(stored, 6)[:, : self.columns]] if width == 6 else stored
        if self._is_packed:
            return bits.offset_codes(stored, width, self.columns)
        self._check_range(self.origin, stored)
        return bits.as_codes(stored, self.coding.format)

    def _zero_points(self, start: int, stop: int) -> Array | None:
        if self._stated.symmetric or self._zeros is None:
            return None
        if self._has_packed_zeros:
            spans = by_matrix(start, stop, self.shape[-2])
            return np.concatenate([self._unpack_zeros(self._zeros, *span) for span in spans])
        values, _, of_each_row = self._read_blocks(self._zeros, start, stop)
        self._check_range(self._zeros, values)
        return values.astype(np.int8).take(of_each_row, 0)

    def _unpack_zeros(self, zeros: Tensor, matrix: int, rows: range) -> Array:
        """They are packed down the columns. Each run of 32 rows begins with a word."""
        (words, across), width = zeros.shape[-2:], self._stated.bits
        span = (rows.start // 32 * width, min(-(-rows.stop // 32) * width, words))
        packed = zeros.read_elements(*((matrix * words + word) * across for word in span))
        fields = bits.unpack(packed.reshape(-1, across).T, width)
        return bits.centered(fields[:, rows.start % 32 :][:, : len(rows)], width).T

    def _check_range(self, part: Tensor, values: Array) -> None:
        limit = 1 << self._stated.bits - 1
        if (
            limit <= np.iinfo(values.dtype).max
            and not -limit <= values.min() <= values.max() < limit
        ):
            raise fault_in(part, f"holds numbers that do not fit {self._stated.bits} bits")

    def _check_unused_parts(self, start: int) -> None:
        """They show a config that is not that of these tensors."""
        shape, zeros, expected = self._shape, self._zeros, list(self.shape)
        if start == 0 and shape and shape.read().tolist() != expected:
            raise fault_in(shape, f"should hold {expected}, at {self._stated.bits} bits")
        if start == 0 and zeros and self._stated.symmetric and zeros.as_bytes().read().any():
            raise fault_in(zeros, "is not zero, though the weights are said to be symmetric")


def _extras(parts: Parts, is_integer: bool) -> Extras:
    overall, smoothing, scale = parts.get(_GLOBAL_SCALE), parts.get(_SMOOTHING), parts[_SCALE]
    if overall is None and scale.dtype == DTYPES["F8_E4M3"] and not is_integer:
        raise fault_in(scale, f"has no {_GLOBAL_SCALE}")
    if _GROUPS in parts and not is_integer:
        raise fault_in(parts[_GROUPS], "reorders float codes, which lowcast cannot decode")
    is_signed = is_integer and scale.dtype.itemsize > 1
    return Extras(factor(overall, divides=True), factor(smoothing), parts.get(_GROUPS), is_signed)
