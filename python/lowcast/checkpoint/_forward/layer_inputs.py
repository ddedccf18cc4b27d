"""Counts the values that go into each Linear layer of a model."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from lowcast import Calibrator
from lowcast._arrays import Array
from lowcast._torch_base.linear import is_linear
from lowcast._torch_base.observe import observe_inputs


def count_inputs(
    model: Any,
    windows: Iterable[Array],
    new_calibrator: Callable[[], Calibrator],
    advance: Callable[[int], object],
) -> dict[str, Calibrator]:
    """Runs the model, and returns a calibrator for each Linear layer, by its loaded name."""
    layers = {name: module for name, module in model.named_modules() if is_linear(module)}
    calibrators = {name: new_calibrator() for name in layers}

    def batches() -> Iterator[dict[str, Any]]:
        for window in windows:
            tokens = torch.from_numpy(window).long()[None].to(model.device)
            target = {"labels": tokens} if model.config.is_encoder_decoder else {}
            yield {"input_ids": tokens, **target}
            advance(len(window))

    observe_inputs(
        model, layers, batches(), lambda name, rows: calibrators[name].update(rows.cpu())
    )
    return calibrators
