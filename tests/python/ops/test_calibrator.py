"""The Calibrator, against NumPy and against ifmr on all the data at once."""

import copy
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lowcast
from lowcast import Calibrator
from support import FLOAT_TYPES, assert_same_bits, normal, to_torch

MIB = 1 << 20
METHODS = ["ifmr", "minmax", "percentile"]
DISTRIBUTIONS = {
    "normal": lambda rng, n: rng.standard_normal(n),
    "shifted": lambda rng, n: rng.standard_normal(n) + 20,
    "laplace": lambda rng, n: rng.laplace(size=n),
    "student": lambda rng, n: rng.standard_t(2.5, n),
    "rectified": lambda rng, n: np.maximum(rng.standard_normal(n), 0),
    "lognormal": lambda rng, n: rng.lognormal(size=n),
    "negative": lambda rng, n: -rng.exponential(size=n),
}


def state(calibrator):
    return pickle.dumps(calibrator)


def loss(x, scale, offset, bits):
    half = 2 ** (bits - 1)
    codes = np.clip(np.rint(x / scale) + offset, -half, half - 1)
    return np.square((codes - offset) * scale - x, dtype=np.float64).sum()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("size", [50_000, 2_100_000])
def test_the_loss_is_within_a_hundredth_of_ifmrs(name, size):
    x = DISTRIBUTIONS[name](np.random.default_rng(0), size).astype(np.float32)
    calibrator = Calibrator()
    for batch in np.array_split(x, 7):
        calibrator.update(batch)
    for bits in (2, 4, 8):
        for with_offset in (False, True):
            ours = calibrator.result(bits=bits, with_offset=with_offset)
            best = lowcast.ifmr(x, bits=bits, with_offset=with_offset)
            assert loss(x, *ours, bits) <= 1.01 * loss(x, *best, bits)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("bits", [3, 8, 16])
def test_halves_lose_nothing_even_as_float32(dtype, bits):
    x = normal(40_000, dtype)
    calibrator = Calibrator(bits=bits).update(x[:30_000].astype(np.float32)).update(x[30_000:])
    assert_same_bits(calibrator.result(), lowcast.ifmr(x, bits=bits))


def test_one_value_with_low_bits_moves_every_bin_to_its_middle():
    calibrator = Calibrator().update([-1, 1, 1, 4])
    assert [part.tolist() for part in calibrator.bins()] == [[-1, 1, 4], [1, 2, 1]]
    calibrator.update([4 + 2**-20])
    assert calibrator.bins()[0].tolist() == [-1, 1 + 2**-11, 4 + 2**-20]


def test_minmax_and_percentile_follow_the_order_statistics():
    x = normal(1_000_000)
    ordered = np.sort(x)
    scale, offset = Calibrator("minmax").update(x).result()
    assert (scale.dtype, scale.shape, offset.dtype, offset.shape) == (np.float32, (1,)) * 2
    assert scale == (ordered[-1] - ordered[0]) / np.float32(255)
    assert offset == -np.rint(ordered[0] / scale) - 128

    for percentile, k in ((None, 1_000_000 - int(0.99999 * 1_000_000)), (0.99, 10_000)):
        calibrator = Calibrator("percentile", bits=4, with_offset=False, percentile=percentile)
        scale, offset = calibrator.update(x).result()
        assert scale == pytest.approx(max(-ordered[k - 1], ordered[-k]) / 7, rel=2**-11)
        assert offset == 0


def test_a_percentile_takes_exactly_the_kth_value():
    calibrator = Calibrator("percentile", percentile=0.75).update([-90, -64, 0, 1, 2, 3, 191, 900])
    assert [part.tolist() for part in calibrator.result()] == [[1], [-64]]


@pytest.mark.parametrize("method", METHODS)
def test_the_counts_serve_every_method(method):
    x = normal(300_000)
    other = Calibrator(method, bits=5, with_offset=False).update(x)
    assert_same_bits(
        Calibrator().update(x).result(method, bits=5, with_offset=False), other.result()
    )


