"""torch.onnx.export of the stand-in's calls."""

import pytest
import torch
import torch_npu
import torch_npu.onnx

from onnx_exports import assert_same_results, export, npu_nodes
from support import normal, to_torch, uniform

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
BOTH_EXPORTERS = pytest.mark.parametrize(
    "options", [{}, {"dynamo": False}], ids=["default", "older"]
)


class Calls(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", to_torch(uniform(0.5, 9, (2, 16))).half())
        self.register_buffer("scale", to_torch(uniform(0.01, 0.1, 16)))

    def forward(self, x, ends, low, high, cumsum):
        codes = torch_npu.npu_quantize(x, self.scale, None, torch.qint8)
        words = torch_npu.npu_quantize(x, 30 * self.scale, self.scale, torch.quint4x2, -1, False)
        return (
            *torch_npu.npu_dynamic_quant(x),
            *torch_npu.npu_dynamic_quant_asymmetric(x, smooth_scales=self.table, group_index=ends),
            *torch_npu.npu_dynamic_quant(x, dst_type=torch_npu.hifloat8, quant_mode="pertensor"),
            codes,
            words,
            torch_npu.npu_anti_quant(codes, self.scale, offset=self.scale),
            torch_npu.npu_anti_quant(words, self.scale, dst_dtype=torch.bfloat16),
            torch_npu.npu_group_quant(x, self.table, ends),
            torch_npu.npu_group_quant(x, self.table, ends, dst_dtype=torch.quint4x2),
            *torch_npu.npu_ifmr(x, low, high, cumsum, 0.99, 0.9, 0.7, 1.3, 0.01, True),
        )


@BOTH_EXPORTERS
def test_each_call_writes_its_node(tmp_path, options):
    x = to_torch(normal((6, 16), "float16"))
    cumsum = torch.histc(x.float(), 64).cumsum(0).int()
    tensors = [x, torch.tensor([2, 6]).int(), x.min().reshape(1), x.max().reshape(1), cumsum]
    module, tensors = Calls().npu(), [tensor.npu() for tensor in tensors]
    with pytest.warns(UserWarning, match="quant_mode=pertensor, but Ascend's parser ignores"):
        model = export(module, tensors, tmp_path / "model.onnx", **options)
    assert sorted(npu_nodes(model)) == [
        *["NPUAntiQuant"] * 2,
        "NPUDynamicQuant",
        *["NPUDynamicQuantV2"] * 2,
        *["NPUGroupQuant"] * 2,
        "NPUIfmr",
        *["NPUQuantize"] * 2,
    ]
    assert_same_results(model, module, tensors)


@BOTH_EXPORTERS
def test_a_call_with_no_node_is_refused_by_name(tmp_path, options):
    x = torch.ones(2, 64, dtype=torch.float16, device="npu")
    with pytest.raises(RuntimeError, match="npu_dynamic_mx_quant"):
        export(torch_npu.npu_dynamic_mx_quant, [x], tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())
