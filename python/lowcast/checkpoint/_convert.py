"""The two conversions, from their arguments to the finished folder."""

import errno
import hashlib
import io
import json
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

import lowcast
from lowcast._files.atomic_write import atomic_write
from lowcast._files.model_files import open_model
from lowcast._sqnr import sqnr_db
from lowcast.checkpoint._options import read_options
from lowcast.checkpoint._plan import Plan, plan_dequantize, plan_quantize
from lowcast.checkpoint._report import Report
from lowcast.checkpoint._run.destination import Destination
from lowcast.checkpoint._run.stream import Errors, write_shard
from lowcast.checkpoint._source import CONFIG_FILE, Source, read_source
from lowcast.checkpoint._values import MODEL_DTYPES

_Path = str | os.PathLike[str]
_OnPlan = Callable[[Report], object]
_OnProgress = Callable[[int, int], object]

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def quantize(
    src: _Path,
    dst: _Path,
    scheme: str,
    *,
    format: str = "compressed-tensors",
    group_size: int | None = None,
    ignore: str | Iterable[str] = (),
    calibration: _Path | None = None,
    loader: str | None = None,
    force: bool = False,
    dry_run: bool = False,
    on_plan: _OnPlan | None = None,
    on_progress: _OnProgress | None = None,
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
        force: Replace an existing ``dst``, once the new one is complete.
        dry_run: Return the plan, having read only headers, and write nothing.
        on_plan: Called with the plan before any weight is downloaded or read.
        on_progress: Called with the bytes of the source that are done, and their total.
    """
    options = read_options(scheme, format, group_size, ignore, loader, calibration)
    inputs = [] if calibration is None else [Path(calibration)]
    conversion = _Conversion(
        src,
        Destination(os.fspath(dst), force),
        lambda source: plan_quantize(source, os.fspath(dst), options),
        repr(replace(options, calibration_file="")),
    )
    return conversion.run(inputs, dry_run, on_plan, on_progress)


def dequantize(
    src: _Path,
    dst: _Path,
    dtype: DTypeLike | None = None,
    *,
    force: bool = False,
    dry_run: bool = False,
    on_plan: _OnPlan | None = None,
    on_progress: _OnProgress | None = None,
) -> Report:
    """Writes a plain float copy of a model that ``quantize`` wrote, or of an FP8 checkpoint.

    Args:
        dtype: ``bfloat16``, ``float16`` or ``float32``. The default is the model's own.

    The other arguments are those of ``quantize``.
    """
    name = dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name
    if name is not None and name not in MODEL_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(MODEL_DTYPES)}, got {dtype!r}")
    conversion = _Conversion(
        src,
        Destination(os.fspath(dst), force),
        lambda source: plan_dequantize(source, os.fspath(dst), MODEL_DTYPES.get(name or "")),
        f"dequantize to {name}",
    )
    return conversion.run([], dry_run, on_plan, on_progress)


class _Conversion:
    def __init__(
        self, src: _Path, destination: Destination, plan: Callable[[Source], Plan], options: str
    ) -> None:
        self._src = os.fspath(src)
        self._destination = destination
        self._make_plan = plan
        self._options = options
        self._planned_for = ""  # The fingerprint of the source as the plan saw it.

    def run(
        self,
        inputs: list[Path],
        dry_run: bool,
        on_plan: _OnPlan | None,
        on_progress: _OnProgress | None,
    ) -> Report:
        lowcast.active_target(), lowcast.get_num_threads()  # A bad variable fails here, early.
        folders = [Path(self._src)] if self._src and Path(self._src).exists() else []
        self._destination.check([*folders, *inputs])
        plan, remote = self._plan(download=False)
        if on_plan:
            on_plan(plan.report)
        if dry_run:
            return plan.report
        if remote:
            del plan  # Two plans of a large model would double the memory.
            plan, _ = self._plan(download=True)
        source = plan.source
        files = {name: source.fetch(name) for name in (*source.copied_files, CONFIG_FILE)}
        self._destination.check([files[CONFIG_FILE].parent, *source.shards, *files.values()])

        start = time.perf_counter()
        with self._destination.open():
            try:
                errors, resumed = self._write(plan, files, on_progress)
            except ValueError:
                # Mending the source changes it, and then no finished shard is of use.
                self._destination.discard()
                raise
            except OSError as error:
                if error.errno not in _OUT_OF_SPACE:
                    raise
                advice = f"{error.strerror}. Make room, and run the same command to go on"
                raise OSError(error.errno, advice, str(self._destination.work_folder)) from error
            self._destination.publish()
        report = replace(plan.report, written=True, resumed_shards=resumed)
        return replace(_with_errors(report, errors), seconds=time.perf_counter() - start)

    def _plan(self, *, download: bool) -> tuple[Plan, bool]:
        model = open_model(self._src, download=download)
        source = read_source(self._src, model)
        if not model.remote:
            self._planned_for = self._fingerprint(source)
        return self._make_plan(source), model.remote

    def _fingerprint(self, source: Source) -> str:
        """Changes with whatever the bytes of a shard depend on."""
        statuses = [(path.name, path.stat()) for path in source.shards]
        # The time of the last change of status is one that no tool can set back.
        shards = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in statuses]
        state = (lowcast.__version__, self._options, source.settings_digest, shards)
        return hashlib.sha256(ascii(state).encode()).hexdigest()

    def _write(
        self, plan: Plan, files: dict[str, Path], on_progress: _OnProgress | None
    ) -> tuple[Errors, int]:
        destination, fingerprint = self._destination, self._planned_for
        finished = destination.resume(plan.shards, fingerprint)
        sizes = {
            shard: sum(job.values.stored_bytes for job in jobs)
            for shard, jobs in plan.shards.items()
        }
        done, total = sum(sizes[shard] for shard in finished), sum(sizes.values())

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if on_progress:
                on_progress(done, total)

        advance(0)
        # First, since one that cannot be read should not cost the wait for the shards.
        for name in plan.source.copied_files:
            (destination.output / name).parent.mkdir(parents=True, exist_ok=True)
            with (
                files[name].open("rb") as original,
                atomic_write(destination.output / name) as copy,
            ):
                shutil.copyfileobj(original, copy)
        errors: Errors = {}
        for shard, jobs in plan.shards.items():
            if shard in finished:
                errors |= finished[shard]
            else:
                of_shard = write_shard(destination.output / shard, jobs, advance)
                destination.record(shard, fingerprint, of_shard)
                errors |= of_shard
        if self._fingerprint(plan.source) != fingerprint:
            raise ValueError(f"{self._src}: the source changed while it was read")
        for name, document in plan.documents.items():
            with atomic_write(destination.output / name) as file:
                text = io.TextIOWrapper(file, "ascii")
                json.dump(document, text, indent=2)
                text.write("\n")
                text.detach()
        return errors, len(finished)


def _with_errors(report: Report, errors: Errors) -> Report:
    if not errors:
        return report
    layers = tuple(replace(layer, sqnr_db=sqnr_db(*errors[layer.name])) for layer in report.layers)
    signal, noise = map(math.fsum, zip(*errors.values(), strict=True))
    return replace(report, layers=layers, sqnr_db=sqnr_db(signal, noise))
