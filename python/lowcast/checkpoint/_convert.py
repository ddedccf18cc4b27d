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
from lowcast.checkpoint._options import DataOptions, read_data_options, read_options
from lowcast.checkpoint._plan import Fitted, Plan, plan_dequantize, plan_quantize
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
    format: str = "compressed-tensors",
    group_size: int | None = None,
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
    loader: str | None = None,
    revision: str | None = None,
    copy: str | Iterable[str] = (),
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
        src: A model folder or a hub id, in float or as ``dequantize`` takes it.
        scheme: ``w8a8``, ``w8a8-static``, ``fp8``, ``fp8-block``, ``w4a16``, ``mxfp8`` or
            ``mxfp4``.
        format: ``compressed-tensors``, or ``ascend`` for ModelSlim's form of the two int8 schemes.
        group_size: For ``w4a16``, the columns that share a scale. The default is the largest of
            128, 64 and 32 that fits the model.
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
        loader: The program that will load the output: ``transformers``, ``vllm``, ``vllm-ascend``
            or ``lowcast``. An output that it would run wrongly with no error is refused. By
            default, both transformers and vLLM count, or vllm-ascend for the format ``ascend``.
        revision: For a hub id, the branch, tag or commit to convert. The default is ``main``.
        copy: Files to copy beside those that the model needs: paths within ``src``, with
            wildcards (``assets``, ``*.pdf``).
        force: Replace a ``dst`` that is empty or holds only a model, once the new one is complete.
        dry_run: Return the plan, having read only headers, and write nothing.
        on_plan: Called with the plan before any weight is downloaded or read.
        on_progress: Called with the bytes of the source that are done, and their total.
        on_block: With ``data``, called before that with the stage, ``fitting`` or ``measuring``,
            the blocks that are done, and their total.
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
    options = read_options(scheme, format, group_size, ignore, loader, calibration, text)
    patterns = one_or_many(copy)
    flags = _flags(
        scheme=scheme.lower(),
        format=options.format,
        group_size=group_size,
        ignore=options.ignore,
        calibration=None if calibration is None else "SCALES",
        data=text and "DATA",
        tokens=text and text.tokens,
        length=length,
        copy=patterns,
        **{"for": options.loader},
    )
    flags += [] if rescale else ["--no-rescale"]
    destination = Destination(os.fspath(dst), force)

    def make_plan(source: Source, fitted: Fitted | None = None) -> Plan:
        return plan_quantize(source, os.fspath(dst), options, fitted)

    with_offset = options.writer.input_offset
    fitter = _fitter(text, with_offset, destination, make_plan, on_block) if text else None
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
    )
    return conversion.run(dry_run, on_plan, on_progress)


def dequantize(
    src: AnyPath,
    dst: AnyPath,
    dtype: DTypeLike | None = None,
    *,
    revision: str | None = None,
    copy: str | Iterable[str] = (),
    force: bool = False,
    dry_run: bool = False,
    on_plan: OnPlan | None = None,
    on_progress: OnProgress | None = None,
) -> Report:
    """Writes a plain float copy of a model that ``quantize`` wrote, or of an FP8 checkpoint.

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
    )
    return conversion.run(dry_run, on_plan, on_progress)


def _fitter(
    options: DataOptions,
    with_offset: bool,
    destination: Destination,
    make_plan: Callable[[Source, Fitted], Plan],
    on_block: OnBlock | None,
) -> Fitter:
    with needing_the_extra("--data"):
        from lowcast.checkpoint._data.find import find_data

        data = find_data(options.data, options.field, options.subset, options.split)
        destination.check([Path(options.data), *data.files] if data.files else [])
        from lowcast.checkpoint._with_data.fitter import DataFitter  # It is slow to import.

    return DataFitter(data, options, with_offset, destination, make_plan, on_block)


def _flags(**options: object) -> list[str]:
    """The options that were given, as the command takes them."""
    flags = []
    for name, given in options.items():
        for value in given if isinstance(given, tuple) else (given,):
            if value is not None:
                flags += [f"--{name.replace('_', '-')}", str(value)]
    return flags
