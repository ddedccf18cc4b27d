"""A tiny random model of any type that transformers has, and an input that it takes."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

from tiny_configs import tiny_settings
from tiny_inputs import candidate_inputs
from tiny_overrides import ARGUMENTS

# A type is built with the first of these heads that it has: the one that people publish.
_HEADS = (
    *("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM"),
    *("TEXT_TO_WAVEFORM", "MASKED_LM", "CAUSAL_LM", "CTC", "IMAGE_CLASSIFICATION"),
    *("AUDIO_CLASSIFICATION", "OBJECT_DETECTION", "DEPTH_ESTIMATION", "VIDEO_CLASSIFICATION"),
)
_MAPPINGS = [
    *(getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in _HEADS),
    modeling_auto.MODEL_MAPPING_NAMES,
    *(v for k, v in vars(modeling_auto).items() if k.endswith("MAPPING_NAMES") and "FOR" in k),
]
_MOST_PARAMETERS = 25_000_000


def model_types():
    return sorted({name for mapping in _MAPPINGS for name in mapping})


def published_class(model_type):
    names = next(mapping[model_type] for mapping in _MAPPINGS if model_type in mapping)
    return getattr(transformers, names if isinstance(names, str) else names[0])


def build(model_type, model_class=None, **changes):
    """Returns the model in bfloat16, and its input, which is None if no input was found."""
    model_class = model_class or published_class(model_type)
    config_class = transformers.CONFIG_MAPPING[model_type]
    unrunnable, errors = None, []
    defaults = config_class(**copy.deepcopy(ARGUMENTS.get(model_type, {}))).to_dict()
    for settings in tiny_settings(defaults):
        try:
            model = _instance(model_class, config_class.from_dict(settings | changes))
        except Exception as error:
            errors.append(error)
            continue
        for inputs in candidate_inputs(model):
            try:
                result = outputs(model, inputs)
                if result.isfinite().all() and result.any():
                    return model, inputs
            except Exception as error:
                errors.append(error)
        unrunnable = unrunnable or model
    if unrunnable is None:
        raise errors[0]
    return unrunnable, None


@torch.no_grad()
def outputs(model, inputs, call=None):
    """The logits, or else the first float tensor that the model gives."""
    torch.manual_seed(0)  # Some models draw masks or noise.
    result = (call or model)(**inputs)
    values = [result] if torch.is_tensor(result) else result
    if hasattr(values, "values"):
        values = [values.get("logits"), *values.values()]
    values = [*values, *(x[-1] for x in values if isinstance(x, list | tuple) and x)]
    found = next(x for x in values if torch.is_tensor(x) and x.is_floating_point() and x.ndim)
    # Tokens that a model rules out get the least number, which would drown all else.
    return found.float().masked_fill(found < -1e30, 0)


@torch.no_grad()
def generated(model, inputs):
    torch.manual_seed(0)
    prompt = {key: x for key, x in inputs.items() if key != "decoder_input_ids"}
    start = {"decoder_start_token_id": 3} if model.config.is_encoder_decoder else {}
    return model.generate(**prompt, **start, max_new_tokens=2, do_sample=False)


def _instance(model_class, config):
    with torch.device("meta"):
        parameters = dict(model_class(config).named_parameters())
    if (size := sum(x.numel() for x in parameters.values())) > _MOST_PARAMETERS:
        name, largest = max(parameters.items(), key=lambda item: item[1].numel())
        raise ValueError(f"it keeps {size:,} parameters, with {name} of {list(largest.shape)}")
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.bfloat16).eval()
    # Work out again in float32, as loading does, the tables that are not saved.
    for module in model.modules():
        module._is_hf_initialized = not module._non_persistent_buffers_set
    model.initialize_weights()
    with torch.no_grad():
        # A zero would hide what it multiplies, and a constant matrix where it was loaded.
        for name, parameter in model.named_parameters():
            is_flat = parameter.ndim > 1 and (parameter.flatten().diff() == 0).all()
            is_odd = not parameter.any() or not parameter.isfinite().all()
            if parameter.is_floating_point() and (name.endswith(".bias") or is_flat or is_odd):
                parameter.normal_(std=0.02)
                if parameter.numel() == 1:  # Below 0, a final ReLU could blank the output.
                    parameter.abs_()
        for name, buffer in model.named_buffers():
            if name.endswith("tid2eid"):  # The experts of each token, all 0 until trained.
                buffer.copy_(torch.arange(buffer.shape[-1]))
    return model
