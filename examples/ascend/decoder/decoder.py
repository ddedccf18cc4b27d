"""Llama, Qwen3 and Qwen3-MoE, for one sequence. As in vLLM, an activation has a row per token."""

from pathlib import Path

import torch
import torch_npu
from checkpoint import Checkpoint
from experts import MixtureOfExperts
from linears import Layer, load_linear
from torch import Tensor


class Attention:
    def __init__(self, checkpoint: Checkpoint, name: str, cos_sin: Tensor) -> None:
        config, self.cos_sin = checkpoint.config, cos_sin
        self.head_size, self.eps = cos_sin.shape[1], config.rms_norm_eps
        heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        self.widths = [count * self.head_size for count in heads]
        self.qkv = load_linear(checkpoint, [f"{name}.{part}_proj" for part in "qkv"])
        self.output = load_linear(checkpoint, [f"{name}.o_proj"])
        norms = (f"{name}.q_norm", f"{name}.k_norm")
        self.norms = [checkpoint.weight(norm) for norm in norms if norm in checkpoint.modules]
        # The keys and the values, at their tokens' positions.
        self.cache = cos_sin.new_zeros(2, len(cos_sin), self.widths[1])

    def __call__(self, x: Tensor, start: int) -> Tensor:
        end = start + len(x)
        positions = torch.arange(start, end, device=x.device)
        query, key, value = self.qkv(x).split(self.widths, -1)
        if self.norms:
            query, key = map(self.normed_by_head, (query, key), self.norms)
        query, key = torch_npu.npu_mrope(
            positions, query, key, self.cos_sin, self.head_size, mrope_section=[0, 0, 0]
        )
        self.cache[:, start:end] = torch.stack([key, value])
        mixed = torch.nn.functional.scaled_dot_product_attention(
            *(self.by_head(rows).transpose(0, 1) for rows in (query, *self.cache[:, :end])),
            attn_mask=torch.arange(end, device=x.device) <= positions[:, None],
            enable_gqa=True,
        )
        return self.output(mixed.transpose(0, 1).flatten(1))

    def by_head(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (-1, self.head_size))

    def normed_by_head(self, rows: Tensor, gamma: Tensor) -> Tensor:
        return torch_npu.npu_rms_norm(self.by_head(rows), gamma, self.eps)[0].flatten(1)


def load_mlp(checkpoint: Checkpoint, name: str) -> Layer:
    if f"{name}.gate" in checkpoint.modules:
        return MixtureOfExperts(checkpoint, name)
    gate_up = load_linear(checkpoint, [f"{name}.gate_proj", f"{name}.up_proj"])
    down = load_linear(checkpoint, [f"{name}.down_proj"])
    return lambda x: down(torch_npu.npu_swiglu(gate_up(x)))


class Block:
    def __init__(self, checkpoint: Checkpoint, name: str, cos_sin: Tensor) -> None:
        self.eps = checkpoint.config.rms_norm_eps
        self.first_norm = checkpoint.weight(f"{name}.input_layernorm")
        self.attention = Attention(checkpoint, f"{name}.self_attn", cos_sin)
        self.second_norm = checkpoint.weight(f"{name}.post_attention_layernorm")
        self.mlp = load_mlp(checkpoint, f"{name}.mlp")

    def __call__(self, x: Tensor, residual: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Leaves the addition of its two results to the next norm."""
        x, _, residual = torch_npu.npu_add_rms_norm(x, residual, self.first_norm, self.eps)
        x = self.attention(x, start)
        x, _, residual = torch_npu.npu_add_rms_norm(x, residual, self.second_norm, self.eps)
        return self.mlp(x), residual


class Decoder:
    def __init__(self, folder: Path, length: int) -> None:
        """The cache has room for `length` tokens."""
        checkpoint = Checkpoint(folder)
        config = self.config = checkpoint.config
        angles = rotary_table(config.head_dim, config.rope_parameters["rope_theta"], length)
        cos_sin = angles.to("npu", checkpoint.dtype)
        self.embeddings = checkpoint.weight("model.embed_tokens")
        self.blocks = [
            Block(checkpoint, f"model.layers.{index}", cos_sin)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = checkpoint.weight("model.norm")
        self.head = self.embeddings if config.tie_word_embeddings else checkpoint.weight("lm_head")

    def __call__(self, tokens: list[int], start: int = 0) -> Tensor:
        """The logits after each token. The `start` tokens before these are in the cache."""
        x = self.embeddings[torch.tensor(tokens, device="npu")]
        residual = torch.zeros_like(x)
        for block in self.blocks:
            x, residual = block(x, residual, start)
        x, _, _ = torch_npu.npu_add_rms_norm(x, residual, self.norm, self.config.rms_norm_eps)
        return torch.nn.functional.linear(x, self.head)


def rotary_table(width: int, base: float, length: int) -> Tensor:
    """A row of cosines and then sines for each position."""
    angles = torch.arange(length)[:, None] * base ** (-torch.arange(0, width, 2) / width)
    return torch.cat([angles.cos(), angles.sin()], -1)
