"""gptq_quant against the plain column-by-column loop, and on the inputs that trouble GPTQ."""

import functools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import lowcast
from lowcast._ops import gptq_quant as solver
from lowcast._ops.hessian import FactoredHessian

E4M3, E2M1 = "float8_e4m3fn", "float4_e2m1fn"
# (format, block, microscaling)
SEARCHED = [
    ("int4", (1, 64), False),
    ("int4", (1, 24), False),
    ("int4", (1, 4096), False),
    ("int4", (5, 32), False),
    (E4M3, (1, 4096), False),
    (E2M1, (1, 32), True),
]
GRIDS = [*SEARCHED, ("int8", (1, 4096), False), (E4M3, (16, 128), False), (E4M3, (1, 32), True)]
every_grid = pytest.mark.parametrize("grid", GRIDS, ids=str)
NVFP4 = {"format": E2M1, "scale_dtype": E4M3}
# gptq_quant's options, and the plain rounding to the same grid.
WITH_MORE_THAN_A_SCALE = {
    "nvfp4": ({**NVFP4, "block": 16}, lowcast.nvfp4_quant),
    "nvfp4 under a given scale": (
        {**NVFP4, "block": 16, "global_scale": 0.003},
        functools.partial(lowcast.nvfp4_quant, global_scale=0.003),
    ),
    **{
        f"{format} {block}": (
            options := {"format": format, "block": block, "symmetric": False},
            functools.partial(lowcast.block_quant, **options),
        )
        for format, block in [("int4", 64), ("int4", (5, 32)), ("int4", 4096), ("int8", 4096)]
    },
}
COLUMNS = 352  # Three panels, the last of them partial.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def hessian_of(columns=COLUMNS, tokens=2000, seed=1):
    """Of correlated inputs of unequal sizes. Another seed draws other tokens of the same kind."""
    shared = normal(tokens, 40, seed=seed) @ normal(40, columns, seed=100)
    x = (normal(tokens, columns, seed=seed + 50) + shared / 2) * np.exp(normal(columns) / 2)
    return x.T @ x


W = normal(42, COLUMNS, seed=2)
H = hessian_of()


def solve(weight, hessian, grid, **options):
    format, block, microscaling = grid
    return lowcast.gptq_quant(weight, hessian, format, block, microscaling=microscaling, **options)


def nearest(weight, grid, **options):
    format, block, microscaling = grid
    if microscaling:
        return lowcast.mx_quant(weight, format, block_size=block[1], scale_rule="even")
    return lowcast.block_quant(weight, format, block, **options)


def loss(q, weight, hessian):
    error = q.dequantize().astype(np.float64) - weight
    return (error @ hessian * error).sum()


def damped(hessian, damping):
    return hessian + damping * hessian.diagonal().mean(dtype=np.float64) * np.eye(len(hessian))


def bytes_of(q):
    return q.codes.tobytes(), q.scale.tobytes()


