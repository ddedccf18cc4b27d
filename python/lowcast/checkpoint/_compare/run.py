"""A comparison, from its arguments to its result."""

import math
import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import lowcast
from lowcast._files.figure import open_figure
from lowcast._files.model_files import ModelFiles, open_model
from lowcast.checkpoint._arguments import AnyPath
from lowcast.checkpoint._compare.candidates import FORMAT_CANDIDATES
from lowcast.checkpoint._compare.checkpoint_schemes import as_checkpoint, read_schemes
from lowcast.checkpoint._compare.comparison import Comparison
from lowcast.checkpoint._compare.measure import MeasuredWeight, measure
from lowcast.checkpoint._compare.plot import draw
from lowcast.checkpoint._compare.weights import find_weights
from lowcast.checkpoint._formats import SHARD_STEMS
from lowcast.checkpoint._progress import OnProgress, start_progress


def compare(
    src: AnyPath,
    *,
    group_size: int | None = None,
    asymmetric: bool | None = None,
    revision: str | None = None,
    plot: AnyPath | None = None,
    on_progress: OnProgress | None = None,
) -> Comparison:
    """Quantizes every weight matrix of a model in each scheme, and measures the size and the error.

    It writes no model, and holds one matrix at a time.

    Args:
        src: A model folder, a hub id, or a safetensors or .npy file.
        group_size, asymmetric: For ``w4a16`` and ``w8a16``, as in ``quantize``.
        revision: For a hub id, the branch, tag or commit. The default is ``main``.
        plot: A .png, .svg or .pdf file in which to draw the error by layer.
        on_progress: Called with the count of weights' values that are done, and their total.
    """
    source = os.fspath(src)
    with ExitStack() as stack:
        # Whatever is wrong with the arguments or the environment is better known before a download.
        render = None if plot is None else stack.enter_context(open_figure(os.fspath(plot)))
        target, threads = lowcast.active_target(), lowcast.get_num_threads()
        options = read_schemes(group_size, asymmetric)
        model = open_model(source, revision=revision, stems=SHARD_STEMS)
        checkpoint = as_checkpoint(source, model, options)
        if plot is not None:
            _refuse_to_replace_input(Path(plot), source, model)
        weights, left_out = find_weights(checkpoint.tensors)
        schemes = [*FORMAT_CANDIDATES, *checkpoint.candidates]
        total = sum(math.prod(weight.tensor.shape) for weight in weights)
        advance = start_progress(on_progress, total)
        layers = []
        for weight in weights:
            name = weight.tensor.name
            exact = [scheme for scheme, plan in checkpoint.plans.items() if name in plan.repacked]
            result = measure(weight, schemes, checkpoint.parts.get(name), advance, exact)
            if isinstance(result, MeasuredWeight):
                layers.append(result)
            else:
                left_out.append(result)
        if not layers:
            reasons = Counter(item.reason for item in left_out).items()
            why = "; ".join(f"{n:,} tensor{'' if n == 1 else 's'}: {text}" for text, n in reasons)
            raise ValueError(f"{source}: no weight matrix to compare ({why or 'no tensors'})")
        comparison = Comparison(
            source=source,
            revision=model.folder.commit if model.folder else None,
            schemes=schemes,
            plans=checkpoint.plans,
            layers=layers,
            left_out=left_out,
            unread_files=model.unread_files,
            target=target,
            threads=threads,
        )
        if render:
            render(lambda figure: draw(figure, comparison))
    return comparison


def _refuse_to_replace_input(plot: Path, source: str, model: ModelFiles) -> None:
    for path in model.folder.fetched.values() if model.folder else [Path(source)]:
        if plot.exists() and plot.samefile(path):
            raise ValueError(f"--plot {plot}: it would replace the input {path}")
