"""The part of a conversion that uses data, from its checks to the plan that writes its result."""

import errno
import hashlib
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version

from rich.filesize import decimal as size

from lowcast._files.model_folder import ModelFolder
from lowcast._files.remote_shards import fit_in_cache
from lowcast._files.safetensors import Tensor
from lowcast.checkpoint._data.find import Data
from lowcast.checkpoint._explain import needing_the_extra
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.quiet import quiet_transformers
from lowcast.checkpoint._forward.text import windows_for
from lowcast.checkpoint._kv_cache import Caches, CacheScales, scale_for, with_scales
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._notes import RESCALED
from lowcast.checkpoint._options import DEFAULT_LENGTH, DataOptions, Options
from lowcast.checkpoint._plan import Plan
from lowcast.checkpoint._planned_model import Fitted
from lowcast.checkpoint._progress import OnBlock, OnProgress
from lowcast.checkpoint._publish.copies import is_adapter
from lowcast.checkpoint._report import Fitting, HeldOut, Report
from lowcast.checkpoint._run.destination import Destination
from lowcast.checkpoint._run.runner import Runner
from lowcast.checkpoint._run.shards import rehearse
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import ChangedTensor, DType
from lowcast.checkpoint._with_data.blocks import Layers, fit_blocks
from lowcast.checkpoint._with_data.budget import Assigned, Budget
from lowcast.checkpoint._with_data.choice import choose_layers, traced_batches
from lowcast.checkpoint._with_data.estimate import workload_of
from lowcast.checkpoint._with_data.results import FittedModel
from lowcast.checkpoint._with_data.split import Split, count, least_tokens, split, tokens_to_read
from lowcast.checkpoint._with_data.state import State


