"""A dense layer for each of ModelSlim's types, with the calls of vllm-ascend's linear methods.

Each function prepares a layer's tensors once, and returns the layer.
"""

from collections.abc import Callable, Sequence

import torch
import torch_npu
from checkpoint import Checkpoint, Parts
from torch import Tensor

Layer = Callable[[Tensor], Tensor]

FRACTAL_NZ = 29
FP4, E8M0 = torch_npu.float4_e2m1fn_x2, torch_npu.float8_e8m0fnu


def load_linear(checkpoint: Checkpoint, modules: Sequence[str]) -> Layer:
    """One product for modules that read the same input."""
    label, parts = checkpoint.label(modules), checkpoint.joined(modules)
    if label not in LINEARS:
        raise ValueError(f"{modules[0]} is {label}, and this example runs {', '.join(LINEARS)}")
    bias = parts["bias"].to(checkpoint.dtype) if "bias" in parts else None
    return LINEARS[label](parts, bias, checkpoint.dtype)


def inputs_by_outputs(weight: Tensor) -> Tensor:
    """Files hold a row for each output, and the products want a column."""
    return torch_npu.npu_format_cast(weight.mT.contiguous(), FRACTAL_NZ)


def int4_parts(parts: Parts) -> tuple[Tensor, Tensor, Tensor]:
    """Eight codes to an int32, each scale's bits in an int64, and each output's correction."""
    words = inputs_by_outputs(parts["weight"]).view(torch.int32)
    scale = parts["weight_scale"].mT.contiguous().view(torch.int32).long()
    return words, scale, parts["scale_bias"].sum(-1)


def mx_parts(parts: Parts) -> tuple[Tensor, Tensor]:
    """Transposed views of the codes, and of their scales in pairs."""
    scale = parts["weight_scale"]
    pairs = torch.nn.functional.pad(scale, (0, scale.shape[-1] % 2)).unflatten(-1, (-1, 2))
    return parts["weight"].mT, pairs.transpose(-3, -2)


def unquantized(parts: Parts, bias: Tensor | None, dtype: torch.dtype) -> Layer:
    weight = parts["weight"].to(dtype)
    return lambda x: torch.nn.functional.linear(x, weight, bias)


def w8a8_dynamic(parts: Parts, bias: Tensor | None, dtype: torch.dtype) -> Layer:
    weight = inputs_by_outputs(parts["weight"])
    scale = parts["weight_scale"].flatten().to(dtype)

    def layer(x: Tensor) -> Tensor:
        codes, token_scale = torch_npu.npu_dynamic_quant(x, dst_type=torch.int8)
        return torch_npu.npu_quant_matmul(
            codes, weight, scale, pertoken_scale=token_scale, bias=bias, output_dtype=dtype
        )

    return layer


def w8a8_static(parts: Parts, bias: Tensor | None, dtype: torch.dtype) -> Layer:
    """`quant_bias` holds the bias, and takes back what the input's offset adds."""
    weight = inputs_by_outputs(parts["weight"])
    factor = 1 / parts["input_scale"].to(dtype).repeat(len(weight))
    offset = parts["input_offset"].to(torch.int8).to(dtype).repeat(len(weight))
    scale, quant_bias = parts["deq_scale"], parts["quant_bias"]

    def layer(x: Tensor) -> Tensor:
        codes = torch_npu.npu_quantize(x, factor, offset, torch.qint8, -1, False)
        return torch_npu.npu_quant_matmul(codes, weight, scale, bias=quant_bias, output_dtype=dtype)

    return layer


def w8a16(parts: Parts, bias: Tensor | None, dtype: torch.dtype) -> Layer:
    weight = inputs_by_outputs(parts["weight"])
    scale, offset = (parts[name].flatten().to(dtype) for name in ("weight_scale", "weight_offset"))
    return lambda x: torch_npu.npu_weight_quant_batchmatmul(x, weight, scale, offset, bias=bias)


def w4a8(parts: Parts, bias: Tensor | None, dtype: torch.dtype) -> Layer:
    """A grouped product, with all the tokens in one group."""
    weight, scale, correction = (tensor[None] for tensor in int4_parts(parts))

    def layer(x: Tensor) -> Tensor:
        codes, token_scale = torch_npu.npu_dynamic_quant(x, dst_type=torch.int8)
        (y,) = torch_npu.npu_grouped_matmul(
            [codes],
            [weight],
            scale=[scale],
            bias=[correction],
            per_token_scale=[token_scale],
            group_list=torch.tensor([len(x)], device=x.device),
            group_list_type=1,
            group_type=0,
            split_item=2,
            output_dtype=dtype,
        )
        return y if bias is None else y + bias

    return layer


def microscaled(parts: Parts, bias: Tensor | None, dtype: torch.dtype) -> Layer:
    weight, scale = mx_parts(parts)
    # Bytes hold pairs of FP4, for which torch has no dtype.
    packed = FP4 if weight.dtype == torch.uint8 else None

    def layer(x: Tensor) -> Tensor:
        codes, token_scale = torch_npu.npu_dynamic_mx_quant(
            x, dst_type=packed or weight.dtype, round_mode="round" if packed else "rint"
        )
        return torch_npu.npu_quant_matmul(
            codes,
            weight,
            scale,
            pertoken_scale=token_scale,
            bias=None if bias is None else bias.float(),
            output_dtype=dtype,
            x1_dtype=packed,
            x2_dtype=packed,
            pertoken_scale_dtype=E8M0,
            scale_dtype=E8M0,
            group_sizes=[1, 1, 32],
        )

    return layer


LINEARS = {
    "FLOAT": unquantized,
    "W8A8_DYNAMIC": w8a8_dynamic,
    "W8A8": w8a8_static,
    "W8A16": w8a16,
    "W4A8_DYNAMIC": w4a8,
    "W8A8_MXFP8": microscaled,
    "W4A4_MXFP4": microscaled,
}
