"""nvfp4_quant against compressed-tensors and torchao, and global scales in a QuantizedTensor."""

import copy
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors import safe_open
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

import lowcast
import lowcast.torch as lt
from support import assert_same_bits, normal, to_torch

E2M1, E4M3 = "float4_e2m1fn", ml_dtypes.float8_e4m3fn
ARGS = preset_name_to_scheme("NVFP4A16", []).weights
STORED = Path(__file__).parents[1] / "stored"
# Rows of unequal sizes, so that parts of the tensor would choose different global scales.
W = normal((96, 512)) * np.geomspace(1, 0.01, 96, dtype=np.float32)[:, None]


def by_compressed_tensors(w, g):
    """The codes' values, the scales, and the dequantized values."""
    w = to_torch(w).float()
    blocks = w.unflatten(1, (-1, 16))
    scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), ARGS, global_scale=g)
    arguments = (w, scale.float(), zero, ARGS)
    values = fake_quantize(*arguments, global_scale=g)
    return quantize(*arguments, global_scale=g), scale.float().numpy(), values.numpy()


def block_errors(q, x):
    return np.square(q.dequantize().astype(np.float64) - x).reshape(-1, 16).sum(axis=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_our_global_scale_gives_the_bytes_and_values_of_compressed_tensors(dtype):
    q = lowcast.nvfp4_quant(W.astype(dtype))
    codes, scale, values = by_compressed_tensors(
        W.astype(dtype), 1 / to_torch(q.global_scale[None])
    )
    np.testing.assert_array_equal(q.scale.astype(np.float32), scale)
    np.testing.assert_array_equal(q.codes, pack_fp4_to_uint8(codes))
    np.testing.assert_array_equal(q.dequantize(), values)
    np.testing.assert_array_equal(q.dequantize("bfloat16").astype(np.float32), values)


def test_their_global_scale_differs_only_at_ties():
    g = generate_gparam(to_torch(W).min(), to_torch(W).max())
    codes, scale, _ = by_compressed_tensors(W, g)
    q = lowcast.nvfp4_quant(W, global_scale=1 / g)
    assert (q.scale.astype(np.float32) == scale).mean() > 0.999
    assert (lowcast.decode(q.codes, E2M1) == codes.numpy()).mean() > 0.999


def test_torchao_gives_the_same_scales_and_codes():
    global_scale = per_tensor_amax_to_scale(to_torch(W).abs().max())
    scale, codes = nvfp4_quantize(to_torch(W), 16, global_scale)
    q = lowcast.nvfp4_quant(W, global_scale=global_scale)
    np.testing.assert_array_equal(q.scale.astype(np.float32), scale.float())
    assert (q.codes == codes.numpy()).mean() > 0.999  # It multiplies by a reciprocal.


@pytest.mark.parametrize("search", [False, True])
def test_rows_under_a_shared_global_scale_are_those_of_the_whole(search):
    whole = lowcast.nvfp4_quant(W, search=search)
    shared = lowcast.nvfp4_global_scale(np.abs(W).max())
    assert_same_bits(lowcast.nvfp4_quant(W[70:], global_scale=shared, search=search), whole[70:])


def test_the_search_never_loses_and_nearly_matches_trying_every_scale():
    plain, searched = lowcast.nvfp4_quant(W), lowcast.nvfp4_quant(W, search=True)
    assert (block_errors(searched, W) <= block_errors(plain, W) * 1.00001).all()
    assert block_errors(searched, W).sum() < 0.8 * block_errors(plain, W).sum()
    every = [
        lowcast.quantize(W, E2M1, scale, global_scale=plain.global_scale)
        for scale in np.arange(1, 127, dtype=np.uint8).view(E4M3)
    ]
    least = np.min([block_errors(q, W) for q in every], axis=0)
    assert block_errors(searched, W).sum() < 1.01 * least.sum()


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("size", [0, 1e-44, 1e-30, 1, 3.4e38])
def test_finite_values_give_positive_scales_and_finite_values(size, search):
    x = W[:4] / np.abs(W[:4]).max() * np.float32(size)
    x[:, :16] = 0
    x[:, 16:32] *= 1e-7
    q = lowcast.nvfp4_quant(x, search=search)
    assert (q.scale.astype(np.float32) > 0).all() and 0 < 1 / q.global_scale < np.inf
    assert np.isfinite(q.dequantize()).all() and not q.dequantize()[:, :16].any()


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_block(bad):
    x = W.copy()
    x[50, 20] = bad
    expected = lowcast.nvfp4_quant(W).dequantize()
    expected[50, 16:32] = np.nan
    np.testing.assert_array_equal(lowcast.nvfp4_quant(x).dequantize(), expected)


@pytest.mark.parametrize("shape", [(6,), (3, 46), (2, 3, 18), (0, 16), (4, 0)])
def test_a_partial_block_is_as_if_zeros_followed(shape):
    x = normal(shape)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -shape[-1] % 16)])
    values = lowcast.nvfp4_quant(x, search=True).dequantize()
    assert_same_bits(
        values, lowcast.nvfp4_quant(padded, search=True).dequantize()[..., : shape[-1]]
    )


