"""The Python and torch interfaces on a GPU, against the scalar reference on the CPU.

`make gpu-check` runs these with unittest alone. `make test` runs them on emulated_cuda.py.
"""

import itertools
import pickle
import unittest

import numpy as np
import torch

import lowcast
import lowcast.torch as lt
import operator_calls
import torch_calls
from row_indices import QUANTIZERS, random_cases
from support import arrays_of, assert_same_bits, channels_last, normal, to_torch
from torch_calls import assert_same_tensors, randn, tensors_of

SHAPE = (3, 4, 9, 68)
# These add floats up in another order than the CPU does.
SUMS = ("ifmr", "pool", "pool backward", "squared_error")
HOT_TORCH_CALLS = {name: call for name, call in torch_calls.ON_GPU.items() if name != "ifmr"}


def on_cpu(result):
    """A result of the NumPy interface, which must have been on the GPU."""
    if isinstance(result, tuple):
        return tuple(part if isinstance(part, float) else on_cpu(part) for part in result)
    assert str(result.device).startswith("cuda"), result
    return result.to("cpu") if isinstance(result, lowcast.QuantizedTensor) else result.numpy()


def check_arrays(name, actual, expected):
    pairs = [*zip(arrays_of(on_cpu(actual)), arrays_of(expected), strict=True)]
    for got, wanted in pairs:
        assert got.flags.c_contiguous == wanted.flags.c_contiguous
    check_tensors(name, *([to_torch(pair[side]) for pair in pairs] for side in (0, 1)))


def check_tensors(name, actual, expected):
    actual = [tensor.cpu() for tensor in tensors_of(actual)]
    if name in SUMS:
        torch.testing.assert_close(actual, [*tensors_of(expected)])
    else:
        assert_same_tensors(actual, expected)


def keep_busy():
    """Holds the current stream up for far longer than it takes to queue a few calls."""
    torch.cuda._sleep(100_000_000)


def captured(function):
    """Returns the results of a CUDA graph of the call, and the function that replays it."""
    function()  # Libraries set themselves up at their first call.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        results = function()
    return results, graph.replay


class Case(unittest.TestCase):
    def setUp(self):
        self.addCleanup(lowcast.set_target, lowcast.active_target())
        self.addCleanup(torch.cuda.synchronize)
        lowcast.set_target("reference")


