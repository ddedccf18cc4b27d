"""Loads a checkpoint in transformers as a user would, and compares it with a float model."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

import torch

import tiny_models

# Of the outputs, in dB. Where the rounding of activations costs more, they are left in float.
_NEAR = 25
# A model that is unpacked as it loads has no use for these.
_OF_ACTIVATIONS = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale")


class Verdict(NamedTuple):
    outcome: str
    detail: str = ""


@dataclass
class Reference:
    """A float checkpoint, as transformers loads it."""

    model: torch.nn.Module
    faults: set
    inputs: dict | None
    outputs: torch.Tensor | None


def load(model_class, folder, **options):
    """The model, and the tensors that transformers missed, did not expect or could not fit."""
    model, info = model_class.from_pretrained(folder, output_loading_info=True, **options)
    return model, {f"{kind} {key}" for kind, keys in info.items() for key in keys}


def reference(model_class, folder, inputs, **options):
    model, faults = load(model_class, folder, **options)
    return Reference(model, faults, inputs, inputs and tiny_models.outputs(model, inputs))


def generates(model, inputs):
    with contextlib.suppress(Exception):
        return tiny_models.generated(model, inputs) is not None
    return False


def judge(folder, expected, *, generate, direct=False, **options):
    """`expected` is the dequantized checkpoint. `generate` says whether the float model can.

    With `direct`, the first call is of `forward` itself, as sentence-transformers makes it.
    """
    inputs = expected.inputs
    try:
        model, faults = load(type(expected.model), folder, **options)
        if inputs is None:
            if hasattr(model, "ct_decompress_hook"):
                model.hf_quantizer.compressor.decompress_model(model)
        elif generate:
            tiny_models.generated(model, inputs)
        elif direct:
            tiny_models.outputs(model, inputs, model.forward)
        outputs = inputs and tiny_models.outputs(model, inputs)
    except Exception as error:
        return Verdict("raises", f"{type(error).__name__}: {error}".partition("\n")[0][:200])

    faults -= expected.faults
    if not any(hasattr(module, "quantization_scheme") for module in model.modules()):
        faults = {fault for fault in faults if not fault.endswith(_OF_ACTIVATIONS)}
    if faults:
        return Verdict("wrong", min(faults))
    if name := first_difference(expected.model, model, 40):
        return Verdict("wrong", f"{name} differs")
    if inputs is None:
        return Verdict("untried", "no input was found for it")
    if not outputs.isfinite().all():
        return Verdict("wrong", "its outputs are not finite")
    if sqnr_db(expected.outputs, outputs) < _NEAR:
        for module in model.modules():
            module.quantization_enabled = False
        if (found := sqnr_db(expected.outputs, tiny_models.outputs(model, inputs))) < _NEAR:
            return Verdict("wrong", f"its outputs have an SQNR of {found:.0f} dB")
    return Verdict("right")


def first_difference(expected, model, least_db):
    """A parameter that both have, and that is not as near as that. Only logits show the others."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, wanted in expected.named_parameters():
        found = parameters.get(name, wanted)
        if found.shape != wanted.shape or found.is_meta:
            return name
        is_same = found.dtype == wanted.dtype and torch.equal(found, wanted)
        if not is_same and not sqnr_db(wanted, found) > least_db:
            return name
    return None


def sqnr_db(exact, near):
    exact, near = exact.detach().float(), near.detach().float()
    noise = (exact - near).square().sum()
    return float("inf") if noise == 0 else float(10 * (exact.square().sum() / noise).log10())
