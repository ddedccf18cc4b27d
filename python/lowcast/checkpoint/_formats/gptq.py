"""Reads the checkpoints of AutoGPTQ and GPTQModel."""

from collections.abc import Iterator, Mapping
from typing import Any

from lowcast._files.safetensors import Tensor
from lowcast._models.roles import WEIGHT
from lowcast.checkpoint._formats.qweights import QweightFormat, stated_integers
from lowcast.checkpoint._streamed import DecodedTensor
from lowcast.checkpoint._streamed.column_major import (
    GptqLessOne,
    GptqTensor,
    GptqWordsLessOne,
    Integers,
)
from lowcast.checkpoint._streamed.decoded import Extras

_WIDTHS = (2, 3, 4, 8)


class Gptq(QweightFormat):
    title = "GPTQ"
    quant_method = "gptq"
    side_file = "quantize_config.json"
    writes_zero_biases = True

    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[DecodedTensor]:
        layout = self._layout(source, settings)
        options = list(dict.fromkeys(self._options(source, settings)))
        weights: list[DecodedTensor] = []
        for module, parts in self.take_parts(source, tensors):
            groups = tensors.pop(f"{module}.g_idx", None)
            parts += [groups] if groups else []
            fitting = [each for each in options if _fits(parts, each)]
            if not fitting:
                raise self.misfit(parts, options)
            stated = fitting[0]._replace(
                symmetric=all(each.symmetric for each in fitting),
                is_reordered=any(each.is_reordered for each in fitting),
            )
            if groups is None and parts[1].shape[0] > 1 and stated.is_reordered:
                raise ValueError(f"{source}: desc_act is set, but '{module}.g_idx' is missing")
            extras = Extras(groups=groups, signed_scales=True)
            columns = _columns(parts, stated)
            weights.append(layout(module + WEIGHT, columns, parts, stated, extras))
        return weights

    def _layout(self, source: str, settings: Mapping[str, Any]) -> type[GptqTensor]:
        self.refuse_additions(source, settings)
        if settings.get("is_marlin_format"):
            raise self.refusal(source, "the checkpoint_format 'marlin'")
        name = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        if name not in ("gptq", "gptq_v2"):
            raise self.refusal(source, f"the checkpoint_format {name!r}")
        if name == "gptq_v2":
            return GptqTensor
        meta = settings.get("meta")
        writers = meta.get("quantizer") if isinstance(meta, dict) else None
        return GptqWordsLessOne if "gptqmodel" in str(writers).lower() else GptqLessOne

    def _options(self, source: str, settings: Mapping[str, Any]) -> Iterator[Integers]:
        """The model's, and each rule's. Shapes choose among them, as rules use a loader's names."""
        rules = settings.get("dynamic") or {}
        if not isinstance(rules, dict):
            raise self.refusal(source, f"the dynamic rules {rules!r}")
        for rule in ({}, *(rule for rule in rules.values() if isinstance(rule, dict))):
            own = {**settings, **rule}
            bits, size = stated_integers(source, own.get("bits"), own.get("group_size", -1))
            if bits not in _WIDTHS:
                raise self.refusal(source, f"{bits} bits")
            # Zero points are read unless it is certain that there are none.
            yield Integers(bits, size, own.get("sym") is True, bool(own.get("desc_act")))


def _columns(parts: list[Tensor], stated: Integers) -> int:
    codes, _, _, *groups = parts
    if groups and len(groups[0].shape) == 1:
        return groups[0].shape[0]
    return codes.shape[0] * codes.dtype.itemsize * 8 // stated.bits


def _fits(parts: list[Tensor], stated: Integers) -> bool:
    codes, scale, zeros = parts[:3]
    rows, columns, word_bits = codes.shape[1], _columns(parts, stated), 8 * codes.dtype.itemsize
    if columns == 0 or (word_bits != 32 and 8 % stated.bits):
        return False
    count = -(-columns // (stated.group_size or columns))
    height, width = (-(-size * stated.bits // word_bits) for size in (columns, rows))
    return (codes.shape[0], scale.shape, zeros.shape) == (height, (count, rows), (count, width))
