"""A mixture of experts, with the calls of vllm-ascend's methods for one device.

The routing call sorts the tokens' rows by expert, and can quantize them on the way. Each type's
function returns what takes those rows, their scales and the experts' counts through the experts.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from checkpoint import Checkpoint, Parts
from linears import E8M0, FP4, inputs_by_outputs, int4_parts, load_linear, mx_parts
from torch import Tensor

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class MixtureOfExperts:
    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self.config = checkpoint.config
        self.router = load_linear(checkpoint, [f"{name}.gate"])
        names = [f"{name}.experts.{index}" for index in range(self.config.num_experts)]
        first = [[f"{expert}.gate_proj", f"{expert}.up_proj"] for expert in names]
        second = [[f"{expert}.down_proj"] for expert in names]
        label = checkpoint.label([module for modules in first + second for module in modules])
        if label not in EXPERTS:
            raise ValueError(f"{name} is {label}, and this example runs {', '.join(EXPERTS)}")
        make, self.quant_mode = EXPERTS[label]
        gate_up, down = stacked(checkpoint, first), stacked(checkpoint, second)
        self.experts = make(gate_up, down, checkpoint.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        shares, chosen, _ = torch_npu.npu_moe_gating_top_k(
            self.router(x),
            self.config.num_experts_per_tok,
            group_select_mode=1,
            renorm=int(self.config.norm_topk_prob),
        )
        rows, places, counts, scale = torch_npu.npu_moe_init_routing_v2(
            x,
            chosen,
            active_num=chosen.numel(),
            expert_num=self.config.num_experts,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[0, self.config.num_experts],
            quant_mode=self.quant_mode,
        )
        return torch_npu.npu_moe_token_unpermute(self.experts(rows, scale, counts), places, shares)


def stacked(checkpoint: Checkpoint, experts: list[list[str]]) -> Parts:
    each = [checkpoint.joined(modules) for modules in experts]
    return {name: torch.stack([parts[name] for parts in each]) for name in each[0]}


def grouped(x: Tensor, weight: Tensor, counts: Tensor, **options: Any) -> Tensor:
    """Multiplies each expert's rows by its matrix. The call takes its tensors in lists."""
    options = {key: [item] if torch.is_tensor(item) else item for key, item in options.items()}
    return torch_npu.npu_grouped_matmul(
        [x], [weight], group_list=counts, group_list_type=1, group_type=0, split_item=2, **options
    )[0]


def unquantized(gate_up: Parts, down: Parts, dtype: torch.dtype) -> Experts:
    first, second = (parts["weight"].to(dtype).mT for parts in (gate_up, down))

    def experts(x: Tensor, _scale: Tensor, counts: Tensor) -> Tensor:
        return grouped(torch_npu.npu_swiglu(grouped(x, first, counts)), second, counts)

    return experts


def w8a8_dynamic(gate_up: Parts, down: Parts, dtype: torch.dtype) -> Experts:
    first, second = (inputs_by_outputs(parts["weight"]) for parts in (gate_up, down))
    first_scale = gate_up["weight_scale"].flatten(1).to(dtype).float()
    second_scale = down["weight_scale"].flatten(1).to(dtype)

    def experts(codes: Tensor, scale: Tensor, counts: Tensor) -> Tensor:
        # vllm-ascend has operators of its own for these two steps.
        sums = grouped(codes, first, counts, output_dtype=torch.int32)
        codes, scale = torch_npu.npu_dequant_swiglu_quant(
            sums,
            weight_scale=first_scale,
            activation_scale=scale,
            group_index=counts,
            activate_left=True,
            quant_mode=1,
        )
        return grouped(
            codes, second, counts, scale=second_scale, per_token_scale=scale, output_dtype=dtype
        )

    return experts


def w4a8(gate_up: Parts, down: Parts, dtype: torch.dtype) -> Experts:
    def product_with(parts: Parts) -> Experts:
        weight, weight_scale, correction = int4_parts(parts)
        options = {"scale": weight_scale, "bias": correction, "output_dtype": dtype}
        return lambda x, scale, counts: grouped(x, weight, counts, per_token_scale=scale, **options)

    first, second = product_with(gate_up), product_with(down)

    def experts(codes: Tensor, scale: Tensor, counts: Tensor) -> Tensor:
        inner = torch_npu.npu_swiglu(first(codes, scale, counts))
        codes, scale = torch_npu.npu_dynamic_quant(inner, dst_type=torch.int8)
        return second(codes, scale, counts)

    return experts


def microscaled(gate_up: Parts, down: Parts, dtype: torch.dtype) -> Experts:
    (first, first_scale), (second, second_scale) = mx_parts(gate_up), mx_parts(down)
    packed = FP4 if first.dtype == torch.uint8 else None
    operands = {"x_dtype": packed, "weight_dtype": packed}

    def experts(x: Tensor, scale: Tensor, counts: Tensor) -> Tensor:
        if packed:
            x, scale = torch_npu.npu_dynamic_mx_quant(x, dst_type=packed)
        codes, scale = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
            x,
            [first],
            [first_scale],
            scale.reshape(len(x), -1, 2),
            counts.cumsum(0),
            dequant_mode=2,
            dequant_dtype=torch.float32,
            quant_mode=2,
            quant_dtype=packed or first.dtype,
            weight_scale_dtype=E8M0,
            x_scale_dtype=E8M0,
            **operands,
        )
        return grouped(
            codes,
            second,
            counts,
            scale=second_scale,
            per_token_scale=scale,
            scale_dtype=E8M0,
            per_token_scale_dtype=E8M0,
            output_dtype=dtype,
            **operands,
        )

    return experts


# With each, the routing call's quant_mode: -1 copies the rows, 1 gives int8, and 3 gives MXFP8.
EXPERTS = {
    "FLOAT": (unquantized, -1),
    "W8A8_DYNAMIC": (w8a8_dynamic, 1),
    "W4A8_DYNAMIC": (w4a8, 1),
    "W8A8_MXFP8": (microscaled, 3),
    "W4A4_MXFP4": (microscaled, -1),
}
