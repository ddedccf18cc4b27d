"""The safetensors reader and writer, with the safetensors library as the oracle."""

import errno
import json
import os
import stat
import tracemalloc

import numpy as np
import pytest
import safetensors

from lowcast._files import safetensors as _safetensors
from lowcast._files.atomic_write import atomic_write

SHAPES = [(), (0,), (3, 0, 2), (5,), (3, 7), (2, 3, 4)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tensors.safetensors"


def random_bits(shape, dtype):
    high = 2 if dtype == np.bool_ else 256
    size = int(np.prod(shape)) * dtype.itemsize
    return np.random.default_rng(0).integers(high, size=size, dtype="u1").view(dtype).reshape(shape)


def file_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", _safetensors.DTYPES)
def test_the_library_reads_what_we_write(path, name):
    arrays = {str(shape): random_bits(shape, _safetensors.DTYPES[name]) for shape in SHAPES}
    _safetensors.write(path, arrays, {"née": "模型"})
    found = {
        key: (tensor["dtype"], tuple(tensor["shape"]), bytes(tensor["data"]))
        for key, tensor in safetensors.deserialize(path.read_bytes())
    }
    assert found == {key: (name, array.shape, array.tobytes()) for key, array in arrays.items()}
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == {"née": "模型"}


@pytest.mark.parametrize("dtype", _safetensors.DTYPES.values(), ids=str)
def test_we_read_what_the_library_writes(path, dtype):
    torch = pytest.importorskip("torch", reason="the library writes FP8 only from PyTorch")
    from safetensors.torch import save_file

    array = random_bits((3, 8), dtype)
    tensor = torch.from_numpy(array.view(np.uint8)).view(getattr(torch, dtype.name))
    save_file({"模型": tensor, "empty": torch.zeros(0, 2)}, path, {"key": "value"})
    header = _safetensors.read_header(path)
    found = header.tensors["模型"].read()
    assert (found.dtype, found.shape, found.tobytes()) == (dtype, (3, 8), array.tobytes())
    assert header.tensors["empty"].read().shape == (0, 2)
    assert header.metadata == {"key": "value"}


@pytest.mark.parametrize("name", ["F32", "BF16", "F8_E4M3"])
@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.T,
        lambda a: a[::-1, 1::3],
        lambda a: np.broadcast_to(a[0], a.shape),
        lambda a: a[2, 3, ...],
    ],
    ids=["transposed", "sliced", "broadcast", "0-d"],
)
def test_any_strides_are_written_in_c_order(path, name, view):
    array = view(random_bits((1100, 1000), _safetensors.DTYPES[name]))
    _safetensors.write(path, {"x": array})
    found = _safetensors.read_header(path).tensors["x"].read()
    assert (found.shape, found.tobytes()) == (array.shape, array.tobytes())


def test_big_endian_arrays_keep_their_values(path):
    _safetensors.write(path, {"x": np.array([1.5, -2], ">f4")})
    assert _safetensors.read_header(path).tensors["x"].read().tolist() == [1.5, -2]


def test_every_tensor_is_aligned(path):
    _safetensors.write(path, {dtype: np.ones(3, dtype) for dtype in ["u1", "f2", "f8", "f4"]})
    for tensor in _safetensors.read_header(path).tensors.values():
        assert tensor.offset % tensor.dtype.itemsize == 0


def test_rows(path):
    array = np.arange(60, dtype=np.int16).reshape(5, 4, 3)
    _safetensors.write(path, {"before": np.ones(3), "x": array})
    tensor = _safetensors.read_header(path).tensors["x"]
    for start, stop in [(0, 5), (1, 3), (4, 5), (5, 5)]:
        np.testing.assert_array_equal(tensor.read_rows(start, stop), array[start:stop], strict=True)
    for start, stop in [(-1, 2), (3, 2), (0, 6)]:
        with pytest.raises(IndexError, match="'x'"):
            tensor.read_rows(start, stop)


def test_memory_does_not_grow_with_the_file(path):
    array = np.broadcast_to(np.arange(8192, dtype=np.int8), (4096, 8192))
    assert peak_bytes(lambda: _safetensors.write(path, {"x": array})) < array.nbytes / 4
    tensor = _safetensors.read_header(path).tensors["x"]
    assert peak_bytes(lambda: tensor.read_rows(100, 110)) < array.nbytes / 100


