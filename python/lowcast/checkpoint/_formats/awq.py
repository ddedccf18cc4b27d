"""Reads the checkpoints of AutoAWQ, in its version `gemm`."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lowcast._files.safetensors import Tensor
from lowcast._models import roles
from lowcast.checkpoint._formats.qweights import QweightFormat, stated_integers
from lowcast.checkpoint._streamed import DecodedTensor
from lowcast.checkpoint._streamed.column_major import AwqTensor, Integers
from lowcast.checkpoint._streamed.decoded import Extras, factor, fault_in


class Awq(QweightFormat):
    title = "AWQ"
    quant_method = "awq"
    side_file = "quant_config.json"

    def take_weights(
        self, source: str, settings: Mapping[str, Any], tensors: dict[str, Tensor]
    ) -> list[DecodedTensor]:
        stated = self._stated(source, settings)
        modules = dict(self.take_parts(source, tensors))
        divisors = _take_divisors(modules, tensors)
        weights: list[DecodedTensor] = []
        for module, parts in modules.items():
            if not _fits(parts, stated):
                raise self.misfit(parts, [stated])
            divisor = divisors.get(module)
            extras = Extras(smoothing=factor(divisor, divides=True), signed_scales=True)
            parts += [divisor] if divisor else []
            columns = parts[0].shape[0]
            weights.append(AwqTensor(module + roles.WEIGHT, columns, parts, stated, extras))
        return weights

    def _stated(self, source: str, settings: Mapping[str, Any]) -> Integers:
        self.refuse_additions(source, settings)
        for key in ("version", "checkpoint_format", "format"):
            if str(settings.get(key) or "gemm").lower() != "gemm":
                raise self.refusal(source, f"the {key} {settings[key]!r}, only with 'gemm'")
        if str(settings.get("backend")).lower() == "llm-awq":
            raise self.refusal(source, "the backend 'llm-awq'")
        bits, size = stated_integers(
            source,
            settings.get("bits", settings.get("w_bit")),
            settings.get("group_size", settings.get("q_group_size")),
        )
        if bits != 4:
            raise self.refusal(source, f"{bits} bits")
        return Integers(bits, size, symmetric=settings.get("zero_point") is False)


def _fits(parts: list[Tensor], stated: Integers) -> bool:
    codes, scale, zeros = parts
    columns, words = codes.shape
    count = -(-columns // (stated.group_size or columns))
    is_whole = codes.dtype.itemsize == 4 and columns % 2 == 0
    return is_whole and (scale.shape, zeros.shape) == ((count, 8 * words), (count, words))


def _take_divisors(
    modules: Mapping[str, list[Tensor]], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """AWQ divides a GELU's output by a tensor of its own. Each goes to the layer that follows."""
    followers = defaultdict(list)
    for module, parts in modules.items():
        parent, _, name = module.rpartition(".")
        if name in roles.SPLIT_BY_COLUMNS:
            followers[parent, parts[0].shape[:1]].append(module)
    divisors = {}
    for name in [name for name in tensors if name.endswith(".scales")]:
        divisor = tensors.pop(name)
        found = followers[name.rsplit(".", 2)[0], divisor.shape]
        if len(found) != 1:
            raise fault_in(divisor, "belongs to no quantized layer")
        divisors[found[0]] = divisor
    return divisors
