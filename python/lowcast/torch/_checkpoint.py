"""Saves a transformers model that holds W8A8 layers as a compressed-tensors checkpoint."""

import copy
import importlib.util
import logging
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowcast.checkpoint._formats.compressed_tensors import config_group, config_of
from lowcast.checkpoint._schemes import SCHEMES


def refusal(cause: str) -> ValueError:
    return ValueError(
        f"this quantized model cannot be saved for from_pretrained: {cause}; save its state_dict() "
        "instead"
    )


def check(model: Any) -> None:
    """Raises what saving would, and keeps nothing."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)


def save(
    write: Callable[..., Any],
    model: Any,
    layers: Mapping[str, nn.Module],
    /,
    save_directory: Any,
    state_dict: Mapping[str, Tensor] | None = None,
    **options: Any,
) -> Any:
    """`write` is transformers' own `save_pretrained`, and the arguments after `layers` are its."""
    tensors = _stored_tensors(layers, model.state_dict() if state_dict is None else state_dict)
    if importlib.util.find_spec("compressed_tensors") is None:
        raise ImportError("saving a quantized model needs: pip install 'lowcast[transformers]'")
    _check_architecture(model, layers)
    with _described(model, _quantization_config(model, layers, tensors)):
        if options.get("is_main_process", True):
            trial = partial(_try, write, model, Path(save_directory), tensors)
            try:
                trial(options.get("save_original_format", True))
            except ValueError:
                if "save_original_format" in options:
                    raise
                # Fused and split tensors may load only as they lie in memory.
                trial(options.setdefault("save_original_format", False))
        return write(model, save_directory, state_dict=dict(tensors), **options)


def _try(
    write: Callable[..., Any],
    model: Any,
    destination: Path,
    tensors: Mapping[str, Tensor],
    in_original_format: bool,
) -> None:
    """Families rename, split and tie their tensors as they load, so only a trial can tell."""
    # The destination's disk has room for a model.
    nearest = next(each for each in (destination, *destination.absolute().parents) if each.is_dir())
    with tempfile.TemporaryDirectory(prefix=".lowcast-", dir=nearest) as folder, _quietly():
        with _refusing("transformers cannot write it"):
            write(model, folder, state_dict=dict(tensors), save_original_format=in_original_format)
        with _refusing("transformers cannot load it"), torch.random.fork_rng(devices=[]):
            found = type(model).from_pretrained(folder).state_dict()
        _compare(found, tensors, unsaved=set(model._keys_to_ignore_on_save or ()))


