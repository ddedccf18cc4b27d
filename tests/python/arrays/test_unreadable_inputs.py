"""Arrays whose address and strides do not lead to their values."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided
from torch._subclasses.fake_tensor import FakeTensorMode

import lowcast
from operator_calls import ALL
from support import assert_same_bits

SHAPE = (2, 3, 4, 6)


@pytest.mark.parametrize("name", ALL)
def test_a_lazy_zero_tensor_is_read_as_zeros(name):
    x = torch.ones(3, *SHAPE[1:], requires_grad=True)
    (gradient,) = torch.autograd.grad(x.sgn().sum(), x)
    assert gradient._is_zerotensor()
    for rows in (gradient, gradient[1:]):
        assert_same_bits(ALL[name](rows), ALL[name](np.zeros(rows.shape, np.float32)))


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, as DTensor and torchao's are."""

    @classmethod
    def __torch_dispatch__(cls, *_):
        return NotImplemented


def fake():
    with FakeTensorMode():
        return torch.ones(4)


def with_storage_of(size):
    x = torch.ones(4)
    x.untyped_storage().resize_(size)
    return x


WITHOUT_MEMORY = {
    "wrapper": (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (4,)), "its own values"),
    "fake": (fake, "its own values"),
    "functional": (lambda: torch._to_functional_tensor(torch.ones(4)), "no memory"),
    "freed": (lambda: with_storage_of(0), "no memory"),
    "shrunk": (lambda: with_storage_of(15), "no memory"),
    "meta": (lambda: torch.ones(4, device="meta"), "meta"),
    "sparse": (lambda: torch.ones(4).to_sparse(), "layout"),
}


@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
def test_a_tensor_without_memory_is_refused(kind):
    make, cause = WITHOUT_MEMORY[kind]
    with pytest.raises(TypeError, match=f"^cast: cannot read x.*{cause}"):
        lowcast.cast(make(), "int8")
    with pytest.raises(TypeError, match=f"^decode: cannot read out.*{cause}"):
        lowcast.decode([1, 2, 3, 4], "int8", out=make())


def test_another_librarys_null_address_is_refused():
    class Foreign:
        def __dlpack__(self, **options):
            return with_storage_of(0).__dlpack__(**options)

        def __dlpack_device__(self):
            return 1, 0

    with pytest.raises(TypeError, match=r"^cast: cannot read x.*no memory"):
        lowcast.cast(Foreign(), "int8")


@pytest.mark.parametrize("stride", [2**62, 2**62 + 1, -(2**62), -(2**63)])
@pytest.mark.parametrize("dtype", ["<f4", ">f4", "f8"])
@pytest.mark.parametrize(
    "call",
    [
        lambda far: lowcast.cast(far, "int8"),
        lambda far: lowcast.Calibrator().update(far),
        lambda far: lowcast.quantize([1, 2], "int8", far, axis=0),
        lambda far: lowcast.quantize([1, 2], "int8", 1, far, axis=0),
        lambda far: lowcast.ifmr([1, 2], 0, 1, far),
        lambda far: lowcast.QuantizedTensor(far, "int8", 1),
    ],
)
def test_strides_past_the_limit_are_refused(call, dtype, stride):
    far = as_strided(np.ones(8, dtype), (2,), (stride,))
    with pytest.raises(ValueError, match=r"strides.* reach over 2\^48 elements"):
        call(far)


def test_the_stride_of_one_element_is_ignored():
    x, out = (as_strided(np.ones(1, dtype), (1,), (-(2**63),)) for dtype in ("f4", "i1"))
    assert lowcast.cast(3 * x, "int8", out=out).tolist() == [3]