class NumPyInterface(Case):
    def test_every_operator_in_each_type_and_layout(self):
        layouts = {
            "dense": lambda x: x,
            "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
            "strided": lambda x: x[:, 1:, ::2, 1:-1],
        }
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        for name, dtype, layout in itertools.product(operator_calls.ON_GPU, dtypes, layouts):
            with self.subTest(name, dtype=dtype, layout=layout):
                call, lay_out = operator_calls.ON_GPU[name], layouts[layout]
                x = randn(*SHAPE, dtype=dtype)
                check_arrays(name, call(lay_out(x.cuda())), call(lay_out(x)))

    def test_no_elements(self):
        x = randn(0, 2, 4, 6)
        for name, call in operator_calls.ON_GPU.items():
            if name != "ifmr":
                with self.subTest(name):
                    check_arrays(name, call(x.cuda()), call(x))

    def test_out_is_filled_and_returned(self):
        x = randn(*SHAPE)
        for name, call in operator_calls.ON_GPU_WITH_OUT.items():
            with self.subTest(name):
                out = call((x * 3).cuda())
                self.assertIs(call(x.cuda(), out=out), out)
                check_arrays(name, out, call(x))

    def test_torch_tensors_as_out_and_as_results(self):
        x = randn(6, 64, dtype=torch.bfloat16)
        codes = torch.empty(64, 6, dtype=torch.float8_e4m3fn, device="cuda").T
        lowcast.cast(x.cuda(), "float8_e4m3fn", out=codes)
        assert_same_tensors(codes.cpu().contiguous(), x.to(torch.float8_e4m3fn))
        values = torch.from_dlpack(lowcast.decode(codes, "float8_e4m3fn", "bfloat16"))
        self.assertTrue(values.is_cuda)
        assert_same_tensors(values.cpu(), x.to(torch.float8_e4m3fn).bfloat16())

    def test_parameters_on_the_gpu_in_any_type_and_shape(self):
        x = randn(4, 6)
        steps = torch.arange(1, 5)
        for scale, zero_point, axis in (
            (torch.tensor(0.25), torch.tensor(3), None),
            (torch.tensor([[0.25]]).double(), torch.tensor([3.0]), None),
            (torch.tensor(0.25), torch.tensor(3, dtype=torch.int8), 0),
            (steps.bfloat16()[:, None] / 64, steps[:, None], 0),
            (steps, torch.tensor(-2.0), -2),
        ):
            with self.subTest(scale=scale, zero_point=zero_point, axis=axis):
                q = lowcast.quantize(x.cuda(), "int8", scale.cuda(), zero_point.cuda(), axis=axis)
                check_arrays("", q, lowcast.quantize(x, "int8", scale, zero_point, axis=axis))
        ends = torch.tensor([1.0, 1, 3, 4])
        check_arrays(
            "",
            lowcast.grouped_quant_max(x.cuda(), steps.cuda(), ends.cuda(), "hifloat8"),
            lowcast.grouped_quant_max(x, steps, ends, "hifloat8"),
        )

    def test_ifmr_feeds_quantize_and_takes_a_histogram(self):
        x = randn(1000, dtype=torch.bfloat16)
        found = lowcast.ifmr(x.cuda())
        q = lowcast.quantize(x.cuda(), "int8", *found)
        check_arrays("", q, lowcast.quantize(x, "int8", *on_cpu(found)))
        given = (x, x.min(), x.max(), torch.histc(x.float(), 64).cumsum(0))
        check_arrays("ifmr", lowcast.ifmr(*(t.cuda() for t in given)), lowcast.ifmr(*given))

    def test_a_quantized_tensor_moves_and_pickles(self):
        x = channels_last(normal(SHAPE))
        for q in (
            lowcast.quantize(x, "uint8", 0.02, 99, axis=1),
            lowcast.mx_quant(x, "float8_e5m2"),
            lowcast.dynamic_quant(x[0, 0, 0], symmetric=False),
        ):
            with self.subTest(repr(q)):
                moved = pickle.loads(pickle.dumps(q.to("cuda")))
                check_arrays("", moved, q)
                check_arrays("", moved.dequantize(), q.dequantize())

    def test_grouped_scale_cast(self):
        given = (randn(6, 8), randn(2, 8) * 30, torch.tensor([2, 6]))
        x, scale, ends = (tensor.cuda() for tensor in given)
        out = torch.empty(6, 8, dtype=torch.int8, device="cuda")
        self.assertIs(lowcast.grouped_scale_cast(x, "int8", scale, ends, 0.5, out=out), out)
        assert_same_tensors(out.cpu(), lt.grouped_scale_cast(given[0], "int8", *given[1:], 0.5))

    def test_int_mm_names_the_function_for_a_gpu(self):
        a = torch.ones(2, 2, dtype=torch.int8, device="cuda")
        with self.assertRaisesRegex(ValueError, r"lowcast\.torch\.int_mm"):
            lowcast.int_mm(a, a)

    def test_rows_of_a_quantized_tensor(self):
        for name in QUANTIZERS:
            for q, indices in random_cases(name, count=4):
                moved = q.to("cuda")
                for index in indices:
                    with self.subTest(name, q=q, index=index):
                        assert_same_bits(on_cpu(moved[index]), q[index])
                        assert_same_bits(on_cpu(moved[index].dequantize()), q.dequantize()[index])

    def test_an_index_on_the_gpu(self):
        q = lowcast.dynamic_quant(randn(4, 6))
        for index in (torch.tensor([3, -4, 3]), torch.arange(4) > 1):
            assert_same_bits(on_cpu(q.to("cuda")[index.cuda()]), q[index])

    def test_a_side_stream_waits_for_the_input_and_is_waited_for(self):
        data, side = randn(512, 512), torch.cuda.Stream()
        source = data.cuda()
        lowcast.cast(source * 9, "int8", stream=side)  # Loading a kernel may wait for the GPU.
        keep_busy()
        codes = lowcast.cast(source * 20, "int8", stream=side)
        with torch.cuda.stream(torch.cuda.Stream()):
            result = torch.from_dlpack(codes).cpu()
        assert_same_bits(result.numpy(), lowcast.cast(data * 20, "int8"))

    def test_an_input_outlives_the_work_of_a_side_stream(self):
        data, side = randn(512, 512) * 20, torch.cuda.Stream()
        x = data.cuda()
        lowcast.cast(data.cuda(), "int8", stream=side)
        with torch.cuda.stream(side):
            keep_busy()
        codes = lowcast.cast(x, "int8", stream=side)
        del x
        zeros = [torch.zeros(512, 512, device="cuda") for _ in range(4)]
        check_arrays("", codes, lowcast.cast(data, "int8"))
        del zeros

    def test_a_graph_replays_on_new_data(self):
        data = randn(*SHAPE)
        for name, call in operator_calls.ON_GPU_WITH_OUT.items():
            # These calls make a result on the way, or wait for the GPU.
            if name not in (*operator_calls.TWO_STEPS, "ifmr"):
                with self.subTest(name):
                    self.check_replay(name, call, data)

    def check_replay(self, name, call, data):
        x = (data * 3).cuda()
        out = call(x)
        _, replay = captured(lambda: call(x, out=out))
        x.copy_(data)
        replay()
        torch.cuda.synchronize()
        check_arrays(name, out, call(data))


