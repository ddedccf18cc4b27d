"""The `out` argument: filled and returned, or refused with nothing written."""

import numpy as np
import pytest
import torch

import lowcast
from operator_calls import TWO_STEPS, WITH_OUT
from support import arrays_of, assert_same_bits, at_byte_offset, channels_last, normal, to_torch

X = normal((2, 3, 5, 46))
FILLER = 0x11
PLACEMENTS = {
    "contiguous": np.copy,
    "odd address": lambda a: at_byte_offset(a, 1),
    "reversed": lambda a: np.flip(np.flip(a).copy()) if a.ndim else a.copy(),
    "fortran": lambda a: a.copy(order="F"),
    "channels-last": lambda a: channels_last(a) if a.ndim >= 3 else a.copy(),
}


def blank(array):
    size = array.itemsize * array.size
    return np.full(size, FILLER, np.uint8).view(array.dtype).reshape(array.shape)


def is_blank(arrays):
    return all(set(array.tobytes()) == {FILLER} for array in arrays)


def blanks_for(result):
    arrays = [blank(array) for array in arrays_of(result)]
    if isinstance(result, lowcast.QuantizedTensor) and result.zero_point is not None:
        arrays[-1][...] = 1  # The filler is no valid zero point.
    return arrays


def in_the_form_of(result, arrays):
    if not isinstance(result, lowcast.QuantizedTensor):
        return tuple(arrays) if isinstance(result, tuple) else arrays[0]
    block = result.block if result.qscheme == "per_block_affine" else None
    names = [n for n in ("scale", "zero_point", "global_scale") if getattr(result, n) is not None]
    parts = dict(zip(names, arrays[1:], strict=True))
    return lowcast.QuantizedTensor(arrays[0], result.format, **parts, axis=result.axis, block=block)


def assert_refused(name, arrays, error, match):
    out = in_the_form_of(WITH_OUT[name](X), arrays)
    before = [array.copy() for array in arrays]
    with pytest.raises(error, match=match):
        WITH_OUT[name](X, out=out)
    assert_same_bits(tuple(arrays), tuple(before))


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("name", WITH_OUT)
def test_out_is_filled_and_returned(name, placement):
    for x in (X, channels_last(X)):
        expected = WITH_OUT[name](x)
        arrays = [PLACEMENTS[placement](array) for array in blanks_for(expected)]
        out = in_the_form_of(expected, arrays)
        assert WITH_OUT[name](x, out=out) is out
        if name == "pool backward":  # The layout of `out` decides the order of its sums.
            np.testing.assert_allclose(out, expected, atol=1e-5)
        else:
            assert_same_bits(tuple(arrays), expected)


def test_the_gradient_of_pooling_has_the_size_that_was_asked_for():
    with pytest.raises(ValueError, match=r"out must have shape \[2, 3, 7, 3\], not \[2, 3, 7, 4\]"):
        WITH_OUT["pool backward"](X, out=np.empty((2, 3, 7, 4), np.float32))


@pytest.mark.parametrize("name", WITH_OUT)
def test_out_may_be_torch_tensors(name):
    expected = WITH_OUT[name](X)
    arrays = blanks_for(expected)
    out = in_the_form_of(expected, [to_torch(array) for array in arrays])
    assert WITH_OUT[name](X, out=out) is out
    assert_same_bits(tuple(arrays), expected)


@pytest.mark.parametrize("name", WITH_OUT)
def test_the_gaps_in_a_strided_out_are_left_alone(name):
    expected = WITH_OUT[name](X)
    arrays = blanks_for(expected)
    padded = blank(arrays[0].repeat(2, axis=-1))
    arrays[0] = padded[..., ::2]
    WITH_OUT[name](X, out=in_the_form_of(expected, arrays))
    assert_same_bits(tuple(arrays), expected)
    assert is_blank([padded[..., 1::2]])


@pytest.mark.parametrize("name", WITH_OUT)
def test_an_earlier_result_serves_as_out(name):
    out = WITH_OUT[name](X)
    assert_same_bits(WITH_OUT[name](-3 * X, out=out), WITH_OUT[name](-3 * X))


@pytest.mark.parametrize("width", [1, 46, 1368])
def test_input_and_output_one_element_off_alignment(width, target):
    x = normal((7, width))
    expected = lowcast.dynamic_quant(x)
    memory = at_byte_offset(np.full(x.size + 65, FILLER, np.int8), 0)
    codes = memory[1:-64].reshape(x.shape)
    out = lowcast.QuantizedTensor(codes, "int8", at_byte_offset(np.ones(7, np.float32), 4), axis=0)
    assert_same_bits(lowcast.dynamic_quant(at_byte_offset(x, 4), out=out), expected)
    assert is_blank([memory[:1], memory[-64:]])


def test_empty_quantized_as_out():
    out = lowcast.empty_quantized(X.shape, "int4", 1, 0)
    assert_same_bits(
        lowcast.quantize(X, "int4", 0.5, 2, out=out), lowcast.quantize(X, "int4", 0.5, 2)
    )
    assert lowcast.quantize(-X, "int4", out.scale, out.zero_point, out=out).scale.item() == 0.5
    rows = X.reshape(30, 46)
    out = lowcast.empty_quantized(rows.shape, "int8", 1, axis=0)
    assert_same_bits(lowcast.dynamic_quant(rows, out=out), lowcast.dynamic_quant(rows))


