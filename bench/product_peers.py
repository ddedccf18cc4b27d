"""The products of ONNX Runtime and torch, on lowcast's codes and scales."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper

import lowcast
from data import Array, as_tensor
from product_work import Product, Work, in_turn
from timing import THREADS

_EXACT_DEPTH = 1024  # float32 holds any sum of this many products of int8 values.


def matmul_nbits(*, rounds_x: bool) -> Callable[[Work], Product]:
    def make(work: Work) -> Product:
        q = work.weight()
        (rows, columns), group = q.shape, q.block[1]
        # Its nibbles are unsigned, with a zero point of 8.
        arrays = [(q.codes ^ 0x88).reshape(rows, -1, group // 2), q.scale.ravel()]
        attributes = {"K": columns, "N": rows, "bits": 4, "block_size": group}
        return _graph(work, "MatMulNBits", arrays, accuracy_level=4 * rounds_x, **attributes)

    return make


def dynamic_quantize_matmul(work: Work) -> Product:
    q = work.weight()
    return _graph(
        work, "DynamicQuantizeMatMul", [as_tensor(q.codes).T.contiguous().numpy(), q.scale]
    )


def _graph(work: Work, op: str, arrays: list[Array], **attributes: Any) -> Product:
    """One session with a node for each copy, since each session has threads of its own."""
    nodes, outputs = [], []
    constants: list[Any] = []
    for copy in range(work.copies):
        names = [f"weight {copy}, part {part}" for part in range(len(arrays))]
        # It would keep only one of several equal weights, which would then stay in the cache.
        own = [np.roll(array, work.copies - 1 - copy, axis=0) for array in arrays]
        constants += map(numpy_helper.from_array, own, names)
        outputs.append(helper.make_tensor_value_info(f"y{copy}", TensorProto.FLOAT, None))
        nodes.append(
            helper.make_node(op, ["x", *names], [f"y{copy}"], domain="com.microsoft", **attributes)
        )
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, work.x.shape)]
    model = helper.make_model(
        helper.make_graph(nodes, op, inputs, outputs, constants),
        opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding, results = session.io_binding(), [work.empty_result() for _ in outputs]
    binding.bind_cpu_input("x", work.x)
    for output, y in zip(outputs, results, strict=True):
        binding.bind_output(output.name, "cpu", 0, y.dtype, y.shape, y.ctypes.data)

    def product() -> Array:
        session.run_with_iobinding(binding)
        return results[-1]

    return product


def torch_float32(work: Work) -> Product:
    x, weight = as_tensor(work.x), work.weight()
    copies = [as_tensor(weight.dequantize()) for _ in range(work.copies)]
    return in_turn(lambda values: torch.nn.functional.linear(x, values), copies)


def torch_int4(work: Work) -> Product:
    """It is given x in bfloat16, the type that it is written for."""
    x, group = as_tensor(work.x).bfloat16(), work.band.block[1]
    levels = work.repeated(lowcast.decode(work.band.codes, "int4").astype(np.int32) + 8)
    codes = torch._convert_weight_to_int4pack_for_cpu(as_tensor(levels), 1)
    scale = as_tensor(work.repeated(work.band.scale)).T.bfloat16()
    scale_and_zero = torch.stack([scale, torch.zeros_like(scale)], -1)
    return in_turn(
        lambda weight: torch._weight_int4pack_mm_for_cpu(x, weight[0], group, weight[1]),
        [(codes.clone(), scale_and_zero.clone()) for _ in range(work.copies)],
    )


def torch_dynamic(work: Work) -> Product:
    """The product of a layer that ``quantize_dynamic`` makes."""
    x, q = as_tensor(work.x), work.weight()
    zeros = torch.zeros(work.rows, dtype=torch.int64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's quantized tensors are deprecated.
        theirs = torch._make_per_channel_quantized_tensor(
            as_tensor(q.codes), as_tensor(q.scale).double(), zeros, 0
        )
        copies = [torch.ops.quantized.linear_prepack(theirs) for _ in range(work.copies)]
    return in_turn(lambda weight: torch.ops.quantized.linear_dynamic(x, weight, True), copies)


def exact_in_torch(work: Work) -> Product:
    """How lowcast 0.1's layer multiplied: by ``torch._int_mm`` with VNNI, and else in float32."""
    import lowcast.torch as lt

    x, q = as_tensor(work.x), work.weight()
    scale, columns = as_tensor(q.scale), q.shape[1]
    has_vnni = "avx512_vnni" in Path("/proc/cpuinfo").read_text().split()
    int_mm = torch._int_mm if has_vnni else _through_floats

    def multiply(weight: Any) -> Any:
        codes, row_scale = lt.dynamic_quant(x)
        return lt.matmul_epilogue(int_mm(codes, weight.T), scale, pertoken_scale=row_scale)

    # A cache line between rows keeps them from competing for the same cache sets.
    spaced = [torch.nn.functional.pad(as_tensor(q.codes), (0, 64)) for _ in range(work.copies)]
    return in_turn(multiply, [weight[:, :columns] for weight in spaced])


def _through_floats(a: Any, b: Any) -> Any:
    total = a.new_zeros((len(a), b.shape[1]), dtype=torch.int32)
    for left, right in zip(a.float().split(_EXACT_DEPTH, 1), b.split(_EXACT_DEPTH), strict=True):
        for sums, tile in zip(total.split(512, 1), right.split(512, 1), strict=True):
            sums += (left @ tile.float()).int()
    return total