class TorchInterface(Case):
    def test_every_operator_in_each_type_and_layout(self):
        dtypes = (torch.float32, torch.float16, torch.bfloat16)
        layouts = (torch.contiguous_format, torch.channels_last)
        for name, dtype, layout in itertools.product(torch_calls.ON_GPU, dtypes, layouts):
            with self.subTest(name, dtype=dtype, layout=layout):
                call = torch_calls.ON_GPU[name]
                x = randn(*SHAPE, dtype=dtype).contiguous(memory_format=layout)
                actual, expected = call(x.cuda()), call(x)
                for got, wanted in zip(tensors_of(actual), tensors_of(expected), strict=True):
                    self.assertEqual((got.is_cuda, got.stride()), (True, wanted.stride()))
                check_tensors(name, actual, expected)

    def test_a_side_stream(self):
        data = randn(*SHAPE)
        for name, call in torch_calls.ON_GPU.items():
            with self.subTest(name), torch.cuda.stream(torch.cuda.Stream()):
                source = data.cuda()
                x = source * 3
                call(x)  # Loading a kernel may wait for the GPU.
                keep_busy()
                x.copy_(source)
                check_tensors(name, call(x), call(data))

    def test_a_graph_replays_on_new_data(self):
        for name, call in HOT_TORCH_CALLS.items():
            with self.subTest(name):
                self.check_replay(name, call, randn(*SHAPE))

    def check_replay(self, name, call, data):
        x = (data * 3).cuda()
        results, replay = captured(lambda: call(x))
        x.copy_(data)
        replay()
        check_tensors(name, results, call(data))

    def test_int_mm_of_any_shape(self):
        shapes = ((1, 1, 1), (1, 64, 48), (17, 33, 7), (33, 48, 16), (64, 128, 32), (3, 0, 2))
        for (rows, depth, columns), transposed in itertools.product(shapes, (False, True)):
            with self.subTest(shape=(rows, depth, columns), transposed=transposed):
                a = lt.cast(randn(rows, depth) * 90, "int8")
                b = lt.cast(randn(columns, depth) * -70, "int8").T
                b = b if transposed else b.contiguous()
                product = lt.int_mm(a.cuda(), b.cuda())
                self.assertEqual(product.stride(), (columns, 1))
                assert_same_tensors(product.cpu(), a.int() @ b.int())

    def test_the_gradient_of_pooling(self):
        x, weights = randn(*SHAPE).requires_grad_(), randn(*SHAPE[:2], 4, 5)
        on_gpu = x.detach().cuda().requires_grad_()
        (lt.adaptive_avg_pool2d(on_gpu, (4, 5)) * weights.cuda()).sum().backward()
        (torch.nn.functional.adaptive_avg_pool2d(x, (4, 5)) * weights).sum().backward()
        torch.testing.assert_close(on_gpu.grad.cpu(), x.grad)

    def test_compiled_with_cuda_graphs(self):
        def function(x):
            codes, scale = lt.dynamic_quant(x * 2, "hifloat8")
            return lt.quantize(lt.dequantize(codes, "hifloat8", scale, axis=0), "int8", 0.125, -3)

        compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
        for factor in range(1, 5):  # It warms up, captures and replays.
            x = randn(32, 256) * factor
            assert_same_tensors(compiled(x.cuda()).cpu(), function(x))


class BadValuesOnTheGpu(Case):
    def test_a_bad_scale_is_used_as_it_is(self):
        x = torch.tensor([1.0, -2]).cuda()
        for scale, codes in ((0.0, [127, -128]), (-1.0, [-1, 2]), (np.nan, [0, 0])):
            with self.subTest(scale):
                on_gpu = torch.full((), scale, device="cuda")
                self.assertEqual(lt.quantize(x, "int8", on_gpu).cpu().tolist(), codes)

    def test_a_bad_group_list_gives_each_row_one_of_the_scales(self):
        x = torch.ones(5, 8, device="cuda")
        for ends in ([2, 3], [2, 2**40], [-7, 5], [4, 1]):
            with self.subTest(ends):
                groups = torch.tensor(ends).cuda()
                codes, _ = lt.grouped_quant_max(x, [2, 4], groups, "float8_e4m3fn")
                self.assertLessEqual(set(codes.cpu().float().flatten().tolist()), {2, 4})
