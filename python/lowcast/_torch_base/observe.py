"""Runs a PyTorch model over batches, and shows the input of some of its layers to an observer."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowcast._torch_base.padding import real_tokens, rows_of, unpadded


def observe_inputs(
    model: nn.Module,
    layers: Mapping[str, nn.Module],
    batches: Iterable[Any],
    observe: Callable[[str, Tensor], object],
) -> None:
    """Calls ``observe(name, rows)`` with each input of each layer, as a matrix that is not empty.

    A batch is a mapping of the model's keyword arguments, a tuple or list of its positional ones,
    or its one argument. A batch's padding is left out.
    """
    number = 0
    mask: Tensor | None = None

    def hook(name: str, _layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        rows = rows_of([*args, *kwargs.values()][0], mask)
        if rows.numel() == 0:
            return
        try:
            observe(name, rows)
        except ValueError as error:
            if rows.isfinite().all():
                raise
            raise ValueError(
                f"in calibration batch {number}, the input of {name or 'the model'} holds a NaN or "
                "an Inf"
            ) from error

    with ExitStack() as stack, _evaluating(model), torch.no_grad():
        for name, layer in layers.items():
            handle = layer.register_forward_pre_hook(partial(hook, name), with_kwargs=True)
            stack.callback(handle.remove)
        for batch in batches:
            number += 1
            for call, real in _calls(model, batch):
                mask = real
                call()
    if number == 0:
        raise ValueError("there are no calibration batches")


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout would change the activations, and batch norm the model."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _calls(model: nn.Module, batch: Any) -> Iterator[tuple[Callable[[], object], Tensor | None]]:
    """The calls that run a batch, each with the mask of its real tokens if it has padding."""
    if isinstance(batch, Mapping):
        named, call = batch, partial(model, **batch)
    else:
        values = batch if isinstance(batch, tuple | list) else [batch]
        named, call = _by_name(model, values), partial(model, *values)
    config = getattr(model, "config", None)
    has_decoder = getattr(config, "is_encoder_decoder", False)
    # Any other model may need its inputs at one length.
    is_of_transformers = hasattr(config, "model_type")
    if is_of_transformers and (sequences := unpadded(named, has_decoder=has_decoder)) is not None:
        yield from ((partial(model, **sequence), None) for sequence in sequences)
    else:
        # A decoder's tokens could have the shape of the encoder's mask by chance.
        yield call, None if has_decoder else real_tokens(named.get("attention_mask"))


def _by_name(model: nn.Module, values: Sequence[object]) -> dict[str, object]:
    """Positional arguments as keywords; empty if they have no names."""
    if len(values) < 2:  # One argument has no mask beside it.
        return {}
    parameters = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return dict(zip(names, values, strict=False)) if len(values) <= len(names) else {}
