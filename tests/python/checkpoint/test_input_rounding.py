"""The rounding of a layer's input, against compressed-tensors and Ascend's DynamicQuant."""

from dataclasses import replace

import pytest
import torch
from compressed_tensors import quantization
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

import lowcast
from lowcast._files.activation_scales import InputScales
from lowcast.checkpoint._activations import FP4, FP8, INT8, InputRounding
from lowcast.checkpoint._forward import rounding
from lowcast.checkpoint._schemes import SCHEMES

SCALES = InputScales(symmetric_scale=0.05, scale=0.03, offset=-7)
BY_TOKEN = {"strategy": "token", "dynamic": True}
FLOAT_GROUPS = {"type": "float", "strategy": "group", "dynamic": True}
MX = FLOAT_GROUPS | {"group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NVFP4 = quantization.preset_name_to_scheme("NVFP4", []).input_activations.model_dump()
CASES = {
    "int8": (InputRounding(INT8, spans_all_codes=True), BY_TOKEN),
    "int8 with offsets": (InputRounding(INT8, symmetric=False), BY_TOKEN | {"symmetric": False}),
    "fp8": (InputRounding(FP8), BY_TOKEN | {"type": "float"}),
    "fp8 by group": (
        InputRounding(FP8, group_size=32),
        {"type": "float", "group_size": 32, "dynamic": True},
    ),
    "static int8": (InputRounding(INT8, 0.05), {}),
    "static int8 with an offset": (InputRounding(INT8, 0.03, -7), {"symmetric": False}),
    "static fp8": (InputRounding(FP8, 0.01), {"type": "float"}),
    "mxfp8": (InputRounding(FP8, group_size=32, scale_rule="even"), MX),
    "mxfp4": (InputRounding(FP4, group_size=32, scale_rule="even"), MX | {"num_bits": 4}),
    "nvfp4": (InputRounding(FP4, group_size=16, global_scale=1 / 200), NVFP4),
    "nvfp4 beyond its range": (InputRounding(FP4, group_size=16, global_scale=1 / 500), NVFP4),
    "nvfp4 below its range": (InputRounding(FP4, group_size=16, global_scale=1024.0), NVFP4),
}


def inputs(columns=96):
    x = 3 * torch.randn(2, 9, columns, generator=torch.Generator().manual_seed(0)) + 1
    x[0, 0] = 0
    return x


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("by_torch", [False, True], ids=["lowcast", "as on a GPU"])
def test_it_gives_the_bits_of_compressed_tensors(case, by_torch, monkeypatch):
    own, settings = CASES[case]
    if by_torch:
        monkeypatch.setattr(rounding, "_by_lowcast", rounding._by_torch)
    x, arguments = inputs(), quantization.QuantizationArgs(**settings)
    inverse = own.global_scale and torch.tensor([1 / own.global_scale])
    if own.scale:
        scales = torch.tensor([own.scale]), torch.tensor([own.offset])
    else:
        scales = compute_dynamic_scales_and_zp(x, arguments, None, inverse)
    expected = quantization.fake_quantize(x, *scales, arguments, global_scale=inverse)
    assert torch.equal(rounding.round_input(own, x), expected)
    assert torch.equal(x, inputs())


@pytest.mark.parametrize("case", CASES)
def test_a_tensor_on_another_device_stays_there(case):
    x = inputs().to("meta", torch.bfloat16)
    rounded = rounding.round_input(CASES[case][0], x)
    assert (rounded.device, rounded.dtype, rounded.shape) == (x.device, x.dtype, x.shape)


@pytest.mark.parametrize("case", CASES)
def test_a_nan_is_not_hidden_and_spoils_no_other_token(case):
    x, own = inputs(), CASES[case][0]
    x[1, 3, 5] = torch.nan
    rounded = rounding.round_input(own, x)
    assert rounded[1, 3, 5].isnan()
    assert torch.equal(rounded[0], rounding.round_input(own, inputs())[0])


@pytest.mark.parametrize("format", [FP8, FP4])
@pytest.mark.parametrize("rule", ["floor", "ceil"])
def test_powers_of_two_are_those_of_mx_quant(format, rule):
    x, own = inputs(), InputRounding(format, group_size=32, scale_rule=rule)
    expected = lowcast.mx_quant(x.numpy(), format, scale_rule=rule).dequantize()
    assert torch.equal(rounding.round_input(own, x), torch.tensor(expected))


def test_a_last_group_may_be_short():
    x, by_group = inputs(40), InputRounding(FP8, group_size=32)
    parts = [rounding.round_input(InputRounding(FP8), part) for part in x.split(32, -1)]
    assert torch.equal(rounding.round_input(by_group, x), torch.cat(parts, -1))


@pytest.mark.parametrize(
    ("scheme", "scales", "with_offset", "expected"),
    [
        ("w8a8", None, False, CASES["int8"][0]),
        ("fp8-block", None, False, InputRounding(FP8, group_size=128)),
        ("w8a8-static", SCALES, False, CASES["static int8"][0]),
        ("w8a8-static", SCALES, True, CASES["static int8 with an offset"][0]),
        ("w8a8-static", replace(SCALES, per_token=True), False, CASES["int8"][0]),
        ("w4a8", None, False, CASES["int8"][0]),
        ("w4a8-fp8", None, False, CASES["fp8"][0]),
        ("w4a16", None, False, None),
    ],
)
def test_each_scheme_gets_its_rounding(scheme, scales, with_offset, expected):
    x, own = inputs(256), rounding.input_rounding(SCHEMES[scheme], scales, with_offset=with_offset)
    assert torch.equal(own(x), rounding.round_input(expected, x))
    assert own(x[:, :0]).shape == (2, 0, 256)


def test_for_ascend_the_scales_are_those_of_dynamic_quant():
    x, own = inputs(), rounding.input_rounding(SCHEMES["w8a8"], None, with_offset=True)
    torch.testing.assert_close(own(x), torch.tensor(lowcast.dynamic_quant(x.numpy()).dequantize()))


@pytest.mark.parametrize(
    ("scheme", "module", "options"),
    [
        ("mxfp4", "mlp.up_proj", {"rounding": "round"}),
        ("mxfp4", "mlp.experts.3.up_proj", {}),
        ("mxfp8", "mlp.up_proj", {}),
        ("mxfp8", "mlp.experts.3.up_proj", {"scale_rule": "ceil"}),
        ("mxfp8", "mlp.experts.3.down_proj", {}),
    ],
)
def test_for_ascend_mx_inputs_are_rounded_as_by_vllm_ascends_calls(scheme, module, options):
    stored = replace(SCHEMES[scheme], activations="group")
    own = rounding.input_rounding(stored, None, with_offset=True, module=module)
    ties = inputs().bfloat16().float()
    for x in (ties, ties.nextafter(torch.zeros(()))):
        expected = lowcast.mx_quant(x.numpy(), stored.format, **options).dequantize()
        assert torch.equal(own(x), torch.tensor(expected))
