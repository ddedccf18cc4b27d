"""The two conversions, from their arguments to the finished folder."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from lowcast.checkpoint import _static
from lowcast.checkpoint._arguments import AnyPath, one_or_many
from lowcast.checkpoint._explain import needing_the_extra
from lowcast.checkpoint._layer_rules import LayersLike
from lowcast.checkpoint._like_the_source import plan_like_the_source
from lowcast.checkpoint._options import DataOptions, Options, read_data_options, read_options
from lowcast.checkpoint._plan import Plan, plan_dequantize
from lowcast.checkpoint._planned_model import Fitted
from lowcast.checkpoint._progress import OnBlock, OnProgress
from lowcast.checkpoint._report import Report
from lowcast.checkpoint._run.conversion import Conversion, Fitter, OnPlan
from lowcast.checkpoint._run.destination import Destination
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import MODEL_DTYPES


def quantize(
    src: AnyPath,
    dst: AnyPath,
    scheme: str,
    *,
    format: str | None = None,
    group_size: int | None = None,
    asymmetric: bool | None = None,
    layers: LayersLike = (),
    ignore: str | Iterable[str] = (),
    calibration: AnyPath | None = None,
    data: AnyPath | None = None,
    field: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    tokens: int | None = None,
    length: int | None = None,
    device: str | None = None,
    rescale: bool = True,
    size: int | str | None = None,
    kv_cache: str | None = None,
    loader: str | None = None,
    revision: str | None = None,
    copy: str | Iterable[str] = (),
    ray: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    on_plan: OnPlan | None = None,
    on_progress: OnProgress | None = None,
    on_block: OnBlock | None = None,
) -> Report:
    """Writes a quantized copy of a model into the new folder ``dst``.

    ``dst`` appears only when it is complete. After an interruption, the same call goes on from the
    blocks and shards that were finished.

    Args:
        src: A model folder or a hub id, in float or as ``dequantize`` takes it. Codes and scales
            that the scheme can hold exactly are repacked, with no second rounding.
        scheme: ``w8a8``, ``w8a8-static``, ``fp8``, ``fp8-block``, ``w4a16``, ``mxfp8``,
            ``mxfp4``, ``nvfp4a16``, ``nvfp4``, ``w8a16``, ``w4a8`` or ``w4a8-fp8``.
        format: ``compressed-tensors``, ``ascend`` (ModelSlim's), ``fp8`` (that of DeepSeek's and
            Qwen's releases) or ``gpt-oss``. The default is the first, but the last for a gpt-oss
            whose experts are quantized to ``mxfp4``.
        group_size: For the int4 schemes and ``w8a16``, the columns that share a scale. The default
            is the largest of 128, 64 and 32 that fits the model, or a whole row for ``w8a16``.
        asymmetric: For ``w4a16`` and ``w8a16``, give each scale a zero point. The default is
            not to, unless ``src`` is quantized with zero points.
        layers: Other schemes for some layers, as ``"PATTERN=SCHEME"`` strings or as a mapping.
            The patterns are those of ``ignore``, and the first that matches a layer wins.
        ignore: Modules to leave in float: parts of a name, with wildcards (``layers.0``,
            ``*.mlp.down_proj``), or ``re:`` and a regular expression.
        calibration: For ``w8a8-static`` without ``data``, the output of ``lowcast calibrate``.
        data: Text to fit the codes and scales to, as ``calibrate`` takes it. Without it, each
            weight is rounded to the nearest code. It needs the extra ``lowcast[calibrate]``.
        field, subset, split: They choose within ``data``, as for ``calibrate``.
        tokens: The most that are fitted on, from the start of the data. The default is 32,768.
        length: The tokens in one input. The default is 512, or the model's limit if that is less.
        device: Where the blocks run, such as ``cuda``. The default is ``cpu``.
        rescale: With ``data``, move sizes between a layer's columns and the norm or the layer
            that feeds it. That gives a better model, but adapters for ``src`` no longer fit it.
        size: With ``data`` and a 4-bit scheme, the most that the files of the weights may take:
            bytes, or a text such as ``"5GB"`` or ``"4.5GiB"``. The layers that gain most for their
            bytes get 8 bits.
        kv_cache: With ``data``, ``fp8`` adds the scales with which loaders cache keys and values
            in 8 bits.
        loader: The program that will load the output: ``transformers``, ``vllm``, ``vllm-ascend``
            or ``lowcast``. An output that it would run wrongly with no error is refused. By
            default, both transformers and vLLM count, or vllm-ascend for the format ``ascend``.
        revision: For a hub id, the branch, tag or commit to convert. The default is ``main``.
        copy: Files to copy beside those that the model needs: paths within ``src``, with
            wildcards (``assets``, ``*.pdf``).
        ray: The address of a Ray cluster that is to do the work, or ``auto`` for the running one.
            Every node must see ``dst``. It needs the extra ``lowcast[ray]``.
        force: Replace a ``dst`` that is empty or holds only a model, once the new one is complete.
        dry_run: Return the plan, and write nothing. It reads only headers, and the scales of a
            local model that is quantized already.
        on_plan: Called with the plan before any weight is downloaded or read.
        on_progress: Called with the bytes of the source that are done, and their total.
        on_block: With ``data``, called before that with the stage, ``fitting`` or ``measuring``,
            the blocks that are done, and their total. ``kv_cache`` adds the stage ``calibrating``,
            and ``size`` the stage ``choosing``, which counts inputs.
    """
    text = read_data_options(
        data,
        field=field,
        subset=subset,
        split=split,
        tokens=tokens,
        length=length,
        device=device,
        rescale=None if rescale else False,
    )
    options = read_options(
        scheme,
        format,
        group_size,
        ignore,
        loader,
        calibration,
        text,
        asymmetric=asymmetric,
        layers=layers,
        size=size,
        kv_cache=kv_cache,
    )
    patterns = one_or_many(copy)
    flags = _flags(
        scheme=scheme.lower(),
        format=format and options.format,
        group_size=group_size,
        layers=tuple(f"{rule.pattern}={rule.scheme.name}" for rule in options.layers),
        ignore=options.ignore,
        calibration=None if calibration is None else "SCALES",
        data=text and "DATA",
        tokens=text and text.tokens,
        length=length,
        size=size.replace(" ", "") if isinstance(size, str) else size and f"{size}B",
        kv_cache=options.kv_cache,
        copy=patterns,
        **{"for": options.loader},
    )
    flags += [] if asymmetric is None else ["--asymmetric" if asymmetric else "--no-asymmetric"]
    flags += [] if rescale else ["--no-rescale"]
    destination = Destination(os.fspath(dst), force)

    def make_plan(source: Source, asked: Options = options, fitted: Fitted | None = None) -> Plan:
        return plan_like_the_source(source, os.fspath(dst), asked, fitted)

    fitter = _fitter(text, options, destination, make_plan, on_block) if text else None
    conversion = Conversion(
        src=os.fspath(src),
        revision=revision,
        copy=patterns,
        inputs=[] if calibration is None else [Path(calibration)],
        destination=destination,
        make_plan=make_plan,
        settings=repr(replace(options, calibration_file="", data=None)),
        command=["quantize", *flags],
        check_weights=lambda source: _static.check_weights(
            options.calibration_file, options.calibration, source.tensors
        ),
        fitter=fitter,
        device=text.device if text else None,
        ray=ray,
    )
    return conversion.run(dry_run, on_plan, on_progress)


def dequantize(
    src: AnyPath,
    dst: AnyPath,
    dtype: DTypeLike | None = None,
    *,
    revision: str | None = None,
    copy: str | Iterable[str] = (),
    ray: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    on_plan: OnPlan | None = None,
    on_progress: OnProgress | None = None,
) -> Report:
    """Writes a plain float copy of a quantized model.

    That may be in any format that ``quantize`` writes, or in GPTQ's, AWQ's or ModelOpt's.

    Args:
        dtype: ``bfloat16``, ``float16`` or ``float32``. The default is the model's own.

    The other arguments are those of ``quantize``.
    """
    name = (
        dtype.lower() if isinstance(dtype, str) else None if dtype is None else np.dtype(dtype).name
    )
    if name is not None and name not in MODEL_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(MODEL_DTYPES)}, got {dtype!r}")
    patterns = one_or_many(copy)
    conversion = Conversion(
        src=os.fspath(src),
        revision=revision,
        copy=patterns,
        inputs=[],
        destination=Destination(os.fspath(dst), force),
        make_plan=lambda source: plan_dequantize(
            source, os.fspath(dst), MODEL_DTYPES.get(name or "")
        ),
        settings=f"dequantize to {name}",
        command=["dequantize", *_flags(dtype=name, copy=patterns)],
        ray=ray,
    )
    return conversion.run(dry_run, on_plan, on_progress)


def _fitter(
    text: DataOptions,
    options: Options,
    destination: Destination,
    make_plan: Callable[[Source, Options, Fitted | None], Plan],
    on_block: OnBlock | None,
) -> Fitter:
    with needing_the_extra("--data"):
        from lowcast.checkpoint._data.find import find_data

        data = find_data(text.data, text.field, text.subset, text.split)
        destination.check([Path(text.data), *data.files] if data.files else [])
        from lowcast.checkpoint._with_data.fitter import DataFitter  # It is slow to import.

    return DataFitter(data, text, options, destination, make_plan, on_block)


def _flags(**options: object) -> list[str]:
    """The options that were given, as the command takes them."""
    flags = []
    for name, given in options.items():
        for value in given if isinstance(given, tuple) else (given,):
            if value is not None:
                flags += [f"--{name.replace('_', '-')}", str(value)]
    return flags
