"""The verdict on a request: loads the float twin, then the quantized model, and compares them."""

import json
import os
import tempfile
import traceback
from pathlib import Path

from vllm.model_executor.models import ModelRegistry

import vllm_activations
import vllm_weights
from vllm_loading import configure, load
from vllm_serving import verdict


def architectures():
    return sorted(ModelRegistry.get_supported_archs())


def judge(request, inputs_of, options_for=lambda folder: {}, finish=lambda model: ()):
    """`finish(model)` does what a loader does to its scales after loading, and yields faults."""
    ranks, dtype = request.get("tensor_parallel", 1), request.get("dtype") or "auto"
    # vLLM caches what it reads by path, and a caller may write another model to the same folder.
    with tempfile.TemporaryDirectory() as links:
        quantized, twin = Path(links, "quantized"), Path(links, "float")
        quantized.symlink_to(Path(request["quantized"]).resolve(strict=True))
        twin.symlink_to(Path(request["float"]).resolve(strict=True))
        for rank in sorted({0, ranks - 1}):
            place = f"rank {rank} of {ranks}: " if ranks > 1 else ""
            try:
                config = configure(twin, dtype, ranks)
                expected = load(config, rank)
            except Exception as error:
                return verdict("unsupported", place + _why_no_float(twin, error))
            if name := vllm_weights.unloaded_layer(expected):
                return verdict("unsupported", f"{place}float model: {name} is never loaded")
            try:
                model = load(configure(quantized, dtype, ranks, **options_for(quantized)), rank)
            except Exception as error:
                return verdict("raises", place + _describe(error))
            faults = [*finish(model), *vllm_weights.differences(model, expected)]
            if rank == 0:
                faults += vllm_activations.differences(model, quantized, inputs_of)
            if faults:
                more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
                return verdict("wrong", place + faults[0] + more)
    count = len(list(vllm_weights.quantized_weights(model)))
    return verdict("right", f"{count} quantized weights in {type(model).__name__}")


def _why_no_float(folder, error):
    names = json.loads((folder / "config.json").read_text()).get("architectures") or []
    if set(names).isdisjoint(architectures()):
        return f"no such architecture: {', '.join(names)} ({_describe(error)})"
    return f"float model: {_describe(error)}"


def _describe(error):
    if os.environ.get("VLLM_LOGGING_LEVEL") != "ERROR":
        traceback.print_exception(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {Path(frame.filename).name}, {frame.name}: {error}"
