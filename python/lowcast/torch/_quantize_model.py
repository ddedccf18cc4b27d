"""Turns a model's Linear layers into W8A8 layers."""

import copy
import numbers
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowcast import Calibrator, cuda_status
from lowcast._models.static_inputs import one_scale_ruins
from lowcast._torch_base.linear import weight_of
from lowcast._torch_base.observe import observe_inputs

from . import _int_mm
from ._linear_layers import LinearLayers, replace, select
from ._operators import block_quant, dynamic_quant
from ._smoothing import DEFAULT_STRENGTH, smooth_scales
from ._w8a8_linear import W8A8Linear

_METHODS = ("pertoken", "ifmr", "minmax", "percentile")
_NAMES_IN_A_WARNING = 3
_HALF_FLOATS = (torch.float16, torch.bfloat16)


def quantize_model(
    model: nn.Module,
    calibration: Iterable[Any] | None = None,
    *,
    method: str | None = None,
    smooth: bool | float | None = None,
    exclude: Iterable[str] = (),
    with_offset: bool = True,
    percentile: float | None = None,
    inplace: bool = False,
) -> nn.Module:
    """Returns the model with its Linear layers replaced by ``W8A8Linear`` layers.

    A layer whose weight is tied to a module that stays in float, such as an embedding, stays too.

    Args:
        calibration: Batches to run the model on. Each is a mapping of its keyword arguments, a
            tuple or list of its positional ones, or its one argument.
        method: How inputs are scaled. ``"pertoken"``, the default, takes each token's own range as
            the model runs. ``"ifmr"``, ``"minmax"`` and ``"percentile"`` fix one scale for each
            layer, with a ``Calibrator``. A layer that one scale would ruin still scales per token,
            and a warning names it.
        smooth: SmoothQuant's share, from 0 to 1, of the inputs' outliers that moves into the
            weights. True means 0.5, and False no smoothing. It needs ``calibration``. By default
            ``calibration`` smooths per-token layers, but for those that it would make worse, and
            static scales are not smoothed.
        exclude: Names of modules to leave in float, with all that they hold. A name may lack its
            leading parts, as ``"down_proj"`` does, and may have the wildcards ``*`` and ``?``.
            After ``re:``, it is a regular expression that matches from the start.
        with_offset, percentile: As for ``Calibrator``. Per-token scales have no offset.
        inplace: If true, ``model`` itself changes, once nothing more can fail.
    """
    try:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        calibrator = _calibrator(method, calibration is not None, with_offset, percentile)
        is_static = calibrator is not None
        is_default = smooth is None and calibration is not None and not is_static
        strength = DEFAULT_STRENGTH if is_default else _smoothing_strength(smooth)
        batches = _batches(calibration, static=is_static, smooth=strength is not None)
        selection = select(model, exclude)
        _check_devices(selection, is_calibrated=calibration is not None)
    except (TypeError, ValueError) as error:
        cause = str(error).removeprefix("Calibrator: ")
        raise type(error)(f"quantize_model: {cause}") from None

    smoothing: dict[str, Tensor] = {}
    if strength is not None:
        smoothing = smooth_scales(model, selection, batches, strength, unless_worse=is_default)
    counts = {} if calibrator is None else _counts(model, selection, batches, smoothing, calibrator)
    static = {name: each.result() for name, each in counts.items() if not one_scale_ruins(each)}
    layers = dict(_quantized_layers(selection, smoothing, static))

    messages = [*_warnings(selection), *_static_warnings(counts, static)]
    if not is_static and percentile is not None:
        messages.append("percentile is not used, since method is not static")
    if not is_static and calibration is not None and strength is None:
        messages.append("calibration is not used, since smooth is off and method is not static")
    for message in messages:
        warnings.warn(f"quantize_model: {message}", stacklevel=2)
    return replace(model, layers, inplace)


def _calibrator(
    method: str | None, has_batches: bool, with_offset: bool, percentile: float | None
) -> Calibrator | None:
    """An empty one with the options for static scales; None for per-token ones."""
    name = "pertoken" if method is None else str(method).lower()
    if name not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, not {method!r}")
    if name != "pertoken":
        return Calibrator(name, with_offset=with_offset, percentile=percentile)
    if percentile is not None and (method is not None or not has_batches):
        raise ValueError("percentile applies to static scales, and these are per token")
    return None


def _smoothing_strength(smooth: object) -> float | None:
    if smooth is None or isinstance(smooth, bool):
        return DEFAULT_STRENGTH if smooth else None
    if not isinstance(smooth, numbers.Real) or not 0 <= float(smooth) <= 1:
        raise ValueError(f"smooth must be True, False or a number from 0 to 1, not {smooth!r}")
    return float(smooth)


