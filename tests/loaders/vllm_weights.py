"""Compares the weights of a quantized model, as vLLM holds them, with those of its float twin."""

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_CODE_TYPES = (torch.int8, torch.float8_e4m3fn, torch.int32, torch.uint8)
# The float twin is rounded to 16 bits, and so may the scales be.
_NEAR = {"rtol": 2**-7, "atol": 1e-7, "equal_nan": True}


def unloaded_layer(model):
    """The name of a layer's weight that the loader left wholly unwritten, if there is one."""
    for name, parameter in model.named_parameters():
        if name.endswith("weight") and parameter.ndim > 1 and _unwritten(parameter):
            return name
    return None


def quantized_weights(model):
    """The name that the float model has for each quantized weight, its layer, codes and scales."""
    for path, layer in model.named_modules():
        held = dict(layer.named_parameters(recurse=False))
        for key in ("weight", "w13_weight", "w2_weight"):
            codes = held.get(f"{key}_packed", held.get(key))
            scales = held.get(f"{key}_scale", held.get(f"{key}_scale_inv"))
            if codes is not None and scales is not None and codes.dtype in _CODE_TYPES:
                yield f"{path}.{key}", layer, codes.data, scales.data


def differences(model, twin):
    """A line for each tensor of the float twin that the quantized model does not hold."""
    held = model.state_dict()
    coded = {id(entry[1]): {} for entry in quantized_weights(model)}
    for name, layer, codes, scales in quantized_weights(model):
        coded[id(layer)][name.rpartition(".")[2]] = codes, scales
    # A layer that is used twice has two names.
    layers = dict(model.named_modules(remove_duplicate=False))
    for name, expected in twin.state_dict().items():
        path, _, key = name.rpartition(".")
        layer = layers.get(path)
        if parts := coded.get(id(layer), {}).get(key):
            fault = _quantized_fault(*parts, layer, key, expected)
        else:
            fault = _float_fault(held.get(name), expected)
        if fault:
            yield f"{name}: {fault}"


def _quantized_fault(codes, scales, layer, key, expected):
    if _unwritten(codes):
        return None if _unwritten(expected) else "its codes were never loaded"
    if _unwritten(scales):
        return f"no scales were loaded, so floats were cast to {codes.dtype}"
    bits = 8 if 4 * codes.shape[-1] == expected.shape[-1] else 4
    block = getattr(layer, "weight_block_size", None)
    values = _decode(codes, scales, block, bits, getattr(layer, f"{key}_zero_point", None))
    if (divisors := getattr(layer, f"{key}_global_scale", None)) is not None:
        # As vLLM has it: the largest of a fused layer's, and each expert's first.
        kept = divisors.max() if key == "weight" else divisors.view(len(values), -1, 1)[:, :1]
        values = values / kept
    if values.shape != expected.shape:
        return f"its shape is {list(values.shape)}, not {list(expected.shape)}"
    if torch.allclose(values, expected.float(), **_NEAR):
        return None
    return "a part was never loaded" if values.isnan().any() else "it decodes to other values"


def _float_fault(held, expected):
    if held is None:
        return None if _unwritten(expected) else "the quantized model has no such parameter"
    if held.shape != expected.shape:
        return f"its shape is {list(held.shape)}, not {list(expected.shape)}"
    held, expected = held.float(), expected.float()
    if torch.equal(held, expected) or torch.allclose(held, expected, 0, 0, equal_nan=True):
        return None
    if (held.isnan() & ~expected.isnan()).any():
        return "it was never loaded" if _unwritten(held) else "a part was never loaded"
    if held.abs().max() > 50 * expected.abs().max():
        return "codes were taken as floats"
    return "it holds other values"


def _unwritten(tensor):
    if tensor.numel() == 0:
        return False
    if tensor.is_floating_point():
        return bool(tensor.flatten()[0].float().isnan() and tensor.float().isnan().all())
    return bool((tensor == (-1 if tensor.is_signed() else 255)).all())


def _decode(codes, scales, block, bits, zero_points):
    """`bits` are those of the integers that words hold."""
    if codes.dtype == torch.int32:
        values = _integers(codes, bits)
        if zero_points is not None:
            shifts = _integers(zero_points.data.mT, bits).mT
            values -= shifts.repeat_interleave(values.shape[-1] // shifts.shape[-1], -1)
    elif codes.dtype == torch.uint8:
        values = _E2M1[_nibbles(codes).int()]
    else:
        values = codes.float()
    if scales.dtype == torch.uint8:
        scales, block = scales.view(torch.float8_e8m0fnu), (1, 32)
    if scales.ndim < values.ndim:
        scales = scales.unsqueeze(-1)
    rows, columns = values.shape[-2:]
    height, width = block or (rows // scales.shape[-2], columns // scales.shape[-1])
    scales = scales.float().repeat_interleave(height, -2)[..., :rows, :]
    return values * scales.repeat_interleave(width, -1)[..., :columns]


def _integers(words, bits):
    packed = words.flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return (_nibbles(packed) if bits == 4 else packed) - 2.0 ** (bits - 1)


def _nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
