"""The two conversions, from their arguments to the finished folder."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from lowcast.checkpoint import _static
from lowcast.checkpoint._arguments import AnyPath, one_or_many
from lowcast.checkpoint._options import read_options
from lowcast.checkpoint._plan import plan_dequantize, plan_quantize
from lowcast.checkpoint._progress import OnProgress
from lowcast.checkpoint._report import Report
from lowcast.checkpoint._run.conversion import Conversion, OnPlan
from lowcast.checkpoint._run.destination import Destination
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
    loader: str | None = None,
    revision: str | None = None,
    copy: str | Iterable[str] = (),
    force: bool = False,
    dry_run: bool = False,
    on_plan: OnPlan | None = None,
    on_progress: OnProgress | None = None,
) -> Report:
    """Writes a quantized copy of a model into the new folder ``dst``.

    ``dst`` appears only when it is complete. After an interruption, the same call goes on from the
    shards that were finished.

    Args:
        src: A model folder or a hub id, in float or as ``dequantize`` takes it.
        scheme: ``w8a8``, ``w8a8-static``, ``fp8``, ``fp8-block``, ``w4a16``, ``mxfp8`` or
            ``mxfp4``.
        format: ``compressed-tensors``, or ``ascend`` for ModelSlim's form of the two int8 schemes.
        group_size: For ``w4a16``, the columns that share a scale. The default is the largest of
            128, 64 and 32 that fits the model.
        ignore: Modules to leave in float: parts of a name, with wildcards (``layers.0``,
            ``*.mlp.down_proj``), or ``re:`` and a regular expression.
        calibration: For ``w8a8-static``, the file that ``lowcast calibrate`` wrote.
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
    """
    options = read_options(scheme, format, group_size, ignore, loader, calibration)
    patterns = one_or_many(copy)
    flags = _flags(
        scheme=scheme.lower(),
        format=options.format,
        group_size=group_size,
        ignore=options.ignore,
        calibration=None if calibration is None else "SCALES",
        copy=patterns,
        **{"for": options.loader},
    )
    conversion = Conversion(
        src=os.fspath(src),
        revision=revision,
        copy=patterns,
        inputs=[] if calibration is None else [Path(calibration)],
        destination=Destination(os.fspath(dst), force),
        make_plan=lambda source: plan_quantize(source, os.fspath(dst), options),
        settings=repr(replace(options, calibration_file="")),
        command=["quantize", *flags],
        check_weights=lambda source: _static.check_weights(
            options.calibration_file, options.calibration, source.tensors
        ),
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


def _flags(**options: object) -> list[str]:
    """The options that were given, as the command takes them."""
    flags = []
    for name, given in options.items():
        for value in given if isinstance(given, tuple) else (given,):
            if value is not None:
                flags += [f"--{name.replace('_', '-')}", str(value)]
    return flags