def _batches(calibration: Iterable[Any] | None, *, static: bool, smooth: bool) -> Iterable[Any]:
    if calibration is None:
        if static or smooth:
            raise ValueError(f"{'static scales need' if static else 'smooth needs'} calibration")
        return ()
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"calibration must be an iterable of batches, not a {type(calibration).__name__}; "
            "put a single batch in a list"
        )
    # Static scales are those of the smoothed inputs, so that takes a second pass.
    is_read_twice = static and smooth and isinstance(calibration, Iterator)
    return list(calibration) if is_read_twice else calibration


def _check_devices(selection: LinearLayers, *, is_calibrated: bool) -> None:
    """Calibration takes long, so what would fail after it fails now."""
    for name, layer in selection.layers.items():
        device = layer.weight.device
        where = f"{name or 'the model'!r} is on {device}"
        if device.type == "meta" and is_calibrated:
            raise ValueError(f"{where}, so it has no values to calibrate with")
        if device.type == "cuda" and not (status := cuda_status()).devices:
            raise ValueError(f"{where}, where lowcast cannot run: {status.reason}")
        if device.type not in ("cpu", "cuda", "meta", "npu"):  # The stand-in is the CPU.
            raise ValueError(f"{where}, and W8A8 layers run on the CPU and on NVIDIA GPUs")


def _counts(
    model: nn.Module,
    selection: LinearLayers,
    batches: Iterable[Any],
    smoothing: Mapping[str, Tensor],
    empty: Calibrator,
) -> dict[str, Calibrator]:
    """By layer, the values that it will cast to int8."""
    calibrators = {name: copy.copy(empty) for name in selection.layers}

    def observe(name: str, rows: Tensor) -> None:
        calibrators[name].update((rows * smoothing[name] if name in smoothing else rows).cpu())

    observe_inputs(model, selection.layers, batches, observe)
    return calibrators


def _quantized_layers(
    selection: LinearLayers, smoothing: Mapping[str, Tensor], static: Mapping[str, tuple[Any, Any]]
) -> Iterator[tuple[nn.Module, W8A8Linear]]:
    for group in selection.groups:
        first = next(iter(group))
        weight, factors = weight_of(group[first]), smoothing.get(first)
        codes, scale = _quantized_weight(weight, factors)
        if not weight.is_meta and not scale.isfinite().all():
            raise ValueError(f"quantize_model: the weight of {first!r} holds a NaN or an Inf")
        codes = _int_mm.with_fast_strides(codes)
        for name, layer in group.items():
            input_scale = input_offset = None
            if name in static:
                input_scale, input_offset = map(scale.new_tensor, static[name])
            quantized = W8A8Linear(
                codes,
                scale,
                None if layer.bias is None else layer.bias.detach().clone(),
                smooth_scales=factors,
                input_scale=input_scale,
                input_offset=input_offset,
                dtype=weight.dtype,
            )
            yield layer, quantized.train(layer.training)


def _quantized_weight(weight: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    if factors is not None:
        return dynamic_quant(weight, smooth_scales=1 / factors)
    if weight.dtype not in _HALF_FLOATS:
        return dynamic_quant(weight)
    # A checkpoint holds the scales in the model's dtype, so the codes are made for those.
    codes, scale = block_quant(weight, "int8", (1, weight.shape[1]), scale_dtype=weight.dtype)
    return codes, scale.flatten()


def _warnings(selection: LinearLayers) -> Iterator[str]:
    layers = selection.layers
    for reason, names in selection.refused.items():
        yield f"these layers stay in float, since {reason}: {_listed(names)}"
    if not layers:
        yield "the model has no Linear layer in float to quantize"
    if not all(_int_mm.is_fast(layer.weight.device) for layer in layers.values()):
        yield (
            "torch has no fast int8 product on this CPU. The results are the same, but the model "
            "will not be faster than in float32"
        )


def _static_warnings(
    counts: Mapping[str, Calibrator], static: Mapping[str, object]
) -> Iterator[str]:
    unseen = [name for name, each in counts.items() if not each.min and not each.max]
    if unseen:
        yield f"these layers scale per token, since calibration found no range: {_listed(unseen)}"
    if ruined := [name for name in counts if name not in static and name not in unseen]:
        yield (
            f"{len(ruined)} of {len(counts)} layers scale per token, since one static scale would "
            f"ruin their inputs: {', '.join(map(repr, ruined))}"
        )


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_IN_A_WARNING
    shown = ", ".join(map(repr, names[:_NAMES_IN_A_WARNING]))
    return f"{shown} and {more} more" if more > 0 else shown