def _stored_tensors(
    layers: Mapping[str, nn.Module], state: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """`state`, with the layers' tensors in the format's names and types."""
    tensors = dict(state)
    for name, layer in layers.items():
        if f"{name}.smooth_scales" in tensors:
            raise refusal(f"{name!r} is smoothed, and transformers has no such layer")
        if f"{name}.weight_codes" not in tensors or tensors[f"{name}.weight_codes"].is_meta:
            raise refusal(f"the state has no codes for {name!r}")
        tensors[f"{name}.weight"] = tensors.pop(f"{name}.weight_codes")
        # A row of zeros has the scale 0, which the loader would divide by.
        scale = tensors[f"{name}.weight_scale"]
        tensors[f"{name}.weight_scale"] = _scale(name, layer, scale.where(scale != 0, 1))[:, None]
        if (scale := tensors.get(f"{name}.input_scale")) is not None:
            tensors[f"{name}.input_scale"] = _scale(name, layer, scale)
        if (offset := tensors.pop(f"{name}.input_offset", None)) is not None and offset.any():
            if (offset.to(torch.int8) != offset).any():
                raise refusal(f"the offset of {name!r}, {offset.item():g}, is not an int8")
            tensors[f"{name}.input_zero_point"] = offset.to(torch.int8)
    _unshare(tensors, (f"{name}.{part}" for name in layers for part in ("weight", "bias")))
    return tensors


def _scale(name: str, layer: nn.Module, scale: Tensor) -> Tensor:
    """The loader casts scales to the model's dtype. It may round them as it would a weight."""
    dtype = layer.weight.dtype
    stored = scale.to(dtype, copy=True)
    if not ((stored - scale).abs() <= torch.finfo(dtype).eps * scale.abs()).all():
        raise refusal(f"{dtype} cannot hold the scales of {name!r}")
    return stored


def _unshare(tensors: dict[str, Tensor], names: Iterable[str]) -> None:
    """Layers may share their tensors, and a file's entries cannot."""
    taken = set()
    for name in filter(tensors.__contains__, names):
        if tensors[name].data_ptr() in taken:
            tensors[name] = tensors[name].clone()
        taken.add(tensors[name].data_ptr())


def _quantization_config(
    model: Any, layers: Iterable[str], tensors: Mapping[str, Tensor]
) -> dict[str, Any]:
    names = defaultdict(list)
    for name in layers:
        scheme = SCHEMES["w8a8-static" if f"{name}.input_scale" in tensors else "w8a8"]
        names[scheme, f"{name}.input_zero_point" in tensors].append(name)
    groups = [
        config_group(scheme, _targets(model, members), input_offset=has_offset)
        for (scheme, has_offset), members in names.items()
    ]
    config = config_of(SCHEMES["w8a8"], groups)
    # Else the weights are decoded when the whole model is first called. These are run in parts.
    is_run_in_parts = model.base_model is model or model.config.is_encoder_decoder
    return config | {"dequantize": True} if is_run_in_parts else config


def _targets(model: Any, names: Iterable[str]) -> list[str]:
    """Patterns for these modules alone, whether the model is loaded with a head or without one.

    A module that they missed would load its codes as floats, with no error.
    """
    prefix = f"{model.base_model_prefix}."
    optional = f"({re.escape(prefix)})?" if model.base_model_prefix else ""
    numbers = defaultdict(list)  # Names that differ only in their first number share a pattern.
    for name in names:
        start = optional if model.base_model is model or name.startswith(prefix) else ""
        inner = name if model.base_model is model else name.removeprefix(prefix)
        before, number, after = (*re.split(r"(\d+)", inner, maxsplit=1), "", "")[:3]
        numbers[start + re.escape(before), re.escape(after)].append(number)
    return [
        f"re:{before}({'|'.join(each)}){after}$" if any(each) else f"re:{before}$"
        for (before, after), each in numbers.items()
    ]


def _check_architecture(model: Any, layers: Iterable[str]) -> None:
    with _refusing("transformers cannot build it from its config"), torch.device("meta"):
        rebuilt = type(model)(copy.deepcopy(model.config))
    modules = dict(rebuilt.named_modules(remove_duplicate=False))
    for name in layers:
        if not isinstance(modules.get(name), nn.Linear):
            kind = f"a {type(modules[name]).__name__}" if name in modules else "absent"
            raise refusal(f"transformers quantizes only Linear layers, and {name!r} is {kind}")


def _compare(found: Mapping[str, Tensor], tensors: Mapping[str, Tensor], unsaved: set[str]) -> None:
    for name, expected in tensors.items():
        module, _, part = name.rpartition(".")
        scale = tensors.get(f"{module}.weight_scale")
        is_decoded = scale is not None and f"{module}.weight_scale" not in found
        if name in unsaved or (is_decoded and part not in ("weight", "bias")):
            continue
        if is_decoded and part == "weight":
            expected = expected * scale
        if name not in found or not _is_same(found[name], expected.cpu()):
            raise refusal(f"transformers does not load {name!r} as it was")


def _is_same(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or found.is_floating_point() != expected.is_floating_point():
        return False
    if not found.is_floating_point():
        return bool(found.cpu().equal(expected))
    precision = torch.finfo(found.dtype)
    tolerance = {"rtol": precision.eps, "atol": precision.tiny, "equal_nan": True}
    return bool(found.cpu().allclose(expected.to(found.dtype), **tolerance))


@contextmanager
def _described(model: Any, quantization: dict[str, Any]) -> Iterator[None]:
    """Only for the moment: other models may share the config, and Trainer reads it."""
    config = model.config
    model.config = copy.deepcopy(config)
    model.config.quantization_config = quantization
    try:
        yield
    finally:
        model.config = config


@contextmanager
def _quietly() -> Iterator[None]:
    """A trial's load report would read as if it were about the saved model."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _refusing(failure: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:  # The types are those of whichever libraries the model uses.
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise refusal(f"{failure} ({cause})") from error