@given(
    dtype=st.sampled_from(FLOAT_TYPES),
    cuts=st.lists(st.integers(0, 60_000), max_size=6),
    seed=st.integers(0, 99),
)
def test_order_batches_and_merging_change_nothing(dtype, cuts, seed):
    x = normal(60_000, dtype)
    rng = np.random.default_rng(seed)
    parts = [Calibrator() for _ in range(3)]
    for batch in np.split(rng.permutation(x), sorted(cuts)):
        parts[rng.integers(3)].update(batch)
    assert state(parts[2].merge(parts[0]).merge(parts[1])) == state(Calibrator().update(x))


def test_threads_may_share_one():
    batches = np.split(normal(2_000_000), 100)
    calibrator = Calibrator()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(calibrator.update, batches))
    assert state(calibrator) == state(Calibrator().update(np.concatenate(batches)))


def test_any_array_is_read():
    x = normal((300, 200), "bfloat16")
    wide = x.astype(np.float32)
    expected = state(Calibrator().update(x))
    for same in (x.T, x[::-1], wide.astype(">f4"), wide.tolist(), to_torch(wide).requires_grad_()):
        assert state(Calibrator().update(same).update([]).update(np.zeros((0, 3)))) == expected


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "batches",
    [
        [np.zeros(8), np.zeros(8), [5], [1, 2]],
        [[0, 1e-30], [0, 1e6]],
        [[-3e38, 3e38]],
        [[np.finfo(np.float32).min, np.finfo(np.float32).max]],
        [[0.0]],
        [[1e-45, -1e-45]],
    ],
)
def test_awkward_data_gets_a_usable_scale(target, method, batches):
    calibrator = Calibrator(method)
    for batch in batches:
        calibrator.update(batch)
    x = np.concatenate(batches).astype(np.float32)
    assert (calibrator.count, calibrator.min, calibrator.max) == (x.size, x.min(), x.max())
    scale, offset = calibrator.result()
    assert 0 < scale < np.inf
    assert -128 <= offset <= 127
    assert calibrator.nbytes < 16_000


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, 1e39])
@pytest.mark.parametrize("size", [2, 600_000])
def test_a_batch_that_is_not_finite_is_refused_whole(target, bad, size):
    calibrator = Calibrator().update([1, 2])
    with pytest.raises(ValueError, match=r"Calibrator.update: x must be finite"):
        calibrator.update(np.append(np.full(size, 7.1), bad))
    assert state(calibrator) == state(Calibrator().update([1, 2]))


def test_counts_stay_exact_up_to_63_bits():
    calibrator = Calibrator().update(np.full(2**24 + 1000, 0.3, np.float32))
    assert calibrator.bins()[1].tolist() == [2**24 + 1000]
    for _ in range(38):
        calibrator.merge(calibrator)
    calibrator.update([0.3])
    assert calibrator.bins()[1].tolist() == [calibrator.count] == [(2**24 + 1000) * 2**38 + 1]
    assert_same_bits(calibrator.result(), lowcast.ifmr([0.3]))
    with pytest.raises(ValueError, match="too many for a 64-bit count"):
        calibrator.merge(calibrator)


def test_the_state_is_small_and_never_over_4_mib(tmp_path):
    assert Calibrator().update(normal(4_000_000)).nbytes < 100_000

    every_bin = (np.arange(2**19, dtype=np.uint32) << 13).view(np.float32)
    calibrator = Calibrator().update(every_bin[np.isfinite(every_bin)])
    for _ in range(40):
        calibrator.merge(calibrator)
    assert 3.9 * MIB < calibrator.nbytes <= 4 * MIB
    calibrator.save(tmp_path / "full")
    assert (tmp_path / "full").stat().st_size < 4 * MIB
    assert state(Calibrator.load(tmp_path / "full")) == state(calibrator)


