"""The int8 matrix product, against int64 arithmetic."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lowcast.torch as lt
from lowcast.torch import _int_mm_cuda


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
def test_any_shape_and_strides(target, data, sizes):
    m, k, n = sizes
    a, b = data.draw(matrices(m, k)), data.draw(matrices(k, n))
    product = lt.int_mm(a, b)
    assert product.dtype == torch.int32
    assert product.is_contiguous()
    assert product.long().equal(a.long() @ b.long())


@pytest.mark.parametrize("depth", [64, 1025, 20_001])
@pytest.mark.parametrize(("left", "right"), [(127, 127), (-128, -128), (127, -128), (-127, 127)])
def test_the_largest_sums_are_exact(target, depth, left, right):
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
    monkeypatch.setattr(torch, "_int_mm", lt.int_mm)  # In place of cuBLAS.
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


def test_a_sum_may_pass_int32_on_its_way(target):
    a, b = deep_operands(127, 127, 300_000)
    a[:, 200_000:] = -127
    assert lt.int_mm(a, b).long().equal(a.long() @ b.long())


@pytest.mark.parametrize("rows", [1, 2, 40])
@pytest.mark.parametrize("outputs", [1, 33, 515])
def test_a_weight_with_spaced_rows(rows, outputs):
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-128, 128, (rows + outputs, 1088), dtype=torch.int8, generator=generator)
    a, weight = values[:, :1024].split([rows, outputs])
    assert lt.int_mm(a, weight.T).long().equal(a.long() @ weight.long().T)


def test_bad_operands_are_refused():
    a = torch.ones(2, 3, dtype=torch.int8)
    with pytest.raises(TypeError, match="int_mm: b must be int8, not uint8"):
        lt.int_mm(a, a.T.byte())
    with pytest.raises(ValueError, match=r"int_mm: .* not \[2, 3\] and \[2, 3\]"):
        lt.int_mm(a, a)
    with pytest.raises(ValueError, match=r"int_mm: .* not \[3\] and \[3, 2\]"):
        lt.int_mm(a[0], a.T)