@dataclass
class DataFitter:
    """A `Fitter`. It reads the data once, in `prepare`, since that may be a pipe."""

    data: Data
    settings: DataOptions
    options: Options
    destination: Destination
    make_plan: Callable[[Source, Options, Fitted | None], Plan]
    on_block: OnBlock | None
    _text: Split = field(init=False)
    _fitting: Fitting = field(init=False)
    _rescale: bool = field(init=False)
    _runner: Runner = field(init=False)

    def prepare(self, plan: Plan, folder: ModelFolder, runner: Runner) -> Report:
        self._runner = runner
        budget = self._budget(plan)
        if budget and plan.source.remote and not fit_in_cache([plan.source.remote]):
            raise ValueError(
                f"{plan.source.name}: --size reads the whole model for each input, and the hub's "
                "cache has no room for it; download it to a larger disk, and name that folder"
            )
        report = budget.planned(plan.report) if budget else plan.report
        with quiet_transformers(keep_bars=False):
            model = self._model(plan.source)
            _layers_to_fit(model, plan)
            if self.options.kv_cache:
                scales = 2 * len(model.watch_caches()) * plan.source.dtype.itemsize
                report = replace(report, output_bytes=report.output_bytes + scales)
            self._text, length = self._read(folder, least_tokens(model.hidden_size))
        # An adapter must still fit the model, and a norm that several blocks share could suit the
        # factors of only one.
        has_adapter = any(map(is_adapter, report.copied_files))
        self._rescale = self.settings.rescale and not (has_adapter or model.shared_layers)
        # Factors would change the codes that a quantized source's layers keep.
        self._rescale &= not any(layer.repacked for layer in report.layers)
        traced = traced_batches(self._text.fitted) if budget else []
        workload = workload_of(model, plan.source, report, self._text, traced)
        if (room := self.destination.room()) < workload.disk_bytes:
            advice = f"needs about {size(workload.disk_bytes)}, and its disk has {size(room)} free"
            raise OSError(errno.ENOSPC, advice, str(self.destination.work_folder))
        self._fitting = Fitting(
            tokens=workload.tokens,
            held_out_tokens=count(self._text.held_out),
            length=length,
            device=self.settings.device,
            blocks=model.block_count,
            memory_bytes=workload.memory_bytes,
            disk_bytes=workload.disk_bytes,
        )
        return replace(report, fitting=self._fitting)

    def fit(self, plan: Plan, source_identity: object) -> tuple[Plan, str]:
        source, budget, group_size = plan.source, self._budget(plan), plan.report.group_size
        fingerprint = self._fingerprint(source_identity, plan, budget)
        self.destination.refuse_other_fit(fingerprint)
        with quiet_transformers(keep_bars=False):
            model = self._model(source)
            state = State(self.destination.fitting, fingerprint, model.block_count)
            if not state.finished:
                rehearse(plan, self._runner)
            options, notes = self._choose(model, budget, state) if budget else (self.options, [])
            plan = self.make_plan(source, options, None) if budget else plan
            fitting = replace(self._fitting, resumed_blocks=state.finished)
            fit_blocks(
                model,
                _layers_to_fit(model, plan),
                self._text.fitted,
                state,
                self._runner,
                self._progress("fitting"),
                with_offset=options.writer.input_offset,
                rescale=self._rescale,
            )
            fitted = state.layers()
            plan, held_out = self._finish(model, source, options, fitted, state)
        fitting = replace(fitting, is_rescaled=any(layer.is_rescaled for layer in fitted.values()))
        report = replace(
            plan.report,
            group_size=group_size,
            fitting=fitting,
            held_out=held_out,
            notes=(*plan.report.notes, *notes, *[RESCALED] * fitting.is_rescaled),
        )
        return replace(plan, report=report), state.identity()

    def _model(self, source: Source) -> BlockModel:
        return BlockModel(
            source, device=self.settings.device, runs_elsewhere=not self._runner.is_local
        )

    def _budget(self, plan: Plan) -> Budget | None:
        def replan(assigned: Assigned) -> Plan:
            return self.make_plan(plan.source, replace(self.options, assigned=assigned), None)

        return None if self.options.size is None else Budget(plan, self.options, replan)

    def _choose(self, model: BlockModel, budget: Budget, state: State) -> tuple[Options, list[str]]:
        """The options with each layer's scheme, and the notes that tell of that."""
        arguments = model, budget, self._text.fitted, self._runner, self._progress("choosing")
        with_offset = self.options.writer.input_offset
        widened = state.choice(partial(choose_layers, *arguments, with_offset=with_offset))
        return replace(self.options, assigned=budget.assigned(widened)), [budget.note(widened)]

    def _finish(
        self, model: BlockModel, source: Source, options: Options, fitted: Fitted, state: State
    ) -> tuple[Plan, HeldOut]:
        """The plan that writes the fitted blocks, and how good the result is."""
        vectors = state.vectors()
        source = _with_vectors(source, vectors)
        plan = self.make_plan(source, options, fitted)
        rescaled = self._model(source) if vectors else model
        result = FittedModel(model, rescaled, plan.layers(), fitted, options.writer.input_offset)
        caches = self._caches(result, source.dtype, state) if options.kv_cache else {}
        arguments = self._text, caches, self._runner, self._progress("measuring")
        name = "held-out-with-caches" if caches else "held-out"
        held_out = HeldOut(**state.result(name, lambda: asdict(result.held_out(*arguments))))
        if caches:
            plan = self.make_plan(with_scales(source, caches), options, fitted)
        return plan, held_out

    def _caches(self, result: FittedModel, dtype: DType, state: State) -> Caches:
        """An attention that reads another's cache must decode it with that one's scales."""
        owners, *_ = [model.watch_caches() for model in {result.source, result.rescaled}]
        arguments = self._text.fitted, self._runner, self._progress("calibrating")
        peaks = state.result("caches", partial(result.cache_peaks, *arguments))
        return {
            attention: CacheScales(*(scale_for(amax, dtype) for amax in peaks[owner]))
            for attention, owner in owners.items()
        }

    def _read(self, folder: ModelFolder, least: int) -> tuple[Split, int]:
        """The text, and the most tokens that a window may have."""
        limit = self.settings.tokens
        if limit < least:
            raise ValueError(f"--tokens {limit} is too few; this model needs at least {least:,}")
        cutter = windows_for(folder, self.settings.length, DEFAULT_LENGTH)
        with needing_the_extra("--data"), closing(self.data.documents()) as documents:
            windows, _ = cutter.first(documents, tokens_to_read(limit))
        if count(windows) < least:
            raise ValueError(
                f"{self.data.name}: {count(windows):,} tokens are too few to fit weights on; "
                f"this model needs at least {least:,}"
            )
        return split(windows, limit, cutter.opening), cutter.length

    def _fingerprint(self, source_identity: object, plan: Plan, budget: Budget | None) -> str:
        """Of what the results depend on. A run that outgrows its device may go on on another."""
        layers = [(name, each.scheme, each.dtype) for name, each in plan.layers().items()]
        libraries = [version(name) for name in ("torch", "transformers")]
        parts = self._text.fitted, self._text.held_out
        lengths = [list(map(len, windows)) for windows in parts]
        choices = budget and (budget.room, list(budget.choices))
        settings = self.options.writer.input_offset, self._rescale, choices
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
