"""The int8 matrix product, against int64 arithmetic."""

import timeit
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lowcast.torch as lt
from lowcast.torch import _int_mm, _int_mm_cuda
from support import output_of


@pytest.fixture(params=["as probed", "floats"])
def route(request, monkeypatch):
    if request.param == "floats":
        monkeypatch.setattr(_int_mm, "_native_is_usable", lambda: False)


def matrices(rows, columns):
    def make(layout, seed):
        generator = torch.Generator().manual_seed(seed)
        shape = (columns, rows) if layout == "transposed" else (rows, 2 * columns)
        values = torch.randint(-128, 128, shape, dtype=torch.int8, generator=generator)
        return {
            "plain": lambda: values[:, :columns].contiguous(),
            "transposed": lambda: values.T,
            "padded": lambda: values[:, columns:],
            "stepped": lambda: values[:, ::2],
            "expanded": lambda: values[:1, :columns].expand(rows, columns),
        }[layout]()

    layouts = st.sampled_from(["plain", "transposed", "padded", "stepped", "expanded"])
    return st.builds(make, layouts, st.integers(0, 9))


@given(data=st.data(), sizes=st.tuples(*[st.sampled_from([0, 1, 2, 17, 64])] * 3))
def test_any_shape_and_strides(route, data, sizes):
    m, k, n = sizes
    a, b = data.draw(matrices(m, k)), data.draw(matrices(k, n))
    product = lt.int_mm(a, b)
    assert product.dtype == torch.int32
    assert product.is_contiguous()
    assert product.long().equal(a.long() @ b.long())


@pytest.mark.parametrize("depth", [64, 1025, 20_001])
@pytest.mark.parametrize(("left", "right"), [(127, 127), (-128, -128), (127, -128), (-127, 127)])
def test_the_largest_sums_are_exact(route, depth, left, right):
    a = torch.full((3, depth), left, dtype=torch.int8)
    b = torch.full((depth, 5), right, dtype=torch.int8)
    with torch.autocast("cpu"):
        assert lt.int_mm(a, b).unique().tolist() == [left * right * depth]


def deep_operands(left, right, depth):
    return (
        torch.full((2, depth), left, dtype=torch.int8),
        torch.full((depth, 3), right, dtype=torch.int8),
    )


@pytest.fixture(params=["cpu", "the GPU's kernel"])
def deep_int_mm(request, monkeypatch):
    if request.param == "cpu":
        return lt.int_mm
    monkeypatch.setattr(torch, "_int_mm", _int_mm._through_floats)  # In place of cuBLAS.
    return _int_mm_cuda.kernel


@pytest.mark.parametrize(
    ("left", "right", "depth"), [(127, 127, 140_000), (-128, -128, 131_072), (127, -128, 132_105)]
)
def test_a_sum_past_int32_is_refused(deep_int_mm, left, right, depth):
    with pytest.raises(ValueError, match=f"is {left * right * depth}, which int32 cannot hold"):
        deep_int_mm(*deep_operands(left, right, depth))


@pytest.mark.parametrize(
    ("left", "right", "depth"), [(127, 127, 133_144), (-128, -128, 131_071), (64, -128, 2**18)]
)
def test_the_deepest_sums_that_fit_are_exact(deep_int_mm, left, right, depth):
    product = deep_int_mm(*deep_operands(left, right, depth))
    assert product.dtype == torch.int32
    assert product.tolist() == [[left * right * depth] * 3] * 2


def test_a_sum_may_pass_int32_on_its_way(route):
    a, b = deep_operands(127, 127, 300_000)
    a[:, 200_000:] = -127
    assert lt.int_mm(a, b).long().equal(a.long() @ b.long())


@pytest.mark.parametrize("rows", [1, 2, 40])
@pytest.mark.parametrize("outputs", [1, 33, 515])
def test_a_weight_with_spaced_rows(route, rows, outputs):
    a = torch.randint(-128, 128, (rows, 1024), dtype=torch.int8)
    weight = torch.randint(-128, 128, (outputs, 1024), dtype=torch.int8)
    spaced = _int_mm.with_fast_strides(weight)
    assert spaced.stride() == (1088, 1)
    assert _int_mm._plainly_strided(spaced.T).data_ptr() == spaced.data_ptr()
    assert lt.int_mm(a, spaced.T).long().equal(a.long() @ weight.long().T)


def test_without_vnni_instructions():
    source = """
        import torch, lowcast.torch
        a = torch.full((32, 64), 127, dtype=torch.int8)
        print(lowcast.torch.int_mm(a, a.T).unique().tolist())
    """
    assert output_of(source, ONEDNN_MAX_CPU_ISA="AVX2") == str([127 * 127 * 64])


def test_the_probe_notices_a_wrong_product(monkeypatch):
    monkeypatch.setattr(torch, "_int_mm", lambda a, b: (a.float() @ b.float()).int())
    assert not _int_mm._native_is_usable.__wrapped__()


@pytest.mark.parametrize("slow", ["_native", "_through_floats"])
def test_the_probe_takes_the_faster_of_two_right_products(monkeypatch, slow):
    clock = [0]

    def product(name, a, b):
        clock[0] += 20 if name == slow else 1
        return torch.full((len(a), b.shape[1]), 127 * 127 * len(b))

    for name in ("_native", "_through_floats"):
        monkeypatch.setattr(_int_mm, name, partial(product, name))
    monkeypatch.setattr(timeit, "timeit", partial(timeit.timeit, timer=lambda: clock[0]))
    assert _int_mm._native_is_usable.__wrapped__() == (slow != "_native")


def test_bad_operands_are_refused():
    a = torch.ones(2, 3, dtype=torch.int8)
    with pytest.raises(TypeError, match=r"int_mm: .* not torch.int8 and torch.uint8"):
        lt.int_mm(a, a.T.byte())
    with pytest.raises(ValueError, match=r"int_mm: .* not \[2, 3\] and \[2, 3\]"):
        lt.int_mm(a, a)
    with pytest.raises(ValueError, match=r"int_mm: .* not \[3\] and \[3, 2\]"):
        lt.int_mm(a[0], a.T)