def test_out_takes_the_granularity_of_the_result():
    x = normal((4, 4))
    out = lowcast.dynamic_quant(x)
    assert lowcast.dynamic_quant(x, mode="perchannel", out=out).axis == 1
    assert lowcast.quantize(x, "int8", [1, 2, 3, 4], axis=0, out=out).axis == 0


@pytest.mark.parametrize("name", WITH_OUT)
def test_a_read_only_part_is_refused(name):
    result = WITH_OUT[name](X)
    for part in range(len(arrays_of(result))):
        arrays = blanks_for(result)
        arrays[part].flags.writeable = False
        assert_refused(name, arrays, ValueError, "out.* is read-only")


@pytest.mark.parametrize("name", WITH_OUT)
def test_another_shape_is_refused(name):
    other = WITH_OUT[name](X[:1]) if name != "ifmr" else (np.ones(2, np.float32),) * 2
    arrays = blanks_for(other)
    with pytest.raises(ValueError, match=r"out.* must have shape \["):
        WITH_OUT[name](X, out=in_the_form_of(other, arrays))
    assert is_blank(arrays[:2])


@pytest.mark.parametrize("name", ["cast", "decode", "dequantize", "quant_max", "ifmr", "pool"])
def test_another_dtype_is_refused(name):
    arrays = blanks_for(WITH_OUT[name](X))
    arrays[-1] = np.zeros(arrays[-1].shape, np.float16)
    assert_refused(name, arrays, TypeError, r"out.* must be \w+, not float16")


@pytest.mark.parametrize("name", WITH_OUT)
@pytest.mark.parametrize("out", [3, [], "out", np.float32(1)], ids=repr)
def test_another_kind_of_object_is_refused(name, out):
    with pytest.raises(TypeError, match="out must be"):
        WITH_OUT[name](X, out=out)


@pytest.mark.parametrize("name", sorted(WITH_OUT.keys() - set(TWO_STEPS)))
def test_overlap_with_x_is_refused(name):
    result = WITH_OUT[name](X)
    for part, array in enumerate(arrays_of(result)):
        if array.ndim == 0:
            continue  # A QuantizedTensor cannot be made with a global scale of 0.
        x = np.zeros_like(X)
        arrays = blanks_for(result)
        arrays[part] = np.ndarray(array.shape, array.dtype, x, x.nbytes - array.nbytes)
        with pytest.raises(ValueError, match=r"(out|grad_input).* overlaps"):
            WITH_OUT[name](x, out=in_the_form_of(result, arrays))
        assert not x.any()


def test_overlap_with_codes_is_refused():
    memory = np.zeros((1, 4, 4), np.float32)
    q = lowcast.QuantizedTensor(memory.view(np.int32), "int32", 1)
    with pytest.raises(ValueError, match=r"^decode: out overlaps codes"):
        lowcast.decode(q.codes, "int32", out=memory)
    with pytest.raises(ValueError, match=r"^dequantize: out overlaps codes"):
        q.dequantize(out=memory)
    q = lowcast.quantize(memory, "int8", 1)
    with pytest.raises(ValueError, match=r"^adaptive_avg_pool2d: out.* overlaps"):
        lowcast.adaptive_avg_pool2d(q, 4, out=q)


@pytest.mark.parametrize(
    ("out", "reason"),
    [
        (torch.zeros(1).expand(4), "overlaps itself"),
        (torch.zeros(4, requires_grad=True), "requires a gradient"),
        (torch._neg_view(torch.zeros(4)), "is a negated view"),
        (torch._efficientzerotensor(4), "is a lazy zero tensor"),
    ],
)
def test_a_torch_tensor_that_cannot_be_written_is_refused(out, reason):
    with pytest.raises(ValueError, match=f"^decode: out {reason}"):
        lowcast.decode([1, 2, 3, 4], "int8", out=out)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("quantize", lambda out: lowcast.quantize(X, "uint8", [1, 1, 0], 0, axis=1, out=out)),
        ("quantize", lambda out: lowcast.quantize(X, "uint8", 1, [0, 0, 256], axis=1, out=out)),
        ("quantize", lambda out: lowcast.quantize(X, "uint8", 1, axis=1, out=out)),
        ("quantize", lambda out: lowcast.quantize(X, "hifloat8", 1, 0, axis=1, out=out)),
        ("pertoken", lambda out: lowcast.dynamic_quant(X, symmetric=False, out=out)),
        (
            "pertoken",
            lambda out: lowcast.dynamic_quant(
                X, smooth_scales=np.ones((2, 46)), group_index=[9, 29], out=out
            ),
        ),
        (
            "grouped_quant_max",
            lambda out: lowcast.grouped_quant_max(X, [1, -1], [1, 2], "hifloat8", out=out),
        ),
        ("ifmr", lambda out: lowcast.ifmr([1, np.inf], out=out)),
    ],
)
def test_a_call_that_fails_writes_nothing(name, call):
    out = WITH_OUT[name](X)
    with pytest.raises(ValueError, match=r"^\w+: "):
        call(out)
    assert_same_bits(out, WITH_OUT[name](X))