def per_weight(q, parts):
    rows, columns = map(np.arange, q.shape)
    return torch.tensor(parts.astype(np.float64)[rows // q.block[0]][:, columns // q.block[1]])


def steps_of(q):
    return per_weight(q, q.scale) * float(q.global_scale or 1)


def rounded(x, format, zero_point):
    info = lowcast.format_info(format)
    x = x.clamp(info.min - zero_point, info.max - zero_point)
    if format.startswith("int"):
        return x.round()
    return torch.tensor(x.numpy().astype(getattr(ml_dtypes, format)).astype(np.float64))


def order_for(grid, hessian):
    sizes = torch.tensor(hessian).diagonal()
    width = grid[1][1] if grid in SEARCHED or grid[0] in ("int4", E2M1) else len(sizes)
    groups = sorted(torch.arange(len(sizes)).split(width), key=lambda each: -sizes[each].mean())
    return torch.cat([each[sizes[each].argsort(descending=True)] for each in groups])


def by_the_plain_loop(q, weight, hessian, grid, passes):
    """The codes' values for q's scales, by the published algorithm, in float64."""
    order = order_for(grid, hessian)
    h = torch.tensor(damped(hessian, 0.03))[order][:, order]
    original, steps = torch.tensor(weight).double()[:, order], steps_of(q)[:, order]
    zeros = per_weight(q, np.zeros(q.scale.shape) if q.zero_point is None else q.zero_point)[
        :, order
    ]
    u = torch.linalg.cholesky(torch.linalg.inv(h), upper=True)
    w, codes = original.clone(), torch.empty_like(original)
    for j in range(len(h)):
        codes[:, j] = rounded(w[:, j] / steps[:, j], q.format, zeros[:, j])
        w[:, j:] -= torch.outer((w[:, j] - codes[:, j] * steps[:, j]) / u[j, j], u[j, j:])
    for j in [*range(len(h))] * passes:
        move = (original - codes * steps) @ h[:, j] / h[j, j]
        codes[:, j] = rounded(codes[:, j] + move / steps[:, j], q.format, zeros[:, j])
    return (codes + zeros)[:, order.argsort()].numpy()


@every_grid
@pytest.mark.parametrize("passes", [0, 2])
def test_three_panels_give_the_codes_of_the_plain_loop(grid, passes):
    q = solve(W, H, grid, passes=passes)
    same = lowcast.decode(q.codes, q.format) == by_the_plain_loop(q, W, H, grid, passes)
    # float32 may break a near tie the other way, which changes the rest of that row.
    assert same.all(axis=1).mean() > 0.75


@every_grid
def test_it_has_nearests_layout_and_far_less_error_on_other_tokens(grid):
    q, plain = solve(W, H, grid, scale_dtype="bfloat16"), nearest(W, grid, scale_dtype="bfloat16")
    assert repr(q) == repr(plain)
    assert (q.scale.dtype, q.scale.shape) == (plain.scale.dtype, plain.scale.shape)
    other = hessian_of(seed=7)
    assert loss(q, W, other) < 0.6 * loss(plain, W, other)
    assert (q.scale.tobytes() != plain.scale.tobytes()) == (grid in SEARCHED)


@pytest.mark.parametrize("name", WITH_MORE_THAN_A_SCALE)
def test_nvfp4_and_zero_points_follow_the_plain_loop_and_beat_nearest(name):
    options, round_plainly = WITH_MORE_THAN_A_SCALE[name]
    weight = W + 1
    q, plain = lowcast.gptq_quant(weight, H, **options), round_plainly(weight)
    assert repr(q) == repr(plain) and q.scale.dtype == plain.scale.dtype
    expected = by_the_plain_loop(q, weight, H, (q.format, q.block, False), 2)
    assert (lowcast.decode(q.codes, q.format) == expected).all(axis=1).mean() > 0.75
    other = hessian_of(seed=7)
    assert loss(q, weight, other) < 0.6 * loss(plain, weight, other)
    assert (q.scale.tobytes() != plain.scale.tobytes()) == (q.format != "int8")


@pytest.mark.parametrize("name", WITH_MORE_THAN_A_SCALE)
def test_nvfp4_and_zero_points_keep_zeros_and_take_a_partial_block(name):
    weight = W[:, :-2].copy()
    weight[:5] = 0
    q = lowcast.gptq_quant(weight, H[:-2, :-2], **WITH_MORE_THAN_A_SCALE[name][0])
    assert (q.scale.astype(np.float32) > 0).all() and not q.dequantize()[:5].any()
    assert np.square(q.dequantize() - weight).mean() < 0.2


def test_zero_points_pay_where_weights_are_off_centre():
    symmetric, asymmetric = (solve(W + 2, H, GRIDS[0], symmetric=each) for each in (True, False))
    assert loss(asymmetric, W + 2, H) < 0.6 * loss(symmetric, W + 2, H)


def test_the_search_and_each_pass_of_descent_lower_the_loss():
    h = damped(H, 0.03)
    plain = nearest(W, GRIDS[0])
    unsearched = by_the_plain_loop(plain, W, H, GRIDS[0], 0) * steps_of(plain).numpy() - W
    swept, once, twice = (loss(solve(W, H, GRIDS[0], passes=n), W, h) for n in range(3))
    assert twice < once < swept < 0.9 * (unsearched @ h * unsearched).sum()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1, 1e-6])
def test_scales_are_positive_and_exact_in_their_type(dtype, size):
    scale = solve(W * size, H, GRIDS[0], scale_dtype=dtype).scale
    stored = np.float16 if dtype is torch.float16 else dtype
    assert (scale > 0).all()
    assert np.array_equal(scale, scale.astype(stored).astype(np.float32))


