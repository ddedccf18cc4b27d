"""linear and int_mm beside ONNX Runtime's own products of codes."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import lowcast
from packed_weights import uneven
from support import assert_same_bits


def run(op, domain, x, constants, **attributes):
    names = [f"constant {index}" for index in range(len(constants))]
    node = helper.make_node(op, ["x", *names], ["y"], domain=domain, **attributes)
    graph = helper.make_graph(
        [node],
        op,
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [*map(numpy_helper.from_array, constants, names)],
    )
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize(("mode", "tolerance"), [(None, 1e-5), ("int8-blocks", 0.02)])
def test_int4_groups_are_those_of_matmul_nbits(mode, tolerance, group, symmetric):
    q = lowcast.block_quant(uneven((40, 256)), "int4", group, symmetric=symmetric)
    x = uneven((5, 256), seed=2)
    # Its codes and zero points are unsigned, and both are two to a byte.
    constants = [(q.codes ^ 0x88).reshape(40, -1, group // 2), q.scale]
    if not symmetric:
        constants.append(lowcast.cast(q.zero_point.astype(np.float32), "int4") ^ 0x88)
    theirs = run("MatMulNBits", "com.microsoft", x, constants, K=256, N=40, block_size=group)
    ours = lowcast.linear(x, lowcast.pack(q), activations=mode)
    assert np.linalg.norm(ours - theirs) < tolerance * np.linalg.norm(theirs)


def test_sums_of_int8_are_those_of_matmul_integer():
    rng = np.random.default_rng(0)
    x, codes = (rng.integers(-128, 128, shape, np.int8) for shape in ((7, 301), (35, 301)))
    # Only its product of unsigned by unsigned codes is exact on every processor.
    unsigned_x, unsigned_codes = (each.view(np.uint8) ^ 0x80 for each in (x, codes))
    middle = np.array(128, np.uint8)
    theirs = run("MatMulInteger", "", unsigned_x, [unsigned_codes.T.copy(), middle, middle])
    assert_same_bits(lowcast.int_mm(x, codes.T), theirs)
    packed = lowcast.pack(lowcast.QuantizedTensor(codes, "int8", 1))
    assert_same_bits(lowcast.linear(x, packed, token_scale=np.ones(7)), theirs.astype(np.float32))
