"""The part of a conversion that uses data, from its checks to the plan that writes its result."""

import errno
import hashlib
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version

from rich.filesize import decimal as size

from lowcast._files.model_folder import ModelFolder
from lowcast._files.safetensors import Tensor
from lowcast.checkpoint._data.find import Data
from lowcast.checkpoint._explain import needing_the_extra
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.quiet import quiet_transformers
from lowcast.checkpoint._forward.text import windows_for
from lowcast.checkpoint._forward.windows import batches
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._notes import RESCALED
from lowcast.checkpoint._options import DEFAULT_LENGTH, DataOptions
from lowcast.checkpoint._plan import Fitted, Plan
from lowcast.checkpoint._progress import OnBlock, OnProgress
from lowcast.checkpoint._publish.copies import is_adapter
from lowcast.checkpoint._report import Fitting
from lowcast.checkpoint._run.destination import Destination
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import ChangedTensor
from lowcast.checkpoint._with_data.blocks import Layers, fit_blocks, measure_held_out
from lowcast.checkpoint._with_data.estimate import Workload
from lowcast.checkpoint._with_data.split import Split, count, least_tokens, split, tokens_to_read
from lowcast.checkpoint._with_data.state import State

_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


@dataclass
class DataFitter:
    """A `Fitter`. It reads the data once, in `prepare`, since that may be a pipe."""

    data: Data
    options: DataOptions
    with_offset: bool
    destination: Destination
    make_plan: Callable[[Source, Fitted], Plan]
    on_block: OnBlock | None
    _text: Split = field(init=False)
    _fitting: Fitting = field(init=False)

    def prepare(self, plan: Plan, folder: ModelFolder) -> Fitting:
        if any(map(is_adapter, plan.report.copied_files)):
            self.options = replace(self.options, rescale=False)  # It must still fit the model.
        with quiet_transformers(keep_bars=False):
            model = BlockModel(plan.source, device=self.options.device)
            _layers_to_fit(model, plan)
            self._text, length = self._read(folder, least_tokens(model.hidden_size))
        workload = _workload(model, plan, self._text)
        if (room := self.destination.room()) < workload.disk_bytes:
            advice = f"needs about {size(workload.disk_bytes)}, and its disk has {size(room)} free"
            raise OSError(errno.ENOSPC, advice, str(self.destination.work_folder))
        self._fitting = Fitting(
            tokens=workload.tokens,
            held_out_tokens=count(self._text.held_out),
            length=length,
            device=self.options.device,
            blocks=model.block_count,
            memory_bytes=workload.memory_bytes,
            disk_bytes=workload.disk_bytes,
        )
        return self._fitting

    def fit(self, plan: Plan, source_identity: object) -> tuple[Plan, str]:
        with quiet_transformers(keep_bars=False):
            model = BlockModel(plan.source, device=self.options.device)
            layers = _layers_to_fit(model, plan)
            fingerprint = self._fingerprint(source_identity, plan)
            state = State(self.destination.fitting, fingerprint, model.block_count)
            fitting = replace(self._fitting, resumed_blocks=state.finished)
            if not state.finished:
                _rehearse(plan)
            with state.using_scratch():
                progress = self._progress("fitting")
                settings = self.with_offset, self.options.rescale
                fit_blocks(model, layers, self._text.fitted, state, progress, *settings)
            fitted, vectors = state.layers(), state.vectors()
            plan = self.make_plan(_with_vectors(plan.source, vectors), fitted)
            if (held_out := state.held_out()) is None:
                with state.using_scratch():
                    held_out = measure_held_out(
                        model,
                        BlockModel(plan.source, device=self.options.device) if vectors else model,
                        plan.layers(),
                        fitted,
                        self._text,
                        state.scratch,
                        self._progress("measuring"),
                        self.with_offset,
                    )
                state.save_held_out(held_out)
        is_rescaled = any(layer.is_rescaled for layer in fitted.values())
        fitting = replace(fitting, is_rescaled=is_rescaled)
        notes = (*plan.report.notes, *[RESCALED] * is_rescaled)
        report = replace(plan.report, fitting=fitting, held_out=held_out, notes=notes)
        return replace(plan, report=report), state.identity()

    def _read(self, folder: ModelFolder, least: int) -> tuple[Split, int]:
        """The text, and the most tokens that a window may have."""
        limit = self.options.tokens
        if limit < least:
            raise ValueError(f"--tokens {limit} is too few; this model needs at least {least:,}")
        cutter = windows_for(folder, self.options.length, DEFAULT_LENGTH)
        with needing_the_extra("--data"), closing(self.data.documents()) as documents:
            windows, _ = cutter.first(documents, tokens_to_read(limit))
        if count(windows) < least:
            raise ValueError(
                f"{self.data.name}: {count(windows):,} tokens are too few to fit weights on; "
                f"this model needs at least {least:,}"
            )
        return split(windows, limit, cutter.opening), cutter.length

    def _fingerprint(self, source_identity: object, plan: Plan) -> str:
        """Of what the results depend on. A run that outgrows its device may go on on another."""
        layers = [(name, each.scheme, each.dtype) for name, each in plan.layers().items()]
        libraries = [version(name) for name in ("torch", "transformers")]
        parts = self._text.fitted, self._text.held_out
        lengths = [list(map(len, windows)) for windows in parts]
        settings = self.with_offset, self.options.rescale
        facts = source_identity, layers, settings, libraries, lengths
        digest = hashlib.sha256(ascii(facts).encode())
        for windows in parts:
            digest.update(b"".join(window.tobytes() for window in windows))
        return digest.hexdigest()

    def _progress(self, stage: str) -> OnProgress | None:
        return partial(self.on_block, stage) if self.on_block else None


def _with_vectors(source: Source, vectors: Mapping[str, Tensor]) -> Source:
    tensors = [
        ChangedTensor(each, vectors[each.name]) if each.name in vectors else each
        for each in source.tensors
    ]
    return replace(source, tensors=tensors)


def _layers_to_fit(model: BlockModel, plan: Plan) -> Layers:
    """Not one that several blocks share, which the inputs of one would fit badly to the others."""
    in_blocks = {name for index in range(model.block_count) for name in model.layer_names(index)}
    layers: dict[str, PlannedLayer] = {
        name: replace(layer, input_scales=None)
        for name, layer in plan.layers().items()
        if name in in_blocks and name not in model.shared_layers
    }
    if not layers:
        raise ValueError(
            f"{plan.source.name}: each layer to be quantized is outside the model's blocks or is "
            "shared by them, so data cannot improve it; leave out --data"
        )
    return layers


def _workload(model: BlockModel, plan: Plan, text: Split) -> Workload:
    layers, report = model.layers, plan.report
    return Workload(
        blocks=[
            [layers[name] for name in model.layer_names(index)]
            for index in range(model.block_count)
        ],
        hidden_size=model.hidden_size,
        tokens=count(text.fitted),
        experts_per_token=plan.source.setting(*_EXPERTS_PER_TOKEN) or 1,
        scores_per_token=model.heads_with_scores * max(map(len, text.fitted)),
        batch_tokens=max(batch.size for batch in batches(text.fitted)),
        output_bytes=report.output_bytes,
        quantized_bytes=report.output_bytes - sum(kept.bytes for kept in report.kept),
    )


def _rehearse(plan: Plan) -> None:
    """Converts without data and keeps nothing, so that a bad weight is found now, not in hours."""
    for job in plan.jobs():
        for span in job.spans():
            job.run(*span)
