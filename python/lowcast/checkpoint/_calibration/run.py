"""`calibrate`, from its arguments to its files."""

import itertools
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import lowcast
from lowcast._files import activation_scales
from lowcast._files.activation_scales import ActivationScales, Fingerprint
from lowcast._files.figure import open_figure
from lowcast._files.model_files import locate, read_folder
from lowcast._files.model_folder import CONFIG_FILE, ModelFolder
from lowcast.checkpoint import _fingerprints
from lowcast.checkpoint._arguments import AnyPath, choice
from lowcast.checkpoint._calibration import outputs
from lowcast.checkpoint._calibration.plot import draw
from lowcast.checkpoint._calibration.report import CalibrationReport, assess
from lowcast.checkpoint._explain import explained, needing_the_extra
from lowcast.checkpoint._formats import SHARD_STEMS
from lowcast.checkpoint._options import DEFAULT_LENGTH
from lowcast.checkpoint._progress import OnProgress, start_progress
from lowcast.checkpoint._source import Source, read_source

METHODS = ("ifmr", "minmax", "percentile")
DTYPES = ("auto", "float32", "bfloat16", "float16")
DEFAULT_TOKENS = 512 * 512

_MOST_PLOTS = 30


def calibrate(
    model: AnyPath,
    data: AnyPath,
    *,
    output: AnyPath | None = "calibration.json",
    revision: str | None = None,
    field: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    method: str = "ifmr",
    percentile: float | None = None,
    tokens: int = DEFAULT_TOKENS,
    length: int | None = None,
    dtype: str = "auto",
    device: str = "cpu",
    plot: AnyPath | None = None,
    worst: int = 9,
    on_progress: OnProgress | None = None,
) -> CalibrationReport:
    """Runs a model on text, and writes a static int8 scale for each Linear layer's input.

    ``quantize`` takes the file as its ``calibration``. This needs the extra ``lowcast[calibrate]``.

    Args:
        model: A model folder or a hub id.
        data: A file of text, JSON, CSV, Parquet or Arrow, a folder of them, or a hub data set.
        output: The file of scales. With None, they are only in the report.
        revision: A branch, a tag or a commit of a hub model.
        field: The field of each record that holds its text or its chat.
        subset: The configuration of a hub data set that has several.
        split: The split of a hub data set or of a folder. The default is ``train``.
        method: ``ifmr``, ``minmax`` or ``percentile``, as for ``Calibrator``.
        percentile: As for ``Calibrator``.
        tokens: Only so many are used, from the start of the data.
        length: The tokens in one input. The default is 512, or the model's limit if that is less.
        dtype: ``float32``, ``bfloat16`` or ``float16`` to run in, or ``auto`` for the model's.
        device: Where the model runs.
        plot: A .png, .svg or .pdf file in which to draw the inputs that suffer most.
        worst: The number of layers in the plot, 30 at most.
        on_progress: Called with the tokens that are done, and their total. With it, downloads show
            their own progress too.
    """
    method = choice("method", method, METHODS)
    dtype = choice("dtype", str(dtype).removeprefix("torch."), DTYPES)
    for name, count in (("tokens", tokens), ("length", length), ("worst", worst)):
        if count is not None and count < 1:
            raise ValueError(f"{name} must be a positive whole number, not {count!r}")
    new_calibrator = partial(lowcast.Calibrator, method, percentile=percentile)
    new_calibrator().update([0])  # A bad option or environment is better known before a download.

    with needing_the_extra("calibrate"):
        from lowcast.checkpoint._data.find import find_data

        source = find_data(data, field, subset, split)
    named = {"--plot": plot, "--output": output}
    files = {option: Path(path) for option, path in named.items() if path is not None}
    outputs.check_outputs(files, source.files)

    with ExitStack() as stack:
        with needing_the_extra("calibrate"):
            documents = source.documents()
            stack.callback(documents.close)
            first = next(documents)  # Before the slow imports.
            from lowcast.checkpoint._forward.layer_inputs import count_inputs
            from lowcast.checkpoint._forward.quiet import quiet_transformers
            from lowcast.checkpoint._forward.text import read_text

        stack.enter_context(quiet_transformers(keep_bars=on_progress is not None))
        folder = _locate(os.fspath(model), revision)
        path = folder.fetch(CONFIG_FILE).parent
        outputs.check_model_is_spared(files, path)
        render = None if plot is None else stack.enter_context(open_figure(os.fspath(plot)))
        windows, has_more = read_text(
            folder,
            source.name,
            itertools.chain([first], documents),
            tokens=tokens,
            length=length,
            default_length=DEFAULT_LENGTH,
        )
        documents.close()
        total = sum(map(len, windows))

        checkpoint, weights = _read_weights(folder)
        dtype = checkpoint.dtype.name if dtype == "auto" else dtype
        advance = start_progress(on_progress, total)
        counts = count_inputs(
            checkpoint, windows, new_calibrator, advance, dtype=dtype, device=device
        )
        layers = [assess(name, each) for name, each in counts.items() if each.count]
        if not layers:
            raise ValueError(f"{os.fspath(model)}: the text reached no Linear layer")

        report = CalibrationReport(
            # Only the last part of a path, so that it may be published.
            model=folder.hub_id or Path(os.path.normpath(path.absolute())).name,
            revision=folder.commit,
            method=method,
            dtype=dtype,
            tokens=total,
            inputs=len(windows),
            has_more_text=has_more,
            layers=tuple(sorted(layers, key=lambda layer: layer.symmetric.worst_db)),
            unreached=tuple(name for name, each in counts.items() if not each.count),
        )
        if output is not None:
            scales = {layer.name: layer.scales for layer in layers}
            activation_scales.write(
                output, ActivationScales(report.model, method, total, scales, weights)
            )
        if render:
            plotted = report.layers[: min(worst, _MOST_PLOTS)]
            render(lambda figure: draw(figure, report.model, plotted))
    return report


def _locate(model: str, revision: str | None) -> ModelFolder:
    folder = locate(model, revision)
    if isinstance(folder, Path):
        raise ValueError(f"{model}: give the model's folder or its hub id, not a file")
    if CONFIG_FILE not in folder.files:
        raise FileNotFoundError(f"{model}: the model has no {CONFIG_FILE}")
    return folder


def _read_weights(folder: ModelFolder) -> tuple[Source, dict[str, Fingerprint]]:
    """The checkpoint, and the fingerprints of its tensors."""
    from lowcast.checkpoint._forward.pickled import is_pickled, read_pickled

    with explained(f"{folder.name}: cannot load its weights"):
        files = (
            read_pickled(folder) if is_pickled(folder) else read_folder(folder, stems=SHARD_STEMS)
        )
    source = read_source(folder.name, files)
    return source, _fingerprints.of_tensors(tensor.origin for tensor in source.tensors)