@every_grid
def test_blocks_of_zeros_stay_zero_under_a_positive_scale(grid):
    weight = W.copy()
    weight[:16] = weight[:, :128] = 0
    q = solve(weight, H, grid)
    assert (q.scale.astype(np.float32) > 0).all()
    assert not q.dequantize()[:15].any()
    assert grid[1][1] > 128 or not q.dequantize()[:, :120].any()


@every_grid
@pytest.mark.parametrize("damping", [0, 0.03])
def test_eight_tokens_for_256_columns(grid, damping):
    weight, hessian = W[:, :256], hessian_of(256, tokens=8)
    q, plain = solve(weight, hessian, grid, damping=damping), nearest(weight, grid)
    assert loss(q, weight, hessian) < 0.5 * loss(plain, weight, hessian)
    assert loss(q, weight, np.eye(256)) < 3 * loss(plain, weight, np.eye(256))


@pytest.mark.parametrize("damping", [0, 0.03])
def test_a_column_that_is_always_zero_keeps_its_weights(damping):
    hessian = H.copy()
    hessian[5] = hessian[:, 5] = 0
    q = solve(W, hessian, GRIDS[0], damping=damping)
    expected = np.clip(np.rint(W[:, 5] / q.scale[:, 0]), -8, 7)
    assert np.array_equal(lowcast.decode(q.codes, "int4")[:, 5], expected)


@every_grid
def test_a_hessian_of_zeros_gives_nearest_or_better(grid):
    q, identity = solve(W, np.zeros_like(H), grid), np.eye(COLUMNS)
    assert loss(q, W, identity) <= loss(nearest(W, grid), W, identity) * (1 + 1e-6)


@pytest.mark.parametrize(
    "size", [np.float32(2.0**100), np.float32(2.0**-100), np.float64(2.0**900)], ids=str
)
def test_the_hessians_size_does_not_matter(size):
    assert bytes_of(solve(W, H * size, GRIDS[0])) == bytes_of(solve(W, H, GRIDS[0]))


def test_damping_is_raised_until_the_hessian_factors():
    assert FactoredHessian(H, 0.01).damping == 0.01
    assert 0 < FactoredHessian(hessian_of(256, tokens=8), 0).damping <= 0.01
    assert 1 <= FactoredHessian(np.float32([[1, 3], [3, 1]]), 0.01).damping <= 10


@pytest.mark.parametrize("group", [None, 24])
def test_solve_divides_by_the_damped_hessian(group):
    expected = np.linalg.solve(damped(H, 0.05), W.T).T
    actual = FactoredHessian(H, 0.05, group).solve(W)
    assert np.abs(actual - expected).max() < 1e-3 * np.abs(expected).max()


def test_a_hessian_factored_once_serves_bands_of_rows(monkeypatch):
    whole = solve(W, H, GRIDS[3])
    hessian = FactoredHessian(H, 0.03, 32)
    with pytest.raises(ValueError, match="ordered for groups of 32, not 64"):
        solver.quantize_factored(W, hessian, "int4", (1, 64))
    monkeypatch.setattr(solver, "_BAND_WEIGHTS", 0)
    monkeypatch.setattr(solver, "_LEAST_BAND_ROWS", 12)
    in_bands = solver.quantize_factored(W, hessian, "int4", (5, 32))
    # BLAS may round a product of another shape differently.
    assert (in_bands.dequantize() == whole.dequantize()).all(axis=1).mean() > 0.6


def test_threads_and_instruction_sets_give_the_same_bytes():
    weight = normal(300, COLUMNS)
    threads, target = lowcast.get_num_threads(), lowcast.active_target()
    results = set()
    try:
        for count, name in enumerate([*lowcast.targets(), "reference"], 1):
            lowcast.set_num_threads(count)
            lowcast.set_target(name)
            results.add(bytes_of(solve(weight, H, GRIDS[0])))
    finally:
        lowcast.set_num_threads(threads)
        lowcast.set_target(target)
    assert len(results) == 1


