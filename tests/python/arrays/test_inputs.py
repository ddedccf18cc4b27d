"""Every operator takes arrays as people make them, and gives what their plain copy gives."""

import numpy as np
import pytest
import torch

import lowcast
from operator_calls import ALL, ELEMENTWISE
from support import (
    FLOAT_TYPES,
    arrays_of,
    assert_same_bits,
    at_byte_offset,
    channels_last,
    every_value,
    is_channels_last,
    normal,
    to_torch,
    uniform,
)

SHAPE = (2, 3, 5, 46)


class OnlyDLPack:
    """A tensor of a library that lowcast knows nothing about."""

    def __init__(self, array, device=(1, 0)):
        self._array, self._device = array, device

    def __len__(self):
        return len(self._array)

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._device


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def in_packed_records(x):
    """Strides that are not whole elements."""
    records = np.zeros(x.shape, [("flag", np.uint8), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


# Each gives the same values in another form.
FORMS = {
    "fortran": np.asfortranarray,
    "every other": lambda x: x.repeat(2, axis=-1)[..., ::2],
    "slice of rows": lambda x: np.concatenate([x, x], axis=-1)[..., : x.shape[-1]],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "channels-last": channels_last,
    "read-only": read_only,
    "odd address": lambda x: at_byte_offset(x, 1),
    "packed records": in_packed_records,
    "swapped bytes": lambda x: x.byteswap().view(x.dtype.newbyteorder()),
    "subclass": np.ma.array,
    "torch": to_torch,
    "torch parameter": lambda x: torch.nn.Parameter(to_torch(x)),
    "torch transposed": lambda x: to_torch(x).mT.contiguous().mT,
    "torch channels-last": lambda x: to_torch(x).contiguous(memory_format=torch.channels_last),
    "torch with an offset": lambda x: torch.cat([to_torch(-x), to_torch(x)])[len(x) :],
    "torch negated view": lambda x: torch._neg_view(to_torch(-x)),
}
FLOAT32_FORMS = {
    "float64": lambda x: x.astype(np.float64),
    "list": lambda x: x.tolist(),
    "list of arrays": list,
    "torch float64": lambda x: to_torch(x).double(),
    "dlpack": OnlyDLPack,
    "read-only dlpack": lambda x: OnlyDLPack(read_only(x)),
    "reversed dlpack": lambda x: OnlyDLPack(FORMS["reversed"](x)),
}


def assert_same_result(name, actual, expected):
    if name not in ("pool", "pool backward", "squared_error"):
        return assert_same_bits(actual, expected)
    # The layout sets the order of a sum of floats.
    for got, wanted in zip(arrays_of(actual), arrays_of(expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        tolerance = 2.0**-7 if got.itemsize == 2 else 1e-6
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, 1e-6)
    return None


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ALL)
def test_any_form_of_each_dtype(name, form):
    for dtype in FLOAT_TYPES:
        x = normal(SHAPE, dtype)
        assert_same_result(name, ALL[name](FORMS[form](x)), ALL[name](x))


@pytest.mark.parametrize("form", FLOAT32_FORMS)
@pytest.mark.parametrize("name", ALL)
def test_what_counts_as_float32(name, form):
    x = normal(SHAPE)
    assert_same_result(name, ALL[name](FLOAT32_FORMS[form](x)), ALL[name](x))


@pytest.mark.parametrize("name", ALL)
def test_zero_strides(name):
    x = np.broadcast_to(normal((3, 1, 46)), SHAPE)
    assert_same_result(name, ALL[name](x), ALL[name](x.copy()))


def test_outside_cast_float64_is_first_rounded_to_float32(target):
    x = np.full(70, np.nextafter(2.5, 3))
    assert lowcast.cast(x, "int8").tolist() == [3] * 70
    assert lowcast.quantize(x, "int8", 1).codes.tolist() == [2] * 70


@pytest.mark.parametrize("form", [name for name in FORMS if "channels" not in name])
def test_any_form_of_the_other_arguments(form):
    x, factors = normal((4, 46)), uniform(0.5, 2, (4, 46))
    results = []
    for change in (FORMS[form], np.asarray):
        q = lowcast.quantize(x, "int8", change(factors), change(np.rint(factors)), block=1)
        ends = change(np.float32([[1, 1, 3, 4]]))[0]
        smoothed = lowcast.dynamic_quant(x, smooth_scales=change(factors), group_index=ends)
        grouped = lowcast.grouped_quant_max(x, change(factors)[:, 0], ends, "hifloat8")
        results.append((*arrays_of(q), q.dequantize(), *arrays_of(smoothed), *grouped))
    assert_same_bits(*results)


@pytest.mark.parametrize("form", [name for name in FORMS if "torch" not in name])
@pytest.mark.parametrize("format", ["int32", "int4", "float8_e5m2"])
def test_any_form_of_codes(format, form):
    codes = lowcast.cast(normal(SHAPE) * 5, format)
    values = lowcast.decode(codes, format)
    assert_same_bits(lowcast.decode(FORMS[form](codes), format), values)
    assert_same_bits(
        lowcast.QuantizedTensor(FORMS[form](codes), format, 2).dequantize(), 2 * values
    )


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_float8_codes_and_torch_dtypes(format, dtype):
    codes = to_torch(every_value(format))
    values = to_torch(lowcast.decode(codes, format, dtype))
    torch.testing.assert_close(values, codes.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_torch_packed_float4_codes():
    packed = torch.tensor([0x21, 0xF7], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert lowcast.decode(packed, "float4_e2m1fn").tolist() == [0.5, 1, 6, -6]


def test_a_tensor_on_another_device_is_refused():
    with pytest.raises(TypeError, match=r"^cast: cannot read x.*not the CPU or an NVIDIA GPU"):
        lowcast.cast(OnlyDLPack(normal(4), device=(10, 0)), "int8")


@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize("shape", [(3, 5, 6), (2, 3, 5, 6), (2, 3, 4, 5, 6)])
def test_elementwise_operators_keep_channels_last(name, shape):
    x = normal(shape)
    result = ELEMENTWISE[name](channels_last(x))
    assert is_channels_last(arrays_of(result)[0])
    assert_same_bits(result, ELEMENTWISE[name](x))


@pytest.mark.parametrize("name", [name for name in ALL if name not in ("ifmr", "squared_error")])
@pytest.mark.parametrize("wrap", [np.asarray, to_torch])
def test_an_empty_batch(name, wrap, target):
    empty = arrays_of(ALL[name](wrap(normal((0, *SHAPE[1:])))))[0]
    full = arrays_of(ALL[name](normal(SHAPE)))[0]
    assert (empty.dtype, empty.shape) == (full.dtype, (0, *full.shape[1:]))


def test_no_elements_have_no_error():
    assert ALL["squared_error"](normal((0, 4))) == (0, 0)


@pytest.mark.parametrize("x", [3, 3.0, np.float16(3), np.array(3.0), torch.tensor(3.0)], ids=repr)
def test_a_single_number(x):
    assert_same_bits(lowcast.cast(x, "int8"), np.int8(3))
    assert_same_bits(lowcast.quantize(x, "int8", 0.5).dequantize(), np.float32(3))
    assert lowcast.quant_max(x, 1, "hifloat8")[1].tolist() == [3]
    assert_same_bits(lowcast.ifmr(x), lowcast.ifmr([3]))


def test_python_integers_of_more_than_64_bits():
    assert lowcast.cast([2**70, -(2**70), 1.5], "int8").tolist() == [127, -128, 2]


def test_a_tensor_outlives_the_torch_tensor_it_was_made_from():
    q = lowcast.QuantizedTensor(torch.full((1000,), 7, dtype=torch.int8), "int8", 1)
    others = [torch.zeros(1000, dtype=torch.int8) for _ in range(20)]
    assert q.codes.ctypes.data not in [other.data_ptr() for other in others]
    assert q.dequantize().tolist() == [7] * 1000
