"""What a plan says in words."""

import math
from collections import Counter
from collections.abc import Iterator

from lowcast._models import roles
from lowcast.checkpoint._layers import PlannedModel
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._selection import (
    EMBEDDING,
    NOT_A_MATRIX,
    UNKNOWN,
    VECTOR,
    Reason,
    Selection,
)
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import FLOAT_DTYPES
from lowcast.checkpoint._tensor_parallel import attention_heads

# A plan that quantizes less of the linear weights says so first.
EXPECTED_SHARE = 0.9

_NOT_COUNTED = (EMBEDDING.text, VECTOR.text, NOT_A_MATRIX.text, roles.HEAD.reason)
_CAUSES_NAMED = 3
_LAYERS_NAMED = 8


def quantized_share(selection: Selection) -> tuple[float, list[str]]:
    """The share of the linear weights that is quantized, and a note if that is low."""
    quantized, causes = 0, Counter[str]()
    examples: dict[str, str] = {}
    for tensor in selection.tensors:
        reason = selection.reasons.get(tensor.name)
        if reason is None:
            quantized += math.prod(tensor.shape)
        elif tensor.dtype in FLOAT_DTYPES and _is_linear(tensor.name, reason):
            cause = reason.text + (f"; try {reason.remedy}" if reason.remedy else "")
            causes[cause] += math.prod(tensor.shape)
            examples.setdefault(cause, tensor.name.removesuffix(roles.WEIGHT))
    total = quantized + causes.total()
    if quantized >= EXPECTED_SHARE * total:
        return quantized / total, []
    why = [
        f"{count / total:.0%}, such as {examples[cause]} ({cause})"
        for cause, count in causes.most_common(_CAUSES_NAMED)
        if count > total / 200
    ]
    note = f"Only {100 * quantized // total}% of the linear weights are quantized."
    return quantized / total, [f"{note} In float: {'; '.join(why)}."]


def _is_linear(name: str, reason: Reason) -> bool:
    # Other parameters, such as a state space's, can be matrices too.
    return reason.text not in _NOT_COUNTED and (reason != UNKNOWN or "weight" in name)


def of_quantizing(source: Source, options: Options, model: PlannedModel) -> Iterator[str]:
    if attention_heads(source) is None:
        yield "The config has no count of heads, which a tensor-parallel size must also divide."
    if source.quantization:
        yield (
            f"The source is already quantized ({source.quantization}). "
            "Errors are measured against its decoded weights."
        )
    yield from of_dropped_tensors(source)
    if calibration := options.calibration:
        yield (
            f"Input scales are from {calibration.model}, by {calibration.method} "
            f"over {calibration.tokens:,} tokens."
        )
        per_token = [layer.module for layer in model.layers if layer.input_scales is None]
        dense = [module for module in per_token if not roles.ROUTED_EXPERT.match(module)]
        if len(dense) < len(per_token):
            yield "Routed experts scale their inputs per token."
        drafts = roles.draft_blocks(source.setting("num_hidden_layers"))
        if dense := [module for module in dense if not drafts.pattern.match(module)]:
            dense.sort(key=roles.natural_order)
            more = len(dense) - _LAYERS_NAMED
            yield (
                "One scale would ruin these layers' inputs, so they keep a scale per token: "
                + ", ".join(dense[:_LAYERS_NAMED])
                + (f" and {more:,} more (--json lists all)." if more > 0 else ".")
            )


def of_dropped_tensors(source: Source) -> Iterator[str]:
    if names := source.dropped_tensors:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        yield f"The source's activation scales are dropped: {names[0]}{more}."
