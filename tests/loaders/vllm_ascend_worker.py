"""Says what vllm-ascend makes of checkpoints, with no NPU. Run with build/vllm-ascend/bin/python.

The protocol is that of vllm_worker.py. It takes ModelSlim, fp8 and compressed-tensors checkpoints.
"""

import gc
from functools import partial
from importlib.metadata import version

import vllm_serving
import vllm_settings


def inputs_of(layer):
    name = type(layer.quant_method.quant_method).__name__.lower()
    if "mxfp" in name:
        return None
    if "a16" in name:
        return "float"
    return "static" if hasattr(layer, "input_scale") else "dynamic"


def options_for(folder):
    from vllm_ascend.quantization.utils import detect_quantization_method

    import vllm_ascend_stand_ins

    method = detect_quantization_method(str(folder))
    vllm_ascend_stand_ins.allow_float_codes(method != "compressed-tensors")
    return {"quantization": method}


def finish(model):
    yield from _finish_static(model)
    yield from _finish_int4(model)


def _finish_int4(model):
    """ModelSlim has two rows of int4 in one of bytes, and the NPU needs 8 times each row's sum."""
    import torch

    for name, layer in model.named_modules():
        for start in ("", "w13_", "w2_"):
            if (sums := getattr(layer, f"{start}scale_bias", None)) is None:
                continue
            weight, scale = (getattr(layer, start + key) for key in ("weight", "weight_scale"))
            weight.data = torch.stack([weight << 4 >> 4, weight >> 4], -2).flatten(-3, -2)
            if not torch.allclose(sums.sum(-1), 8 * (weight * scale).sum(-1), atol=1e-3):
                yield f"{name}: {start}scale_bias does not fit its codes and scales"


def _finish_static(model):
    """A static ModelSlim layer computes with `deq_scale` and `quant_bias` alone."""
    import torch

    for name, layer in model.named_modules():
        if not hasattr(layer, "deq_scale") or layer.quant_config.get_name() != "ascend":
            continue
        scale = layer.deq_scale.data
        if scale.dtype == torch.int64:
            scale = scale.int().view(torch.float32)
        layer.weight_scale.data = (scale / layer.input_scale.float()).unsqueeze(1)
        # The sum of a row's codes is known only where no other rank holds a part of the row.
        if layer.weight.shape[1] == layer.input_size:
            bias = 0 * scale if layer.bias is None else layer.bias.float() / scale
            shift = layer.input_offset.long() * layer.weight.sum(1)
            if ((layer.quant_bias + shift - bias).abs() > 1 + bias.abs() / 128).any():
                yield f"{name}: quant_bias does not fit its codes, bias and input offset"


def main():
    answers = vllm_serving.take_stdout()
    vllm_settings.apply()
    import vllm_ascend_stand_ins
    import vllm_judging
    import vllm_stand_ins

    vllm_stand_ins.install()
    vllm_ascend_stand_ins.install()
    gc.freeze()
    greeting = {"version": version("vllm-ascend"), "architectures": vllm_judging.architectures()}
    judge = partial(vllm_judging.judge, inputs_of=inputs_of, options_for=options_for, finish=finish)
    vllm_serving.serve(answers, greeting, judge)


if __name__ == "__main__":
    main()
