"""Fills the parameters of any of vllm-ascend's methods, and gives the weight that they hold."""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_E2M1 = torch.cat([_E2M1, -_E2M1])
# The e2m1 codes of whole numbers, which every other format holds too.
_WHOLE = torch.tensor([0, 2, 4, 5, 6, 7, 10, 12, 13, 14, 15])
_INPUT_SCALE, _INPUT_OFFSET = 1 / 32, 3


def fill(parts, shape, prefix=""):
    """`shape` is that of the weight. The names of its `parts` start with `prefix`."""
    e2m1 = _WHOLE[torch.randint(len(_WHOLE), shape)]
    codes, name = _E2M1[e2m1], _first_of(parts, prefix, "weight", "weight_packed")
    parts[name] = _stored(e2m1, parts[name]).view(parts[name].shape)

    name = _first_of(parts, prefix, "weight_scale", "weight_scale_inv")
    powers, dtype = torch.randint(-7, -4, parts[name].shape), parts[name].dtype
    parts[name] = (powers + 127 if dtype == torch.uint8 else 2.0**powers).to(dtype)
    scale = 2.0**powers
    for axis in (-2, -1):
        scale = scale.repeat_interleave(shape[axis] // scale.shape[axis], axis)

    weight = codes * scale
    if prefix + "weight_offset" in parts:
        parts[prefix + "weight_offset"].zero_()
    if (sums := parts.get(prefix + "scale_bias")) is not None:
        sums.copy_(8 * weight.unflatten(-1, (sums.shape[-1], -1)).sum(-1))
    if "deq_scale" in parts:
        parts["input_scale"] = torch.tensor([_INPUT_SCALE], dtype=torch.bfloat16)
        parts["input_offset"] = torch.tensor([_INPUT_OFFSET], dtype=torch.int8)
        parts["deq_scale"] = scale[:, 0] * _INPUT_SCALE
        parts["quant_bias"] = (-_INPUT_OFFSET * codes.sum(1)).int()
    if "left_trans" in parts:
        for name in ("left_trans", "right_trans"):
            parts[name] = torch.eye(len(parts[name]), dtype=torch.bfloat16)
        parts["clip_ratio"] = torch.ones(1)
    return weight


def _first_of(parts, prefix, *names):
    return next(prefix + name for name in names if prefix + name in parts)


def _stored(e2m1, like):
    codes = _E2M1[e2m1]
    if like.dtype == torch.uint8:
        return (e2m1[..., ::2] | e2m1[..., 1::2] << 4).byte()
    if like.dtype == torch.int32:
        nibbles = (codes.long() + 8).unflatten(-1, (-1, 8))
        return (nibbles << 4 * torch.arange(8)).sum(-1).int()
    if like.shape[-2] != codes.shape[-2]:  # A byte holds two rows.
        nibbles = codes.long() & 15
        return (nibbles[..., ::2, :] | nibbles[..., 1::2, :] << 4).byte().view(torch.int8)
    return codes.to(like.dtype)
