"""Says what vLLM's loader makes of checkpoints, with no GPU. Run it with build/vllm/bin/python.

It prints {"version", "architectures"}, and then answers each line of stdin,
{"quantized": folder, "float": its dequantized twin, "tensor_parallel": 1, "dtype": "auto"}, with
{"verdict": "right", "raises", "wrong" or "unsupported", "detail": one line}.
Set VLLM_LOGGING_LEVEL=WARNING to see the tracebacks.
"""

import gc
from functools import partial

import vllm_serving
import vllm_settings


def inputs_of(layer):
    method = getattr(layer, "scheme", layer.quant_method)
    name = type(method).__name__.lower()
    if "mxfp" in name:
        return None
    if "a16" in name or getattr(method, "use_a16", False):
        return "float"
    scales = (getattr(layer, key, None) for key in ("input_scale", "w13_input_scale"))
    return "dynamic" if all(scale is None for scale in scales) else "static"


def main():
    answers = vllm_serving.take_stdout()
    vllm_settings.apply()
    import vllm

    import vllm_judging
    import vllm_stand_ins

    vllm_stand_ins.install()
    vllm_stand_ins.pretend_to_be_hopper()
    gc.freeze()
    greeting = {"version": vllm.__version__, "architectures": vllm_judging.architectures()}
    vllm_serving.serve(answers, greeting, partial(vllm_judging.judge, inputs_of=inputs_of))


if __name__ == "__main__":
    main()
