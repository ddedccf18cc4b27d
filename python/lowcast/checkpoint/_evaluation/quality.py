"""How close one model's outputs are to its source's."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lowcast.checkpoint._streamed import Array


@dataclass(frozen=True)
class Quality:
    """The measures of one model. Those that do not apply to it are None.

    A standard error treats each input as one sample, so it takes two inputs or more.
    """

    tokens: int
    nan_tokens: int = 0
    """Those at which an output is NaN or infinite. If there are any, the measures are NaN."""
    source_nan_tokens: int = 0
    """Those of them at which the source's own output is."""
    kl: float | None = None
    """The mean KL divergence from the source's next-token distribution, in nats."""
    kl_error: float | None = None
    """The standard error of ``kl``."""
    kl_p99: float | None = None
    """The divergence that 99% of the tokens stay within."""
    top1: float | None = None
    """The share of the tokens, from 0 to 1, at which both models favour the same next token."""
    perplexity: float | None = None
    source_perplexity: float | None = None
    cosine: float | None = None
    """For an encoder, the mean cosine between a token's output and the source's."""
    cosine_error: float | None = None
    """The standard error of ``cosine``."""
    cosine_p1: float | None = None
    """The cosine that 99% of the tokens reach."""
    block_errors: tuple[float, ...] = ()
    """After each block, the mean of a token's error over the length of its hidden state."""

    @property
    def divergence(self) -> float:
        """``kl``, or for a model with no language head ``1 - cosine``."""
        return 1 - (self.cosine or 0.0) if self.kl is None else self.kl

    @property
    def divergence_error(self) -> float | None:
        return self.cosine_error if self.kl is None else self.kl_error

    def to_dict(self) -> dict[str, Any]:
        """Ready for strict JSON: NaN and infinity become None."""
        fields = {name: _strict(value) for name, value in asdict(self).items()}
        return fields | {"block_errors": [_strict(error) for error in self.block_errors]}


class Predictions(NamedTuple):
    """A model against its source, at each position. A loss is minus a token's log probability."""

    kl: Array
    agrees: Array
    # These two leave out the positions that have no token to predict.
    loss: Array
    source_loss: Array


def of_predictions(predictions: Predictions, lengths: Sequence[int]) -> Quality:
    """`lengths` are those of the inputs, in the order of the positions."""
    kl, agrees, loss, source_loss = predictions
    nan_tokens = int(np.count_nonzero(~np.isfinite(kl)))
    mean, error, p99 = _summary(kl, lengths, 99)
    return Quality(
        tokens=len(kl),
        nan_tokens=nan_tokens,
        kl=mean,
        kl_error=error,
        kl_p99=p99,
        top1=math.nan if nan_tokens else float(agrees.mean(dtype=np.float64)),
        perplexity=math.nan if nan_tokens else _perplexity(loss),
        source_perplexity=_perplexity(source_loss),
    )


def with_cosines(quality: Quality, cosines: Array, lengths: Sequence[int]) -> Quality:
    mean, error, p1 = _summary(cosines, lengths, 1)
    nan_tokens = max(quality.nan_tokens, int(np.count_nonzero(~np.isfinite(cosines))))
    return replace(quality, nan_tokens=nan_tokens, cosine=mean, cosine_error=error, cosine_p1=p1)


def _summary(
    values: Array, lengths: Sequence[int], percentile: int
) -> tuple[float, float | None, float]:
    """The mean, its standard error and a percentile."""
    if not np.isfinite(values).all():
        return math.nan, math.nan, math.nan
    mean, count = float(values.mean(dtype=np.float64)), len(lengths)
    # The tokens of one input rise and fall together, so it is the inputs' sums that vary freely.
    starts = np.cumsum([0, *lengths[:-1]])
    excess = np.add.reduceat(values, starts, dtype=np.float64) - mean * np.array(lengths)
    # An input pulls the mean its way by its share of the tokens, which hides as much of its excess.
    others = 1 - np.array(lengths) / len(values)
    error = math.sqrt(excess @ (excess / others)) / len(values) if count > 1 else None
    return mean, error, float(np.percentile(values, percentile))


def _perplexity(losses: Array) -> float | None:
    with np.errstate(over="ignore"):
        return float(np.exp(losses.mean(dtype=np.float64))) if len(losses) else None


def _strict(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value