def test_it_takes_tensors_as_users_hold_them_and_changes_none():
    weight = torch.nn.Parameter(torch.tensor(W.T.copy()).bfloat16().T)
    hessian = torch.tensor(H).double()
    before = weight.clone(), hessian.clone()
    q = lowcast.gptq_quant(weight, hessian, "int4", 64)
    assert torch.equal(weight, before[0]) and torch.equal(hessian, before[1])
    clean = weight.detach().float().contiguous().numpy()
    clean.flags.writeable = False
    assert bytes_of(q) == bytes_of(solve(clean, H, GRIDS[0]))


def test_the_default_block_is_a_row_or_microscalings():
    assert lowcast.gptq_quant(W, H, "int8").block == (1, COLUMNS)
    assert lowcast.gptq_quant(W, H, E2M1, microscaling=True).block == (1, 32)
    assert lowcast.gptq_quant(W, H, **NVFP4).block == (1, 16)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (1, 2)])
def test_empty_and_tiny_weights(shape):
    q = lowcast.gptq_quant(np.full(shape, 7.0), np.eye(shape[1]), "int4")
    assert np.array_equal(q.dequantize(), np.full(shape, 7))


def test_it_holds_one_more_array_of_the_hessians_size():
    hessian, weight = np.eye(3072, dtype=np.float32), normal(8, 3072)
    tracemalloc.start()
    try:
        lowcast.gptq_quant(weight, hessian, "int4", 128)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert hessian.nbytes < peak < 1.6 * hessian.nbytes


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


class OnAGpu:
    def __dlpack__(self, **_):
        raise AssertionError("it must not be read")

    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hessian": changed(H, (3, 300), np.nan)}, "NaN or an Inf"),
        ({"hessian": changed(H, (3, 3), np.inf)}, "NaN or an Inf"),
        ({"hessian": np.triu(H)}, "not symmetric"),
        ({"hessian": -H}, "negative"),
        ({"hessian": 1e9 - np.eye(COLUMNS) * (1e9 - 1)}, "positive semidefinite"),
        ({"hessian": H[:42, :42]}, r"must have shape \[352, 352\], not \[42, 42\]"),
        ({"hessian": H.diagonal()}, "hessian must be a matrix"),
        ({"hessian": OnAGpu()}, "hessian is on a GPU"),
        ({"weight": OnAGpu()}, "weight is on a GPU"),
        ({"weight": W[None]}, "weight must be a matrix"),
        ({"weight": W.astype(np.int8)}, "weight must be float32"),
        ({"weight": changed(W, (3, 3), np.nan)}, "weight holds a NaN"),
        ({"weight": changed(W, (3, 3), np.nan).astype(ml_dtypes.bfloat16)}, "weight holds a NaN"),
        ({"weight": W * 1e30}, "magnitude over"),
        ({"weight": W * 1e7, "scale_dtype": "float16"}, "too large for scales of float16"),
        ({"weight": W[:, :5], "hessian": H[:5, :5]}, "even"),
        ({"format": "hifloat8"}, "format must be int8, int4"),
        ({"format": E2M1}, "without microscaling"),
        ({"microscaling": True}, "with microscaling"),
        ({"microscaling": "no"}, "True or False"),
        ({"format": E2M1, "microscaling": True, "block": (2, 32)}, "one row"),
        ({"scale_dtype": E4M3}, "for NVFP4, which is float4_e2m1fn in blocks of"),
        ({**NVFP4, "block": 32}, r"\[1, 16\], not 'float4_e2m1fn' in blocks of \[1, 32\]"),
        ({**NVFP4, "global_scale": 0}, "global_scale must be from"),
        ({**NVFP4, "symmetric": False}, "zero points need int8 or int4"),
        ({"global_scale": 1}, "global_scale is for NVFP4"),
        ({"symmetric": "no"}, "symmetric must be True or False"),
        ({"block": 0}, "positive extents"),
        ({"block": (1, 1, 64)}, "one or two"),
        ({"scale_dtype": "int8"}, "scale_dtype must be"),
        ({"damping": -1}, "damping"),
        ({"damping": np.nan}, "damping"),
        ({"passes": 1.5}, "passes"),
    ],
)
def test_bad_input_is_named(change, cause):
    with pytest.raises((TypeError, ValueError), match=f"^gptq_quant: .*{cause}"):
        lowcast.gptq_quant(**{"weight": W, "hessian": H, "format": "int4"} | change)