def test_out_gets_the_global_scale_and_must_have_one():
    out = lowcast.nvfp4_quant(W * 64)
    assert lowcast.nvfp4_quant(W, out=out) is out
    assert_same_bits(out, lowcast.nvfp4_quant(W))
    with pytest.raises(ValueError, match=r"out\.global_scale is read-only"):
        lowcast.nvfp4_quant(W[:2], out=out[:2])
    with pytest.raises(ValueError, match=r"out\.global_scale must be None"):
        two_levels = lowcast.quantize(W, "int8", 1, global_scale=2)
        lowcast.quantize(W, "int8", 1, out=two_levels)
    with pytest.raises(ValueError, match="out has a global_scale"):
        lowcast.dynamic_quant(W, mode="pertensor", out=two_levels)


@pytest.mark.parametrize("bad", [0, -1, np.nan, np.inf, [1, 2]])
def test_a_bad_global_scale_is_refused(bad):
    for call in (
        lambda: lowcast.nvfp4_quant(W, global_scale=bad),
        lambda: lowcast.quantize(W, "int8", 1, global_scale=bad),
        lambda: lowcast.empty_quantized(4, "int8", 1, global_scale=bad),
        lambda: lowcast.QuantizedTensor(np.int8([1]), "int8", 1, global_scale=bad),
    ):
        with pytest.raises(ValueError, match="global_scale must be"):
            call()


def test_each_scale_is_multiplied_first_and_quantize_is_the_inverse():
    q = lowcast.nvfp4_quant(W, global_scale=0.0123)
    products = q.scale.astype(np.float32) * np.float32(0.0123)
    assert_same_bits(q.dequantize(), lowcast.decode(q.codes, E2M1) * products.repeat(16, axis=1))
    assert_same_bits(lowcast.quantize(W, E2M1, q.scale, block=16, global_scale=0.0123), q)
    assert lowcast.squared_error(W, q)[1] == pytest.approx(block_errors(q, W).sum())
    assert q.nbytes == W.size // 2 + W.size // 16 + 4
    assert repr(q).endswith("block=(1, 16), global_scale=0.0123)")


def test_e4m3_scales_are_kept_only_under_a_global_scale():
    scale = np.array(2, E4M3)
    assert lowcast.quantize(W, "int8", scale).scale.dtype == np.float32
    assert lowcast.quantize(W, "int8", scale, global_scale=1).scale.dtype == E4M3


def test_pooling_and_torchs_own_tensors_keep_the_values():
    q = lowcast.quantize(np.full((2, 4, 4), 3.0), "int8", [1, 2], 5, axis=0, global_scale=0.25)
    assert (lowcast.adaptive_avg_pool2d(q, 2).dequantize() == 3).all()
    assert (lt.to_torch(q).dequantize() == 3).all()


def test_it_survives_pickles_copies_and_files(tmp_path):
    q = lowcast.nvfp4_quant(W, global_scale=0.0123)
    q.save(tmp_path / "q")
    loaded = lowcast.QuantizedTensor.load(tmp_path / "q")
    for other in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q), loaded):
        assert_same_bits(other, q)


def test_only_a_global_scale_takes_the_second_file_version(tmp_path):
    asymmetric = lowcast.block_quant(W, "int4", symmetric=False)
    for q, version in ((asymmetric, "1"), (lowcast.nvfp4_quant(W), "2")):
        q.save(tmp_path / "q")
        with safe_open(tmp_path / "q", "pt") as file:
            assert file.metadata()["lowcast.version"] == version


def test_a_stored_file_of_version_2_opens():
    q = lowcast.QuantizedTensor.load(STORED / "quantized-tensor-2.safetensors")
    assert (q.format, q.block, q.scale.dtype, q.global_scale) == (E2M1, (1, 16), E4M3, 0.25)
    assert q.dequantize().tolist() == [[6, -3, 0.5, 0] * 4 + [18, -1.5]]
