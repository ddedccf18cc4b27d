"""How far one model's hidden states and logits are from another's, token by token."""

import torch
from torch import Tensor
from torch.nn import functional

from lowcast.checkpoint._evaluation.quality import Predictions
from lowcast.checkpoint._forward.outputs import NO_TARGET
from lowcast.checkpoint._streamed import Array

# The logits that are worked on at once, which stay in the cache.
_CHUNK_ELEMENTS = 1 << 18
# A smaller probability counts as 0, since q / p might overflow.
_NEGLIGIBLE = 1e-30


def relative_error(source: Tensor, other: Tensor) -> float:
    """The mean of each token's, since a few states are so large that they would decide a sum."""
    length = source.float().norm(dim=-1).clamp_(min=torch.finfo(torch.float32).tiny)
    return float(((other - source).float().norm(dim=-1) / length).mean())


def cosines(source: Tensor, other: Tensor) -> Array:
    """In float64, as all that matters may be in the sixth digit."""
    return _flat(functional.cosine_similarity(source.cpu().double(), other.cpu().double(), dim=-1))


def count_faulty(values: Tensor) -> int:
    """The rows that hold NaN or Inf. A logit of -inf is no fault, as it rules a token out."""
    return int(values.amax(-1).isfinite().logical_not_().sum())


def compare_logits(source: Tensor, other: Tensor, targets: Tensor) -> Predictions:
    """Both are `[tokens, vocabulary]`."""
    step = max(_CHUNK_ELEMENTS // source.shape[1], 1)
    chunks = map(_compare_chunk, source.split(step), other.split(step), targets.split(step))
    return Predictions(*(_flat(torch.cat(parts)) for parts in zip(*chunks, strict=True)))


def _compare_chunk(source: Tensor, other: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    log_p, log_q = source.float().log_softmax(-1), other.float().log_softmax(-1)
    p, gap = log_p.exp(), log_p - log_q
    # Each term is p * gap + q - p. The last two sum to 0 over the vocabulary, and cancel the
    # rounding of the logarithms, which would drown a small divergence.
    terms = torch.where(p < _NEGLIGIBLE, log_q.exp(), (-gap).expm1_().add_(gap).mul_(p))
    rows = torch.nonzero(targets != NO_TARGET)[:, 0]
    losses = (-each[rows, targets[rows]] for each in (log_q, log_p))
    return terms.sum(-1).clamp_(min=0), source.argmax(-1) == other.argmax(-1), *losses


def _flat(values: Tensor) -> Array:
    flat: Array = values.flatten().cpu().numpy()
    return flat
