"""Keeps the padding of a batch out of calibration."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_INPUTS = ("input_ids", "inputs_embeds", "input_values", "input_features")
_BESIDE_INPUTS = ("attention_mask", "token_type_ids", "position_ids")
_TARGETS = ("labels", "decoder_input_ids", "decoder_inputs_embeds", "decoder_attention_mask")
_FOR_THE_LOSS = ("labels", "start_positions", "end_positions")
_PADDING_LABEL = -100


def unpadded(batch: Mapping[str, Any], *, has_decoder: bool) -> list[dict[str, Any]] | None:
    """Each sequence of a transformers model's padded batch, as a batch of its own with no padding.

    A mask cannot do this job where a model routes, pools or reorders its tokens. The result is None
    if the batch has no padding, or holds something that may not be one for each sequence.
    """
    given = {
        name: value
        for name, value in batch.items()
        if value is not None and (has_decoder or name not in _FOR_THE_LOSS)
    }
    options = {name: x for name, x in given.items() if isinstance(x, bool | int | float | str)}
    tensors = {name: x for name, x in given.items() if name not in options}
    if not all(
        name in (*_INPUTS, *_BESIDE_INPUTS, *_TARGETS) and isinstance(x, Tensor) and x.ndim >= 2
        for name, x in tensors.items()
    ):
        return None
    source, target = real_tokens(tensors.get("attention_mask")), _real_targets(tensors)
    # Whisper's features lie along their last axis, and its encoder always takes them whole.
    shapes = [x.shape[:2] for name, x in tensors.items() if name in _INPUTS]
    if source is not None and source.shape not in shapes:
        source = None
    counts = set(map(len, tensors.values()))
    if (source is None and target is None) or len(counts) != 1:
        return None

    def cut(name: str, row: int) -> Tensor:
        x, mask = tensors[name], target if name in _TARGETS else source
        if mask is None or x.shape[:2] != mask.shape:
            return x[row][None]
        return x[row, mask[row].to(x.device)][None]

    sequences = ({name: cut(name, row) for name in tensors} for row in range(counts.pop()))
    return [each | options for each in sequences if all(x.numel() for x in each.values())]


def real_tokens(mask: object) -> Tensor | None:
    """True for each token that is not padding; None if `mask` marks no token as padding."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or mask.all():
        return None
    # Floats that are added to the attention scores are 0 for real tokens, and never positive.
    if mask.is_floating_point() and mask.max() <= 0:
        return None
    return mask != 0


def rows_of(x: Tensor, real: Tensor | None) -> Tensor:
    """A layer's input as a matrix, without the padding if it has a row for each token."""
    if x.is_nested:
        return torch.cat([rows_of(part, None) for part in x.unbind()])
    rows = x.flatten(0, -2) if x.ndim > 1 else x[None]
    if real is not None and x.shape[:-1] in (real.shape, (real.numel(),)):
        return rows[real.flatten().to(x.device)]
    return rows


def _real_targets(tensors: Mapping[str, Tensor]) -> Tensor | None:
    if "decoder_attention_mask" in tensors or "labels" not in tensors:
        return real_tokens(tensors.get("decoder_attention_mask"))
    # Labels that are ignored before the last real one stand for a prompt, not for padding.
    return real_tokens((tensors["labels"] != _PADDING_LABEL).flip(1).cumsum(1).flip(1))
