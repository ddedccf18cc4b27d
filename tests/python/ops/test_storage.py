"""QuantizedTensor's file format."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import lowcast
from lowcast._files import safetensors as _safetensors
from lowcast._ops import tensor_file
from lowcast._ops.tensor_file import SavedTensor

ONE = np.ones(1, np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "q.safetensors"


def codes(*shape, dtype=np.int8):
    return np.arange(np.prod(shape, dtype=int), dtype=np.uint8).view(dtype).reshape(shape)


def channels_last(array, channel_axis):
    return np.moveaxis(np.moveaxis(array, channel_axis, -1).copy(), -1, channel_axis)


def exactly(field):
    is_array = isinstance(field, np.ndarray)
    return (field.dtype, field.shape, field.tobytes()) if is_array else field


ROUND_TRIPS = {
    "per tensor": SavedTensor(codes(2, 3), "int8", ONE, None, None, None),
    "axis 0": SavedTensor(codes(1, 3), "int8", ONE, np.int32([-3]), 0, None),
    "special scales": SavedTensor(
        codes(3, 2, dtype=ml_dtypes.float8_e5m2),
        "float8_e5m2",
        np.float32([0, np.nan, np.inf]),
        np.float32([0, 0.5, np.nan]),
        0,
        None,
    ),
    "e8m0 blocks": SavedTensor(
        codes(2, 16, dtype=np.uint8),
        "float4_e2m1fn",
        np.uint8([[0], [255]]).view(ml_dtypes.float8_e8m0fnu),
        None,
        None,
        (1, 32),
    ),
    "0-d": SavedTensor(codes(), "int8", np.array(2, np.float32), None, None, ()),
    "empty": SavedTensor(codes(0, 4), "int8", ONE[:0], None, 0, None),
    "strided": SavedTensor(codes(4, 6).T[::-2], "int8", ONE, None, None, None),
}


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_every_field_survives(path, name):
    tensor_file.save(path, ROUND_TRIPS[name])
    assert list(map(exactly, tensor_file.load(path))) == list(map(exactly, ROUND_TRIPS[name]))


@pytest.mark.parametrize(
    "array",
    [
        codes(2, 3, 4, 5),
        channels_last(codes(3, 4, 5), 0),
        channels_last(codes(2, 3, 4, 5), 1),
        channels_last(codes(2, 3, 4, 5, 2), 1),
    ],
    ids=["NCHW", "HWC", "NHWC", "NDHWC"],
)
def test_the_layout_survives_and_other_readers_need_not_know_it(path, array):
    tensor_file.save(path, SavedTensor(array, "int8", ONE, None, None, None))
    loaded = tensor_file.load(path).codes
    assert loaded.strides == array.strides
    assert loaded.flags.writeable
    np.testing.assert_array_equal(loaded, array)
    np.testing.assert_array_equal(safetensors.numpy.load_file(path)["codes"], array)


# Files of version 1 must open for ever: add to these, and never change them.
VERSION_1_PER_CHANNEL = (
    b"\x30\x01\x00\x00\x00\x00\x00\x00"
    b'{"__metadata__":{"lowcast.version":"1","lowcast.format":"uint8","lowcast.axis":"0","lowc'
    b'ast.layout":"channels_last"},"scale":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},"z'
    b'ero_point":{"dtype":"I32","shape":[2],"data_offsets":[8,16]},"codes":{"dtype":"U8","shap'
    b'e":[2,2,2],"data_offsets":[16,24]}}     '
    b"\x00\x00\x00\x3f\x00\x00\x00\x40\x01\x00\x00\x00\x0a\x00\x00\x00"
    b"\x00\x01\x02\x03\x04\x05\x06\x07"
)
VERSION_1_PER_BLOCK = (
    b"\xd8\x00\x00\x00\x00\x00\x00\x00"
    b'{"__metadata__":{"lowcast.version":"1","lowcast.format":"float4_e2m1fn","lowcast.block":'
    b'"1,4"},"codes":{"dtype":"U8","shape":[1,3],"data_offsets":[0,3]},"scale":{"dtype":"F8_E8'
    b'M0","shape":[1,2],"data_offsets":[3,5]}}'
    b"\x21\xf7\xa3\x80\x7e"
)


def test_version_1_per_channel_opens(path):
    path.write_bytes(VERSION_1_PER_CHANNEL)
    q = lowcast.QuantizedTensor.load(path)
    assert (q.format, q.qscheme, q.axis) == ("uint8", "per_channel_affine", 0)
    assert q.codes.strides == (1, 4, 2)
    assert q.dequantize().tolist() == [[[-0.5, 0], [0.5, 1]], [[-12, -10], [-8, -6]]]


def test_version_1_per_block_opens(path):
    path.write_bytes(VERSION_1_PER_BLOCK)
    q = lowcast.QuantizedTensor.load(path)
    assert (q.format, q.shape, q.block, q.zero_point) == ("float4_e2m1fn", (1, 6), (1, 4), None)
    assert q.dequantize().tolist() == [[1, 2, 12, -12, 0.75, -0.5]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lowcast.version": None}, "not written by QuantizedTensor.save"),
        ({"lowcast.version": "3"}, "version 3.*upgrade lowcast"),
        ({"lowcast.version": "0"}, "no format version 0"),
        ({"lowcast.version": "one"}, "lowcast.version holds 'one'"),
        ({"lowcast.format": None}, "lacks lowcast.format"),
        ({"lowcast.axis": "1.5"}, "lowcast.axis holds '1.5'"),
        ({"lowcast.block": "1,x"}, "lowcast.block holds 'x'"),
        ({"lowcast.layout": "channels_last"}, "rank 2 cannot have the lowcast.layout"),
    ],
)
def test_bad_metadata_is_refused_by_name(path, change, cause):
    metadata = {"lowcast.version": "1", "lowcast.format": "int8"} | change
    metadata = {key: value for key, value in metadata.items() if value is not None}
    _safetensors.write(path, {"codes": codes(2, 2), "scale": ONE}, metadata)
    with pytest.raises(ValueError, match=f"q.safetensors: .*{cause}"):
        lowcast.QuantizedTensor.load(path)


@pytest.mark.parametrize("names", [["codes"], ["scale"], ["codes", "scale", "zero_points"]])
def test_missing_or_unknown_tensors_are_refused(path, names):
    metadata = {"lowcast.version": "1", "lowcast.format": "int8"}
    _safetensors.write(path, dict.fromkeys(names, ONE), metadata)
    with pytest.raises(ValueError, match="expected the tensors codes, scale"):
        lowcast.QuantizedTensor.load(path)


def test_a_missing_or_cut_off_file_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"q\.safetensors"):
        lowcast.QuantizedTensor.load(path)
    path.write_bytes(VERSION_1_PER_BLOCK[:-1])
    with pytest.raises(ValueError, match=r"q\.safetensors: the file is cut off"):
        lowcast.QuantizedTensor.load(path)
