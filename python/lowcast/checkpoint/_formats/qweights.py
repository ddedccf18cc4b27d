"""What GPTQ and AWQ share: transposed tensors named `qweight`, `scales` and `qzeros`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lowcast._files.safetensors import Tensor
from lowcast._models.roles import HEAD, is_embedding, last_part
from lowcast.checkpoint._activations import InputRounding
from lowcast.checkpoint._formats.format import Format, StoredModel
from lowcast.checkpoint._streamed import FLOAT_DTYPES
from lowcast.checkpoint._streamed.column_major import Integers
from lowcast.checkpoint._streamed.decoded import fault_in

_CODES = ".qweight"
# With these, a loader computes more than the product with the weights.
_ADDITIONS = ("rotation", "adapter")


class QweightFormat(Format):
    transposes_conv1d = True

    def check_activations(self, model: StoredModel) -> None:
        """Inputs stay in float."""

    def input_roundings(self, model: StoredModel) -> dict[str, InputRounding]:
        return {}

    def refuse_additions(self, source: str, settings: Mapping[str, Any]) -> None:
        for key in _ADDITIONS:
            if settings.get(key):
                raise self.refusal(source, f"the setting {key!r}")

    def take_parts(
        self, source: str, tensors: dict[str, Tensor]
    ) -> Iterator[tuple[str, list[Tensor]]]:
        """Each quantized module, with its codes, scales and zero points."""
        for module in [name.removesuffix(_CODES) for name in tensors if name.endswith(_CODES)]:
            if is_embedding(last_part(module)) and not HEAD.pattern.match(module):
                raise self.refusal(source, f"a quantized embedding, {module}")
            names = [module + end for end in (_CODES, ".scales", ".qzeros")]
            if missing := [name for name in names if name not in tensors]:
                raise ValueError(f"{source}: tensor {missing[0]!r} is missing")
            codes, scale, zeros = parts = [tensors.pop(name) for name in names]
            for part in parts:
                if len(part.shape) != 2 or 0 in part.shape:
                    raise fault_in(part, f"must be a matrix, but is {list(part.shape)}")
            if codes.dtype.kind not in "iu" or zeros.dtype != codes.dtype:
                raise fault_in(codes, "and its zero points must be of one type of integer")
            if scale.dtype not in FLOAT_DTYPES:
                raise fault_in(scale, f"must be floats, but is {scale.dtype.name}")
            yield module, parts

    def misfit(self, parts: Sequence[Tensor], options: Sequence[Integers]) -> ValueError:
        codes, *others = parts
        shapes = ", ".join(f"{part.name.rpartition('.')[2]} {list(part.shape)}" for part in others)
        stated = " or ".join(
            dict.fromkeys(
                f"{each.bits} bits, group size {each.group_size or -1}" for each in options
            )
        )
        return fault_in(
            codes, f"of {list(codes.shape)}, with {shapes}, does not fit {self.title} at {stated}"
        )


def stated_integers(source: str, bits: object, group_size: object) -> tuple[int, int | None]:
    """The bits and the group size, which is None for a whole row."""
    if type(bits) is not int:
        raise ValueError(f"{source}: bits in its settings must be a whole number, got {bits!r}")
    if type(group_size) is not int or not (group_size > 0 or group_size == -1):
        raise ValueError(
            f"{source}: group_size in its settings must be positive or -1, got {group_size!r}"
        )
    return bits, None if group_size == -1 else group_size
