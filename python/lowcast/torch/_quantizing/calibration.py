"""What ``quantize_model`` learns from sample batches: smoothing factors and static scales."""

import copy
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lowcast import Calibrator
from lowcast._models.static_inputs import one_scale_ruins
from lowcast._torch_base.observe import observe_inputs

from .._linear_layers import LinearLayers, listed
from .._smoothing import DEFAULT_STRENGTH, smooth_scales

if TYPE_CHECKING:
    from lowcast.checkpoint._schemes import Scheme

_PER_TOKEN, _BEST_STATIC = "pertoken", "ifmr"
_METHODS = (_PER_TOKEN, _BEST_STATIC, "minmax", "percentile")


@dataclass(frozen=True)
class Calibration:
    batches: Iterable[Any]
    # An empty one with the options for static scales, if there are any.
    calibrator: Calibrator | None
    strength: float | None
    # The user did not ask for smoothing, so a layer that it makes worse is left alone.
    smooths_by_default: bool
    # About arguments that have no effect.
    warnings: Sequence[str]

    def smoothing(self, model: nn.Module, selection: LinearLayers) -> dict[str, Tensor]:
        if self.strength is None:
            return {}
        return smooth_scales(
            model, selection, self.batches, self.strength, unless_worse=self.smooths_by_default
        )

    def measure(
        self,
        model: nn.Module,
        layers: Mapping[str, nn.Module],
        smoothing: Mapping[str, Tensor],
        static: Collection[str],
    ) -> tuple[dict[str, Calibrator], dict[str, float]]:
        """Counts the smoothed inputs of the ``static`` layers, and finds the others' peaks."""
        counts = {name: copy.copy(self.calibrator) for name in static if self.calibrator}
        peaks = {name: 0.0 for name in layers if name not in counts}

        def observe(name: str, rows: Tensor) -> None:
            rows = rows * smoothing[name] if name in smoothing else rows
            if name in counts:
                counts[name].update(rows.cpu())
            elif (peak := rows.abs().amax()).isfinite():
                peaks[name] = max(peaks[name], peak.item())
            else:
                raise ValueError("the input is not finite")

        observe_inputs(model, layers, self.batches, observe)
        return counts, peaks


def read_calibration(
    batches: Iterable[Any] | None,
    schemes: "Sequence[Scheme]",
    *,
    method: str | None,
    smooth: object,
    with_offset: bool,
    percentile: float | None,
) -> Calibration:
    """``schemes`` are those that the user named, if any."""
    is_given = batches is not None
    if schemes:
        method, with_offset = _method_for(schemes, method), False
        _check_schemes(schemes, is_given, smooth)
    calibrator = _calibrator(method, is_given, with_offset, percentile)
    is_static = calibrator is not None or any(scheme.needs_data for scheme in schemes)
    gains = not schemes or any(map(gains_from_smoothing, schemes))
    by_default = smooth is None and is_given and gains and not is_static
    strength = DEFAULT_STRENGTH if by_default else _smoothing_strength(smooth)

    warnings = []
    if calibrator is None and percentile is not None:
        warnings.append("percentile is not used, since method is not static")
    if not is_static and is_given and strength is None:
        warnings.append(
            "calibration is not used, since smooth is off and method is not static"
            if gains
            else f"calibration is not used, since {schemes[0].name} needs none; "
            "`lowcast quantize --data` fits weights to data"
        )
    batches = _batches(batches, static=is_static, smooth=strength is not None)
    return Calibration(batches, calibrator, strength, by_default, warnings)


def gains_from_smoothing(scheme: "Scheme") -> bool:
    """Narrower weights have no range to spare, and float codes need none."""
    return scheme.format == "int8" and scheme.activations == "token"


def static_scales(counts: Mapping[str, Calibrator]) -> dict[str, tuple[float, float]]:
    """The scale and offset of each layer that can live with one scale."""
    results = {name: each.result() for name, each in counts.items() if not one_scale_ruins(each)}
    return {name: (scale.item(), offset.item()) for name, (scale, offset) in results.items()}


def static_warnings(counts: Mapping[str, Calibrator], static: Collection[str]) -> Iterator[str]:
    unseen = [name for name, each in counts.items() if not each.min and not each.max]
    if unseen:
        yield f"these layers scale per token, since calibration found no range: {listed(unseen)}"
    if ruined := [name for name in counts if name not in static and name not in unseen]:
        yield (
            f"{len(ruined)} of {len(counts)} layers scale per token, since one static scale would "
            f"ruin their inputs: {', '.join(map(repr, ruined))}"
        )


def _method_for(schemes: "Sequence[Scheme]", method: str | None) -> str | None:
    is_static = any(scheme.activations == "static" for scheme in schemes)
    if method is None:
        return _BEST_STATIC if is_static else None
    name = str(method).lower()
    if name in _METHODS and is_static == (name == _PER_TOKEN):
        has = "has" if is_static else "has no"
        raise ValueError(f"method {method!r} does not fit a scheme that {has} static scales")
    return method


def _check_schemes(schemes: "Sequence[Scheme]", has_batches: bool, smooth: object) -> None:
    for scheme in schemes:
        if scheme.needs_data and not has_batches:
            raise ValueError(f"{scheme.name} needs calibration, for the scales of its activations")
    if _smoothing_strength(smooth) is not None and not any(each.activations for each in schemes):
        raise ValueError(f"smooth has no use with {schemes[0].name}, whose activations are floats")


def _calibrator(
    method: str | None, has_batches: bool, with_offset: bool, percentile: float | None
) -> Calibrator | None:
    name = _PER_TOKEN if method is None else str(method).lower()
    if name not in _METHODS:
        raise ValueError(f"method must be one of {', '.join(_METHODS)}, not {method!r}")
    if name != _PER_TOKEN:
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
        cure = "a scheme is given as scheme=" if isinstance(calibration, str) else None
        raise TypeError(
            f"calibration must be an iterable of batches, not a {type(calibration).__name__}; "
            f"{cure or 'put a single batch in a list'}"
        )
    # Static scales are those of the smoothed inputs, so that takes a second pass.
    is_read_twice = static and smooth and isinstance(calibration, Iterator)
    return list(calibration) if is_read_twice else calibration
