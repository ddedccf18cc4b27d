"""What a plan says in words."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from lowcast._models import roles
from lowcast.checkpoint._chooser import EMBEDDING, NOT_A_MATRIX, UNKNOWN, VECTOR, Reason
from lowcast.checkpoint._layers import PlannedModel
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._repacking.notes import of_repacking
from lowcast.checkpoint._report import HeldOut, Layer
from lowcast.checkpoint._selection import Selection
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import FLOAT_DTYPES
from lowcast.checkpoint._tensor_parallel import attention_heads

# A plan that quantizes less of the linear weights says so first.
EXPECTED_SHARE = 0.9

_NOT_COUNTED = (EMBEDDING.text, VECTOR.text, NOT_A_MATRIX.text, roles.HEAD.reason)
_CAUSES_NAMED = 3
_LAYERS_NAMED = 8

RESCALED = (
    "Its norms and layers are rescaled against each other, so an adapter (LoRA) that was made for "
    "the original does not fit it. With --no-rescale, it would."
)


def quantized_share(selection: Selection) -> tuple[float, str | None]:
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
        return quantized / total, None
    why = [
        f"{count / total:.0%}, such as {examples[cause]} ({cause})"
        for cause, count in causes.most_common(_CAUSES_NAMED)
        if count > total / 200
    ]
    note = f"Only {100 * quantized // total}% of the linear weights are quantized."
    return quantized / total, f"{note} In float: {'; '.join(why)}."


def _is_linear(name: str, reason: Reason) -> bool:
    # Other parameters, such as a state space's, can be matrices too.
    return reason.text not in _NOT_COUNTED and (reason != UNKNOWN or "weight" in name)


def of_quantizing(
    source: Source, options: Options, selection: Selection, model: PlannedModel
) -> Iterator[str]:
    if attention_heads(source) is None:
        yield "The config has no count of heads, which a tensor-parallel size must also divide."
    yield from of_repacking(source, model.layers)
    yield from of_dropped_tensors(source)
    if calibration := options.calibration:
        yield (
            f"Input scales are from {calibration.model}, by {calibration.method} "
            f"over {calibration.tokens:,} tokens."
        )
    yield from _of_choices(options, selection)
    schemes = selection.schemes
    if per_token := [
        each.module for each in model.layers if each.scheme != schemes[each.weight.name]
    ]:
        dense = [module for module in per_token if not roles.ROUTED_EXPERT.match(module)]
        if len(dense) < len(per_token):
            yield "Routed experts scale their inputs per token."
        drafts = roles.draft_blocks(source.setting("num_hidden_layers"))
        if dense := [module for module in dense if not drafts.pattern.match(module)]:
            yield (
                "One scale would ruin these layers' inputs, so they keep a scale per token: "
                + _named(dense)
            )
    rounded = (layer.scheme for layer in model.layers if not layer.repacking)
    if any(scheme.bits == 4 for scheme in rounded) and options.data is None:
        yield "At 4 bits, --data with some text gives a much better model, of the same size."


def _of_choices(options: Options, selection: Selection) -> Iterator[str]:
    choices = selection.choices.values()
    yield from dict.fromkeys(choice.why for choice in choices if choice.why)
    used = {choice.rule for choice in choices}
    for rule in options.layers:
        if rule not in used:
            yield (
                f"--layers {rule.pattern}={rule.scheme.name} has no effect: what it matches stays "
                "in float, or goes to an earlier rule."
            )


def of_fitting(layers: Sequence[Layer]) -> Iterator[str]:
    most = max(layer.tokens or 0 for layer in layers)
    outside, unreached, scarce = [], [], []
    for layer in (layer for layer in layers if not layer.repacked):
        if layer.tokens is None:
            outside.append(layer.name)
        elif layer.tokens == 0:
            unreached.append(layer.name)
        elif layer.tokens < min(layer.shape[1], most) or not layer.fitted:
            scarce.append(layer.name)
    if outside:
        yield _listed("In no block, or shared by several, {} got plain rounding", outside)
    if unreached:
        yield _listed("No token reached {}, rounded as without data", unreached)
    if scarce:
        yield _listed("Few tokens reached {}, so more data would help there", scarce)
    if not all(layer.repacked for layer in layers):
        yield "Fitting moves the weights on purpose, so their SQNR does not judge this model."


def held_out_figures(held_out: HeldOut) -> list[tuple[str, str, str]]:
    """Each measure's name, the result's figure and that of plain rounding."""
    measures = (
        ("KL divergence", "#.3g", held_out.kl, held_out.plain_kl),
        ("Top-token agreement", ".1%", held_out.top1, held_out.plain_top1),
        ("Cosine of the outputs", ".5f", held_out.cosine, held_out.plain_cosine),
    )
    return [
        (name, format(own, style), format(plain, style))
        for name, style, own, plain in measures
        if own is not None and plain is not None
    ]


def of_held_out(held_out: HeldOut) -> Iterator[str]:
    """What a reader of its figures must know."""
    if held_out.is_worse:
        yield "On this text the result is WORSE than plain rounding of the weights."
    if held_out.is_unseen:
        yield (
            "The held-out text is from the same data. If that has one narrow topic, these figures "
            "say nothing of other topics."
        )
    else:
        yield (
            "The data repeats itself, so no text could be held out. These figures are from text "
            "that was fitted on, and other text may fare worse."
        )


def _listed(sentence: str, modules: Sequence[str]) -> str:
    """A routed expert is counted and named once for all of its layers."""
    experts = {name.rpartition(".")[0] for name in modules if roles.ROUTED_EXPERT.match(name)}
    others = [name for name in modules if not roles.ROUTED_EXPERT.match(name)]
    counts = [
        f"{len(names):,} {noun}{'' if len(names) == 1 else 's'}"
        for noun, names in (("expert", experts), ("layer", others))
        if names
    ]
    return f"{sentence.format(' and '.join(counts))}: {_named([*experts, *others])}"


def _named(modules: Iterable[str]) -> str:
    names = sorted(modules, key=roles.natural_order)
    more = len(names) - _LAYERS_NAMED
    ending = f" and {more:,} more (--json lists all)." if more > 0 else "."
    return ", ".join(names[:_LAYERS_NAMED]) + ending


def of_dropped_tensors(source: Source) -> Iterator[str]:
    if names := source.dropped_tensors:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        yield f"The source's activation scales are dropped: {names[0]}{more}."
