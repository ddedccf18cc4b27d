"""Quantizes a model that is in memory."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lowcast import cuda_status

from ._linear_layers import LinearLayers, listed, patterns_in, replace, select
from ._packed.choice import AUTO, read_activations
from ._quantizing.calibration import read_calibration
from ._quantizing.embeddings import find_embeddings, read_embeddings
from ._quantizing.experts import ExpertsApart
from ._quantizing.w8a8 import w8a8_layers

if TYPE_CHECKING:
    from lowcast.checkpoint._layer_rules import LayersLike


def quantize_model(
    model: nn.Module,
    calibration: Iterable[Any] | None = None,
    *,
    scheme: str | None = None,
    group_size: int | None = None,
    asymmetric: bool = False,
    layers: "LayersLike" = (),
    activations: str | None = AUTO,
    embeddings: str | None = None,
    method: str | None = None,
    smooth: bool | float | None = None,
    exclude: Iterable[str] = (),
    with_offset: bool = True,
    percentile: float | None = None,
    inplace: bool = False,
) -> nn.Module:
    """Returns the model with quantized layers in place of its Linear layers.

    A layer whose weight is tied to a module that stays in float, such as an embedding, stays too.

    Args:
        calibration: Batches to run the model on. Each is a mapping of its keyword arguments, a
            tuple or list of its positional ones, or its one argument.
        scheme: One of the converter's, such as ``"w4a16"``. The layers are then packed, and run on
            the CPU. Of a transformers model, it takes the layers and experts that the converter
            takes, and gives them the same codes. With no scheme, every Linear layer becomes a
            ``W8A8Linear``.
        group_size, asymmetric, layers: With a scheme, as for ``lowcast.checkpoint.quantize``.
        activations: With a scheme, what becomes of a layer's input, as for ``from_pretrained``.
        embeddings: ``"int8"`` rounds the token embeddings too, and a head that is tied to them.
        method: How inputs are scaled. ``"pertoken"``, the default, takes each token's own range as
            the model runs. ``"ifmr"``, ``"minmax"`` and ``"percentile"`` fix one scale for each
            layer, with a ``Calibrator``. A layer that one scale would ruin still scales per token,
            and a warning names it. For a static scheme, the default is ``"ifmr"``.
        smooth: SmoothQuant's share, from 0 to 1, of the inputs' outliers that moves into the
            weights. True means 0.5, and False no smoothing. It needs ``calibration``. By default
            ``calibration`` smooths per-token int8 layers, but for those that it would make worse,
            and static scales are not smoothed.
        exclude: Names of modules to leave in float, with all that they hold. A name may lack its
            leading parts, as ``"down_proj"`` does, and may have the wildcards ``*`` and ``?``.
            After ``re:``, it is a regular expression that matches from the start.
        with_offset, percentile: As for ``Calibrator``. Per-token scales have no offset, and nor
            have those of a scheme.
        inplace: If true, ``model`` itself changes, once nothing more can fail.
    """
    with ExpertsApart(model) as experts:
        with _refusing_arguments(in_keywords=scheme is not None):
            if not isinstance(model, nn.Module):
                raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
            patterns = patterns_in(exclude)
            if scheme is None and (group_size or asymmetric or layers or activations != AUTO):
                raise ValueError("group_size, asymmetric, layers and activations need a scheme")
            options = None
            if scheme is not None:
                # They import the converter, which only schemes need.
                from ._quantizing import scheme_choice, scheme_layers

                options = scheme_choice.read_options(
                    scheme, group_size, asymmetric, layers, patterns
                )
                activations = read_activations(activations)
            inputs = read_calibration(
                calibration,
                options.schemes if options else (),
                method=method,
                smooth=smooth,
                with_offset=with_offset,
                percentile=percentile,
            )
            has_int8_rows = read_embeddings(embeddings)
            tied = find_embeddings(model, patterns) if has_int8_rows else []
            if options:
                experts.take_apart()
                selection = select(model, (), for_scheme=True)
                selection, schemes = scheme_choice.choose(model, selection, options)
                experts.rejoin(but_for=set(selection.layers.values()))
            else:
                selection = select(model, patterns)
            weights = {name: layer.weight for name, layer in selection.layers.items()}
            is_calibrated = calibration is not None
            _check_devices(weights, is_packed=bool(options), is_calibrated=is_calibrated)
            _check_devices({each.names[0]: each.weight for each in tied}, is_packed=True)

        # The float embeddings count as copied already, so they are never duplicated.
        copies = None if inplace else {id(each.weight): each.weight for each in tied}
        if options:
            made, notes = scheme_layers.scheme_layers(
                model, selection, schemes, inputs, activations, copies
            )
        else:
            made, notes = w8a8_layers(model, selection, inputs)
        rounded = [each.rounded() for each in tied]

        if has_int8_rows and not tied:
            notes.append("the model has no embedding in float to round")
        for message in (*_warnings(selection, has_others=bool(tied)), *notes, *inputs.warnings):
            warnings.warn(f"quantize_model: {message}", stacklevel=2)
        result = replace(model, made, copies)
        if inplace:
            experts.keep()
    for each, rows in zip(tied, rounded, strict=True):
        result = each.replace(result, rows, activations)
    return result


@contextmanager
def _refusing_arguments(*, in_keywords: bool) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        cause = str(error).removeprefix("Calibrator: ")
        if in_keywords:
            from ._quantizing import scheme_choice

            cause = scheme_choice.in_keywords(cause)
        raise type(error)(f"quantize_model: {cause}") from None


def _check_devices(
    weights: Mapping[str, Tensor], *, is_packed: bool, is_calibrated: bool = False
) -> None:
    """Calibration takes long, so what would fail after it fails now."""
    for name, weight in weights.items():
        device = weight.device
        where = f"{name or 'the model'!r} is on {device}"
        if device.type == "meta" and is_calibrated:
            raise ValueError(f"{where}, so it has no values to calibrate with")
        if is_packed and device.type not in ("cpu", "meta"):
            raise ValueError(f"{where}, and packed layers run only on the CPU")
        if device.type == "cuda" and not (status := cuda_status()).devices:
            raise ValueError(f"{where}, where lowcast cannot run: {status.reason}")
        if device.type not in ("cpu", "cuda", "meta", "npu"):  # The stand-in is the CPU.
            raise ValueError(f"{where}, and W8A8 layers run on the CPU and on NVIDIA GPUs")


def _warnings(selection: LinearLayers, *, has_others: bool) -> Iterator[str]:
    for reason, names in selection.refused.items():
        yield f"these layers stay in float, since {reason}: {listed(names)}"
    if not selection.groups and not has_others:
        yield "the model has no Linear layer in float to quantize"
