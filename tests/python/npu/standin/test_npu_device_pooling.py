"""torch's adaptive average pooling on the device."""

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import lowcast.torch

pool = torch._C._nn.adaptive_avg_pool2d


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [(1, 1), (3, 4), (9, 2)])
def test_values_gradients_and_layouts(dtype, layout, size):
    x = normal(2, 5, 7, 11).to(dtype, memory_format=layout)
    exact, ours = x.double().clone().requires_grad_(), x.npu().requires_grad_()
    expected, actual = F.adaptive_avg_pool2d(exact, size), F.adaptive_avg_pool2d(ours, size)
    torch.testing.assert_close(actual.cpu(), expected.to(dtype))
    assert actual.is_contiguous(memory_format=layout)

    gradient = normal(*actual.shape).to(dtype)
    (found,) = torch.autograd.grad(actual, ours, gradient.npu())
    torch.testing.assert_close(
        found.cpu(), torch.autograd.grad(expected, exact, gradient.double())[0].to(dtype)
    )
    assert found.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("size", [(1, 1), (2, 3)])
def test_every_form_runs_our_kernel(size):
    x = normal(3, 200, 300)
    expected = lowcast.torch.adaptive_avg_pool2d(x, size)
    assert not torch.equal(expected, pool(x, size)), "this input must tell the kernels apart"
    empty, strided = torch.empty(0).npu(), torch.empty(3, *size, 2).npu()[..., 0]
    assert pool(x.npu(), size, out=empty) is empty
    pool(x.npu(), size, out=strided)
    for result in (pool(x.npu(), size), torch._adaptive_avg_pool2d(x.npu(), size), empty, strided):
        assert torch.equal(result.cpu(), expected)


@pytest.mark.parametrize("shape", [(4, 5), (2, 3, 2, 4, 5), (0, 3, 2, 4, 5)])
def test_any_rank_pools_to_one_value(shape):
    x = normal(*shape)
    torch.testing.assert_close(pool(x.npu(), (1, 1)).cpu(), x.mean((-2, -1), keepdim=True))


def test_a_permuted_image_gives_a_contiguous_result():
    image = normal(8, 8, 3).permute(2, 0, 1)
    assert pool(image.npu(), (2, 2)).stride() == pool(image, (2, 2)).stride()


def test_second_derivatives():
    x = normal(2, 5, 4).double().npu().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: pool(x, (3, 2)).square(), x, fast_mode=True)


def test_empty_results():
    x = normal(2, 3, 4, 4).npu().requires_grad_()
    assert pool(x[:0], (2, 2)).shape == (0, 3, 2, 2)
    pool(x, (0, 2)).sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


def test_large_windows_are_exact():
    assert pool(torch.ones(1, 2902, 2902, device="npu"), (1, 1)).item() == 1
    assert pool(torch.ones(1, 5877, 3697, device="npu"), (2855, 1)).eq(1).all()


@pytest.mark.parametrize(
    ("shape", "size", "message"),
    [
        ((1, 4, 4), [], "output_size must be 2"),
        ((1, 4, 4), [1, 2, 3], "output_size must be 2"),
        ((1, 4, 4), [2, -1], "greater than or equal to 0"),
        ((4, 4), [2, 2], "3D or 4D"),
        ((4,), [1, 1], "3D or 4D"),
        ((1, 1, 1, 4, 4), [2, 2], "3D or 4D"),
        ((1, 0, 4), [2, 2], "non-zero size"),
        ((1, 4, 4), [1136033460, 1136033460], "over the limit"),
    ],
)
def test_errors(shape, size, message):
    x = torch.ones(shape, device="npu")
    for form in (torch.ops.aten.adaptive_avg_pool2d, torch.ops.aten._adaptive_avg_pool2d):
        with pytest.raises(RuntimeError, match=message):
            form(x, size)
    with pytest.raises(RuntimeError, match=message):
        torch.ops.aten.adaptive_avg_pool2d.out(x, size, out=x.new_empty(0))


def test_out_must_match():
    x = torch.ones(1, 4, 4, device="npu")
    with pytest.raises(RuntimeError, match="expected dtype"):
        pool(x, (2, 2), out=x.new_empty(0).half())
    with pytest.raises(RuntimeError, match="same device"):
        pool(x, (2, 2), out=torch.empty(0))