def test_a_saved_or_copied_one_goes_on_counting(tmp_path):
    x = normal(50_000)
    options = {"method": "percentile", "bits": 6, "with_offset": False, "percentile": 0.9}
    for first in (0, 20_000):
        half = Calibrator(**options).update(x[:first])
        half.save(tmp_path / "half")
        loaded = Calibrator.load(tmp_path / "half")
        for twin in (loaded, copy.copy(half), copy.deepcopy(half), pickle.loads(state(half))):
            assert {name: getattr(twin, name) for name in options} == options
            assert state(twin.update(x[first:])) == state(Calibrator(**options).update(x))
        assert half.count == first


def version_1():
    """By the documented layout: 1.0 three times, and -2.0 300 times."""
    widths = bytearray(512)
    widths[127], widths[384] = 1, 2
    head = struct.pack("<8sI4Bdqff", b"LOWCALIB", 1, 1, 8, 1, 1, 1.0, 303, -2.0, 1.0)
    return head + widths + bytes([3]) + bytes(1023) + struct.pack("<H", 300) + bytes(2046)


def test_the_format_is_the_documented_one(tmp_path):
    Calibrator("minmax").update([1] * 3 + [-2] * 300).save(tmp_path / "c")
    assert (tmp_path / "c").read_bytes() == version_1()


def changed(at, data):
    return version_1()[:at] + data + version_1()[at + len(data) :]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "cut off"),
        (version_1()[:100], "cut off"),
        (version_1()[:-1], "cut off"),
        (version_1() + b"\n", "bytes after the last count"),
        (b'{"layers": {}}', "not written by Calibrator.save"),
        (changed(8, b"\2")[:12], "version 2, .* upgrade lowcast"),
        (changed(8, b"\0"), "no format version 0"),
        (changed(12, b"\3"), "method must be"),
        (changed(13, b"\0"), "bits must be"),
        (changed(14, b"\2"), "neither 0 nor 1"),
        (changed(24, struct.pack("<q", -1)), "total is -1"),
        (changed(32, struct.pack("<f", -3)), "from its min to its max"),
        (changed(36, struct.pack("<f", np.nan)), "from its min to its max"),
        (changed(40 + 127, b"\3"), "page 127 cannot have counts of 3 bytes"),
        (changed(40 + 255, b"\1"), "page 255 cannot"),
        (changed(552, b"\4"), "more than its total"),
        (changed(552, b"\2"), "less than its total"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused(tmp_path, data, cause):
    (tmp_path / "c.bin").write_bytes(data)
    with pytest.raises(ValueError, match=rf"c\.bin: .*{cause}"):
        Calibrator.load(tmp_path / "c.bin")


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: Calibrator("kl"), ValueError, "ifmr, minmax or percentile, not 'kl'"),
        (lambda: Calibrator(None), TypeError, "method"),
        (lambda: Calibrator(bits=1), ValueError, "bits must be from 2 to 16, not 1"),
        (lambda: Calibrator(percentile=99.99), ValueError, "at most 1, not 99.99"),
        (lambda: Calibrator(percentile=np.nan), ValueError, "percentile"),
        (lambda: Calibrator("minmax", percentile=0.9), ValueError, "takes the whole range"),
        (lambda: Calibrator().result(), ValueError, "no data yet"),
        (lambda: Calibrator().update([1]).result(bits=17), ValueError, "not 17"),
        (lambda: Calibrator().update(np.arange(3)), TypeError, "int64"),
        (lambda: Calibrator().update("text"), TypeError, "must be an array"),
        (lambda: Calibrator().merge([1]), TypeError, "must be a Calibrator, not list"),
        (lambda: Calibrator().merge(Calibrator("minmax")), ValueError, r"\(ifmr.* and \(minmax"),
    ],
)
def test_bad_arguments_are_named(call, error, cause):
    with pytest.raises(error, match=f"^Calibrator.*{cause}"):
        call()


@pytest.mark.skipif(bool(lowcast.cuda_status().devices), reason="there is a GPU")
def test_a_gpu_tensor_is_refused_while_cuda_is_off():
    class OnAGpu:
        __dlpack__ = pytest.fail

        def __dlpack_device__(self):
            return 2, 0

    with pytest.raises(RuntimeError, match=r"^Calibrator.update: cannot run on cuda:0: "):
        Calibrator().update(OnAGpu())
