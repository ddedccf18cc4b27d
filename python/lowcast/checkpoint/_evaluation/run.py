"""`evaluate`, from its arguments to its result."""

import errno
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from lowcast._files.figure import open_figure
from lowcast._files.model_folder import CONFIG_FILE
from lowcast.checkpoint._arguments import AnyPath
from lowcast.checkpoint._calibration import outputs
from lowcast.checkpoint._evaluation.checkpoints import Checkpoint
from lowcast.checkpoint._evaluation.plot import draw
from lowcast.checkpoint._evaluation.report import EvaluatedModel, Evaluation
from lowcast.checkpoint._explain import explained, needing_the_extra
from lowcast.checkpoint._options import DEFAULT_LENGTH
from lowcast.checkpoint._progress import OnBlock, OnProgress
from lowcast.checkpoint._run.choice import open_runner
from lowcast.checkpoint._run.runner import Runner
from lowcast.checkpoint._streamed import Array

DEFAULT_TOKENS = 16384


def evaluate(
    src: AnyPath,
    quantized: AnyPath | Iterable[AnyPath],
    data: AnyPath,
    *,
    revision: str | None = None,
    field: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    tokens: int = DEFAULT_TOKENS,
    length: int | None = None,
    device: str = "cpu",
    ray: str | None = None,
    plot: AnyPath | None = None,
    on_block: OnBlock | None = None,
    on_progress: OnProgress | None = None,
) -> Evaluation:
    """Measures how far the outputs of quantized checkpoints are from their source's, on text.

    The models run in float32, a block at a time, and each layer's input and the KV cache are
    rounded as the checkpoint's config says. This needs the extra ``lowcast[calibrate]``.

    Args:
        src: The model that the others were made from: a folder or a hub id.
        quantized: One checkpoint or several, in float or as ``dequantize`` takes them.
        data: As for ``calibrate``, and so are ``field``, ``subset``, ``split`` and ``length``.
        revision: If ``src`` is a hub id, its branch, tag or commit.
        tokens: Only so many are used, from the start of the data.
        device: Where the models run.
        ray: The address of a Ray cluster whose nodes each take a share of the text, or ``auto``
            for the running one. It needs the extra ``lowcast[ray]``.
        plot: A .png, .svg or .pdf file in which to draw size against divergence, and the error
            after each block.
        on_block: Called with ``"measuring"``, the blocks that are done and their total.
        on_progress: Called after the blocks with the inputs whose outputs have been compared, and
            their total.
    """
    names = [quantized] if isinstance(quantized, str | os.PathLike) else list(quantized)
    if not names:
        raise ValueError("there is no checkpoint to measure")
    for name, count in (("tokens", tokens), ("length", length)):
        if count is not None and count < 1:
            raise ValueError(f"{name} must be a positive whole number, not {count!r}")
    with needing_the_extra("eval"):
        from lowcast.checkpoint._data.find import find_data

        text = find_data(data, field, subset, split)
    with ExitStack() as stack:
        runner = stack.enter_context(open_runner(ray, str(device)))
        original = Checkpoint(os.fspath(src), runner, revision)
        others = [Checkpoint(os.fspath(name), runner) for name in names]
        for other in others:
            other.check_activations()
        runner.check([each.source for each in (original, *others)])
        if plot is not None:
            _spare_inputs(Path(plot), text.files, [original, *others])
        render = None if plot is None else stack.enter_context(open_figure(os.fspath(plot)))
        with needing_the_extra("eval"), closing(text.documents()) as documents:
            first = next(documents)  # Before the slow imports.
            from lowcast.checkpoint._forward.quiet import quiet_transformers
            from lowcast.checkpoint._forward.text import read_text

            stack.enter_context(quiet_transformers(keep_bars=on_block is not None))
            windows, has_more = read_text(
                original.folder,
                text.name,
                itertools.chain([first], documents),
                tokens=tokens,
                length=length,
                default_length=DEFAULT_LENGTH,
            )
        on_blocks = on_block and partial(on_block, "measuring")
        measured = _measure(original, others, windows, runner, on_blocks, on_progress)
        evaluation = Evaluation(
            source=original.size(original.source),
            checkpoints=measured,
            tokens=sum(map(len, windows)),
            inputs=len(windows),
            length=max(map(len, windows)),
            has_more_text=has_more,
        )
        if render:
            render(lambda figure: draw(figure, evaluation))
    return evaluation


@contextmanager
def _naming_a_full_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        place = f"TMPDIR, which is {tempfile.gettempdir()}"
        raise OSError(f"{error.strerror}; activations and shards need room in {place}") from None


def _spare_inputs(plot: Path, data: Iterable[Path], checkpoints: Iterable[Checkpoint]) -> None:
    outputs.check_outputs({"--plot": plot}, data)
    for checkpoint in checkpoints:
        outputs.check_model_is_spared({"--plot": plot}, checkpoint.folder.fetch(CONFIG_FILE).parent)


def _measure(
    original: Checkpoint,
    others: Sequence[Checkpoint],
    windows: Sequence[Array],
    runner: Runner,
    on_blocks: OnProgress | None,
    on_outputs: OnProgress | None,
) -> tuple[EvaluatedModel, ...]:
    from lowcast.checkpoint._evaluation.candidates import as_stored
    from lowcast.checkpoint._evaluation.measure import measure
    from lowcast.checkpoint._evaluation.models import cache_scales, layer_roundings, load_models
    from lowcast.checkpoint._forward.model import BlockModel
    from lowcast.checkpoint._forward.windows import batches

    build = partial(BlockModel, device=runner.device or "cpu", runs_elsewhere=not runner.is_local)
    source, *models = load_models([original, *others], build)
    for other in others:
        other.refuse_additions(original.source)
    roundings = list(map(layer_roundings, others, models))
    caches = list(map(cache_scales, others, models))
    candidates = list(map(as_stored, models, roundings, caches))
    with (
        runner.working([each.source for each in (original, *others)], None),
        explained(f"{original.source.name}: cannot run the models on the text"),
        _naming_a_full_disk(),
    ):
        qualities = measure(
            source,
            candidates,
            batches(windows),
            runner,
            on_progress=on_blocks,
            on_outputs=on_outputs,
        )
    return tuple(
        EvaluatedModel(other.size(original.source), quality, len(rounded), len(cached))
        for other, quality, rounded, cached in zip(
            others, qualities, roundings, caches, strict=True
        )
    )
