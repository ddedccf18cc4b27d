"""The calibrator beside PyTorch's observer, and W8A8 layers beside float32 and torch.ao."""

import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.ao.quantization import HistogramObserver, quantize_dynamic
from transformers import BertConfig, BertModel

import lowcast
import lowcast.torch
from data import activations, as_tensor, label
from limit import Limits
from timing import Result, medians, race

_WIDTH = 4096
_TOKENS = 128


def calibrator(_: Limits) -> Iterator[Result]:
    normal = activations((4096, 4096), "float32")
    for kind, x in (("normal", normal), ("half zeros", np.maximum(normal, 0))):
        ours, theirs = lowcast.Calibrator(), HistogramObserver()
        yield race(
            f"Calibrator.update, {label(x)}, {kind}",
            partial(ours.update, x),
            "HistogramObserver",
            partial(theirs, as_tensor(x)),
        )
        assert (ours.min, ours.max) == (theirs.min_val.item(), theirs.max_val.item())


def w8a8(_: Limits) -> Iterator[Result]:
    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.Linear(_WIDTH, _WIDTH))
    x = as_tensor(activations((_TOKENS, _WIDTH), "float32"))
    work = f"W8A8 layer, {_WIDTH}x{_WIDTH}"
    yield from _race_model(f"{work}, {_TOKENS} tokens", layer, x)
    yield from _race_model(f"{work}, 1 token", layer, x[:1])

    # The default configuration is BERT-base. Its speed does not depend on its weights.
    config = BertConfig()
    tokens = torch.randint(config.vocab_size, (1, _TOKENS))
    bert: Any = BertModel(config)
    yield from _race_model(f"W8A8 BERT-base, {_TOKENS} tokens", bert.eval(), tokens)


def _race_model(work: str, model: Any, x: Any) -> Iterator[Result]:
    ours = {
        "per token": lowcast.torch.quantize_model(model),
        "static": lowcast.torch.quantize_model(model, [x], method="ifmr"),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch.ao.quantization is deprecated.
        theirs = quantize_dynamic(model, {torch.nn.Linear})

    with torch.no_grad():
        exact = model(x)[0]
        for quantized in ours.values():
            assert (quantized(x)[0] - exact).norm() < 0.1 * exact.norm()
        contenders = (partial(each, x) for each in (model, theirs, *ours.values()))
        float_seconds, dynamic_seconds, *our_seconds = medians(*contenders)
    for name, seconds in zip(ours, our_seconds, strict=True):
        yield Result(f"{work}, {name}", "float32", seconds, float_seconds)
        yield Result(f"{work}, {name}", "quantize_dynamic", seconds, dynamic_seconds)
