"""Gives each layer its input scale from a calibration file.

A file of version 1 names modules as transformers does once it has loaded them, which is not always
as the checkpoint does: `language_model.model.layers.0` becomes `model.language_model.layers.0`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from lowcast._files.activation_scales import ActivationScales, InputScales
from lowcast._models import roles
from lowcast.checkpoint import _fingerprints
from lowcast.checkpoint._streamed import DType, StreamedTensor

_WRAPPERS = frozenset({"model", "language_model", "text_model", "llm"})
_RENAMED = {"block_sparse_moe": "mlp"}

_Key = tuple[str, ...]


def input_scales(
    file: str,
    calibration: ActivationScales,
    modules: Sequence[str],
    all_modules: Collection[str],
    dtype: DType,
) -> dict[str, InputScales]:
    """The file's scales for `modules`, as `loadable_scales` gives them."""
    names = _match(file, calibration.layers, modules, all_modules)
    _refuse_deeper_model(file, calibration, names, all_modules)
    found = {module: calibration.layers[name] for module, name in names.items()}
    return loadable_scales(file, found, dtype)


def loadable_scales(
    origin: str, found: Mapping[str, InputScales | None], dtype: DType
) -> dict[str, InputScales]:
    """Scales that are exact in `dtype`. Modules that loaders fuse get the same.

    Those that have none or are marked `per_token` get none, and nor do those fused with them.
    """
    groups = defaultdict(list)
    for module in found:
        groups[roles.fusion_key(module)].append(module)
    result: dict[str, InputScales] = {}
    for members in groups.values():
        static = [own for module in members if (own := found[module]) and not own.per_token]
        if len(static) < len(members):
            continue
        merged = _covering(static)
        with np.errstate(over="ignore"):
            scales = np.array([merged.symmetric_scale, merged.scale]).astype(dtype).astype(float)
        if not (np.isfinite(scales) & (scales > 0)).all():
            raise ValueError(
                f"{origin}: the scales of {members[0]} are beyond {dtype.name}'s range"
            )
        result |= dict.fromkeys(members, InputScales(scales[0], scales[1], merged.offset))
    return result


def check_weights(
    file: str, calibration: ActivationScales | None, weights: Iterable[StreamedTensor]
) -> None:
    """Refuse scales that were made for other weights than these, which must be readable."""
    tensors = (weight.origin for weight in weights)
    if calibration and (name := _fingerprints.first_difference(calibration.weights, tensors)):
        raise ValueError(
            f"{file}: made for {calibration.model}, whose weights are not this model's "
            f"({name} differs); calibrate this model"
        )


def _match(
    file: str, layers: Collection[str], modules: Sequence[str], others: Collection[str]
) -> dict[str, str]:
    """Each module's name in the file."""
    by_key: dict[_Key, list[str]] = defaultdict(list)
    for name in layers:
        by_key[_key(name)].append(name)
    # A base model's names lack a prefix such as `bert` or `transformer`, on either side. Names
    # that are another module's, or a tower's, must not pass for that.
    claimed = set(map(_key, others))
    spare = {k: v for k, v in by_key.items() if k not in claimed and not roles.rule_for(v[0])}
    shortened: dict[_Key, list[str]] = defaultdict(list)
    for key, names in spare.items():
        shortened[key[1:]] += names

    found, missing = {}, []
    users: dict[str, str] = {}
    for module in modules:
        key = _key(module)
        names = by_key.get(key) or [*spare.get(key[1:], ()), *shortened.get(key, ())]
        if module in layers:
            names = [module]
        if not names:
            missing.append(module)
        elif len(names) > 1:
            raise ValueError(f"{file}: both {names[0]} and {names[1]} could be the layer {module}")
        elif users.setdefault(names[0], module) != module:
            raise ValueError(f"{file}: {names[0]} could be {users[names[0]]} or {module}")
        else:
            found[module] = names[0]
    if missing:
        more = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise ValueError(
            f"{file}: no scale for the layer {missing[0]}{more}; calibrate this model, "
            "or leave such layers in float with --ignore"
        )
    return found


def _refuse_deeper_model(
    file: str, calibration: ActivationScales, names: Mapping[str, str], modules: Collection[str]
) -> None:
    """A larger model of the same family has a scale for every layer, and none of them fits."""

    def kind(module: str) -> str:
        return re.sub(r"\b\d+\b", "*", module)

    in_file, in_model = Counter(map(kind, calibration.layers)), Counter(map(kind, modules))
    for module, name in names.items():
        if in_file[kind(name)] > in_model[kind(module)]:
            raise ValueError(
                f"{file}: made for {calibration.model}, which has {in_file[kind(name)]} layers "
                f"{kind(name)}; this model has {in_model[kind(module)]}"
            )


def _key(module: str) -> _Key:
    return tuple(_RENAMED.get(part, part) for part in module.split(".") if part not in _WRAPPERS)


def _covering(members: Sequence[InputScales]) -> InputScales:
    """The scales whose ranges hold those of all the members."""
    symmetric = max(member.symmetric_scale for member in members)
    if len({(member.scale, member.offset) for member in members}) == 1:
        return InputScales(symmetric, members[0].scale, members[0].offset)
    low = min((-128 - member.offset) * member.scale for member in members)
    high = max((127 - member.offset) * member.scale for member in members)
    scale = (high - low) / 255
    return InputScales(symmetric, scale, -128 - round(low / scale))
