"""Small models to quantize in memory, and measures of what comes of them."""

import copy

import torch
import transformers
from torch import nn

import lowcast.torch as lt
from text_models import FAMILIES

TOKENS = torch.arange(4, 64).view(3, 20)


def mlp(width=48):
    return nn.Sequential(nn.Linear(width, 40), nn.GELU(), nn.Linear(40, 9, bias=False))


def tiny(family, dtype=torch.float32, **changes):
    name, settings = FAMILIES[family]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(settings | changes))).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.05)
        parameter.data = parameter.data.to(dtype)  # As a loader does, it leaves the buffers.
    return model


def output_of(model):
    targets = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(TOKENS, **targets)[0]


def error_of(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def quantized_names(model):
    kinds = lt.W8A8Linear | lt.PackedLinear
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]