BAD_FILES = {
    "only 0 bytes": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4\n",
    "not a safetensors file": b"<!DOCTYPE html><html>Not found</html>",
    "cut off in its header": (1000).to_bytes(8, "little") + b"{}",
    "not valid JSON: Expecting": file_bytes(b'{"x":'),
    "not valid JSON: 'utf-8'": file_bytes(b'{"\xff":1}'),
    "nested over the limit": file_bytes(b'{"x":' + b"[" * 200_000),
    "over the limit of 2,000,000 JSON values": file_bytes(b'{"x":[' + b"[]," * 1_000_000),
    "99,000,000 bytes is over the limit of 25 MB": (99_000_000).to_bytes(8, "little") + b"{",
    "'x' appears twice": file_bytes(b'{"x":1,"x":2}'),
    "metadata must map strings": file_bytes({"__metadata__": {"a": 1}}),
    "'x' has the unsupported dtype 'F3'": file_bytes({"x": entry("F3")}, bytes(4)),
    "'x' is F4 .* ends within a byte": file_bytes({"x": entry("F4", [9])}, bytes(4)),
    "'x' .* takes 16 bytes, but the header gives it 4": file_bytes({"x": entry("F32")}, bytes(4)),
    "'huge' has a shape that no": file_bytes({"huge": entry("U8", [0, 2**70], [0, 0])}),
    "'deep' has a shape that no": file_bytes({"deep": entry("U8", [1] * 99, [0, 1])}, bytes(1)),
    "cut off: tensor 'x'": file_bytes({"x": entry("U8", [2**50], [0, 2**50])}, bytes(4)),
    "'y' overlaps": file_bytes({"x": entry(), "y": entry(offsets=[2, 6])}, bytes(6)),
    "'x' follows a gap": file_bytes({"x": entry(offsets=[2, 6])}, bytes(6)),
    "last 3 bytes belong to no tensor": file_bytes({"x": entry()}, bytes(7)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_refused_by_name(path, cause):
    path.write_bytes(BAD_FILES[cause])
    with pytest.raises(ValueError, match=f"tensors.safetensors: .*{cause}"):
        _safetensors.read_header(path)


@pytest.mark.parametrize(
    "bad",
    [
        None,
        {},
        entry(dtype=["U8"]),
        entry(shape=4),
        entry(shape=[-2, -2]),
        entry(shape=[4.0]),
        entry(shape=[True, 4]),
        entry(offsets=[0]),
        entry(offsets=[-4, 0]),
    ],
)
def test_a_malformed_entry_is_refused_by_name(path, bad):
    path.write_bytes(file_bytes({"x": bad}, bytes(4)))
    with pytest.raises(ValueError, match="'x' lacks a valid"):
        _safetensors.read_header(path)


def test_a_file_cut_off_anywhere_is_refused(path):
    _safetensors.write(path, {"x": np.ones(4), "y": np.ones(3, np.int8)})
    tensor = _safetensors.read_header(path).tensors["y"]
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match="cut off"):
            _safetensors.read_header(path)
        with pytest.raises(ValueError, match="cut off in tensor 'y'"):
            tensor.read()


def test_what_the_format_cannot_hold_is_refused(path):
    with pytest.raises(TypeError, match=r"'x'.*complex128"):
        _safetensors.write(path, {"x": np.ones(1, complex)})
    with pytest.raises(ValueError, match="reserves"):
        _safetensors.write(path, {"__metadata__": np.ones(1)})
    with pytest.raises(ValueError, match="strings"):
        _safetensors.write(path, {}, {"version": 1})
    assert not list(path.parent.iterdir())


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path):
    resource = pytest.importorskip("resource", reason="needs a limit on file size")
    path.write_bytes(b"old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            _safetensors.write(path, {"x": np.ones(1 << 20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_pieces_come_in_any_order_and_must_add_up(path):
    specs = {"x": _safetensors.Spec(np.dtype(np.int16), (2, 3))}
    with _safetensors.write_in_pieces(path, specs) as writer:
        writer.write("x", 4, np.int16([4, 5]))
        writer.write("x", 0, np.int16([[0, 1], [2, 3]]))
    for start, piece in [(0, np.int16([7])), (5, np.int16([7, 7])), (0, np.int8([7] * 6))]:
        with (
            pytest.raises(ValueError, match="tensor 'x'"),
            _safetensors.write_in_pieces(path, specs) as writer,
        ):
            writer.write("x", start, piece)
    assert _safetensors.read_header(path).tensors["x"].read_elements(1, 6).tolist() == [
        *range(1, 6)
    ]


@pytest.mark.parametrize("pieces", [1, 8])
def test_an_error_that_only_an_early_flush_is_told_of_is_not_lost(path, monkeypatch, pieces):
    errors = [OSError(errno.EIO, "a write failed")]

    def fsync(_):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(_safetensors, "_BYTES_PER_FLUSH", 1)
    with pytest.raises(OSError, match="a write failed"):
        _safetensors.write(path, {str(name): np.ones(4) for name in range(pieces)})
    assert not list(path.parent.iterdir())


def test_an_interrupted_write_never_shows_under_the_final_name(path):
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        assert not path.exists()
        raise KeyboardInterrupt
    assert not list(path.parent.iterdir())


def test_permissions_and_links_behave_as_with_open(path):
    ordinary = path.with_name("ordinary")
    ordinary.write_bytes(b"")
    _safetensors.write(path, {})
    assert path.stat().st_mode == ordinary.stat().st_mode

    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    _safetensors.write(link, {"x": np.ones(1)})
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(_safetensors.read_header(path).tensors) == ["x"]


def test_a_bad_destination_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/x\.safetensors"):
        _safetensors.write(tmp_path / "missing" / "x.safetensors", {})
    with pytest.raises(OSError, match="not a regular file"):
        _safetensors.write(tmp_path, {})
