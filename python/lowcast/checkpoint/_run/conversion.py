"""One conversion, from opening its source to the finished folder."""

import errno
import hashlib
import io
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Protocol

import lowcast
from lowcast._files.atomic_write import atomic_write
from lowcast._files.model_files import ModelFiles, open_model, read_folder
from lowcast._files.model_folder import CONFIG_FILE, ModelFolder
from lowcast._ops.sqnr import sqnr_db
from lowcast.checkpoint._formats import SHARD_STEMS
from lowcast.checkpoint._local_paths import keys_with_local_paths
from lowcast.checkpoint._plan import Plan
from lowcast.checkpoint._progress import OnProgress
from lowcast.checkpoint._publish import permissions
from lowcast.checkpoint._publish.copies import CARD_FILE, Copies, choose_copies
from lowcast.checkpoint._report import Report
from lowcast.checkpoint._run.choice import open_runner
from lowcast.checkpoint._run.destination import Destination
from lowcast.checkpoint._run.runner import Runner
from lowcast.checkpoint._run.shards import write_shards
from lowcast.checkpoint._run.stream import Errors
from lowcast.checkpoint._source import Source, read_source

OnPlan = Callable[[Report], object]

_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Fitter(Protocol):
    """Chooses the codes from data, before any shard is written."""

    def prepare(self, plan: Plan, folder: ModelFolder, runner: Runner) -> Report:
        """Reads the data, refuses all that it can without the weights, and gives the plan."""

    def fit(self, plan: Plan, source_identity: object) -> tuple[Plan, str]:
        """The plan that writes the result, and a text that changes with that result."""


@dataclass(frozen=True)
class _Work:
    plan: Plan
    copies: Copies
    model: ModelFiles

    @property
    def source_identity(self) -> tuple[object, ...]:
        stamps = [(file, self.copies.folder.identity(file)) for file in self.model.weight_files]
        return lowcast.__version__, self.plan.source.settings_digest, stamps


@dataclass(frozen=True)
class Conversion:
    src: str
    revision: str | None
    copy: Sequence[str]
    # What is read beside the source.
    inputs: Sequence[Path]
    destination: Destination
    make_plan: Callable[[Source], Plan]
    # Changes with every option that the bytes of a shard depend on.
    settings: str
    # For the model card: the subcommand and its options, with no path.
    command: Sequence[str]
    # For what the headers cannot tell. It is called once the tensors can be read.
    check_weights: Callable[[Source], object] = lambda source: None
    fitter: Fitter | None = None
    # Where the fitter runs the model.
    device: str | None = None
    # The address of the cluster that does the work, if this process is not to.
    ray: str | None = None

    def run(self, dry_run: bool, on_plan: OnPlan | None, on_progress: OnProgress | None) -> Report:
        lowcast.active_target(), lowcast.get_num_threads()  # A bad variable fails here, early.
        folders = [Path(self.src)] if self.src and Path(self.src).exists() else []
        self.destination.check([*folders, *self.inputs])
        with open_runner(self.ray, self.device) as runner:
            src = runner.as_seen_by_workers(self.src)
            work = self._plan(
                open_model(src, revision=self.revision, download=False, stems=SHARD_STEMS)
            )
            planned = self._prepare(work, runner, dry_run)
            if on_plan:
                on_plan(planned)
            if dry_run:
                return planned
            if remote := work.model.remote:
                model, was_fitting = work.model, self._fitter_for(work) is not None
                work.copies.fetch(quantized_source=work.plan.source.quantization is not None)
                folder = work.copies.folder
                del work, planned  # Two plans of a large model would double the memory.
                if runner.downloads_first(remote):
                    del model
                    model = read_folder(folder, stems=SHARD_STEMS)
                work = self._plan(replace(model, is_readable=True))
                if not was_fitting and (fitter := self._fitter_for(work)):
                    fitter.prepare(work.plan, folder, runner)  # The headers promised too much.
            return self._carry_out(work, runner, on_progress)

    def _prepare(self, work: _Work, runner: Runner, dry_run: bool) -> Report:
        """Refuses all that it can without the weights, and gives the plan."""
        folder, copies = work.copies.folder, work.copies
        self.destination.check_contents(copies.copied)
        if not folder.remote:
            copies.fetch(quantized_source=work.plan.source.quantization is not None)
        fitter = self._fitter_for(work)
        if not (fitter or dry_run):
            self.destination.refuse_other_fit(None)
        runner.check([work.plan.source])
        planned = fitter.prepare(work.plan, folder, runner) if fitter else work.plan.report
        return replace(planned, cluster=runner.cluster())

    def _carry_out(self, work: _Work, runner: Runner, on_progress: OnProgress | None) -> Report:
        folder, destination = work.copies.folder, self.destination
        destination.check([folder.fetch(CONFIG_FILE).parent, *folder.fetched.values()])
        self.check_weights(work.plan.source)
        start = time.perf_counter()
        with destination.open():
            try:
                with runner.working([work.plan.source], destination.scratch):
                    work, fit_identity = self._fit(work)
                    errors, resumed = self._write(work, fit_identity, runner, on_progress)
            except OSError as error:
                if error.errno not in _OUT_OF_SPACE:
                    raise
                advice = f"{error.strerror}. Make room, and run the same command to go on"
                raise OSError(error.errno, advice, str(destination.work_folder)) from error
            destination.publish()
        report = replace(
            work.plan.report, written=True, resumed_shards=resumed, cluster=runner.cluster()
        )
        return replace(_with_errors(report, errors), seconds=time.perf_counter() - start)

    def _plan(self, model: ModelFiles) -> _Work:
        source = read_source(self.src, model)
        folder = model.folder
        assert folder is not None
        quantizing = self.command[0] == "quantize"
        copies = choose_copies(folder, model.weight_files, self.copy, quantizing=quantizing)
        return _Work(_with_files(self.make_plan(source), copies), copies, model)

    def _fitter_for(self, work: _Work) -> Fitter | None:
        return self.fitter if work.plan.uses_data else None

    def _fit(self, work: _Work) -> tuple[_Work, str]:
        if (fitter := self._fitter_for(work)) is None:
            return work, ""
        with self._refusing_changes(work):
            plan, identity = fitter.fit(work.plan, work.source_identity)
        return replace(work, plan=_with_files(plan, work.copies)), identity

    def _write(
        self, work: _Work, fit_identity: str, runner: Runner, on_progress: OnProgress | None
    ) -> tuple[Errors, int]:
        plan, output = work.plan, self.destination.output
        state = (self.settings, work.source_identity, fit_identity)
        fingerprint = hashlib.sha256(ascii(state).encode()).hexdigest()
        finished = self.destination.resume(plan.shards, fingerprint)
        # First, since a file that cannot be read should not cost the wait for the shards.
        work.copies.write(output)
        with self._refusing_changes(work):
            errors = write_shards(
                plan, self.destination, fingerprint, finished, runner, on_progress
            )
            self._write_card(work)
        for name, document in plan.documents.items():
            with atomic_write(output / name) as file:
                text = io.TextIOWrapper(file, "ascii")
                json.dump(document, text, indent=2)
                text.write("\n")
                text.detach()
        _restrict_permissions(work, output)
        return errors, len(finished)

    def _write_card(self, work: _Work) -> None:
        # After the shards, so that these libraries' memory does not add to that of the work.
        from lowcast.checkpoint._publish.card import model_card
        from lowcast.checkpoint._publish.source_card import SourceCard, read_card

        plan, folder, name = work.plan, work.copies.folder, work.copies.card
        source_card = read_card(folder.fetch(name)) if name else SourceCard()
        card = model_card(plan.report, plan.source.config, folder, source_card, self.command)
        with atomic_write(self.destination.output / CARD_FILE) as file:
            file.write(card.encode(errors="replace"))

    @contextmanager
    def _refusing_changes(self, work: _Work) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError):
            self._refuse_changes(work)  # The likelier cause.
            raise
        self._refuse_changes(work)

    def _refuse_changes(self, work: _Work) -> None:
        if changed := work.copies.folder.changed_files():
            if not {*work.model.weight_files, CONFIG_FILE}.isdisjoint(changed):
                self.destination.discard()  # No finished shard is of use.
            raise ValueError(
                f"{self.src}: the source changed while it was read ({changed[0]}); "
                "run the same command again"
            )


def _with_files(plan: Plan, copies: Copies) -> Plan:
    """Adds to its report what the source's folder tells."""
    notes = [
        f"{key} in {CONFIG_FILE} is a local path. It is kept, since a loader may read it."
        for key in keys_with_local_paths(plan.source.config)
    ]
    report = replace(
        plan.report,
        revision=copies.folder.commit,
        copied_files=tuple(copies.copied),
        skipped_files=tuple(copies.skipped),
        notes=(*plan.report.notes, *notes),
    )
    return replace(plan, report=report)


def _restrict_permissions(work: _Work, output: Path) -> None:
    """A copy follows its original, and so does a folder. A new file follows what it tells of."""
    folder, copies = work.copies.folder, work.copies
    config = folder.fetch(CONFIG_FILE)
    files = [CONFIG_FILE] if work.model.remote else work.model.weight_files
    weights = [folder.fetch(file).stat() for file in files]
    originals = dict.fromkeys(work.plan.shards, weights)
    originals |= {name: [config.stat()] for name in work.plan.documents}
    originals[CARD_FILE] = [config.stat(), folder.fetch(copies.card or CONFIG_FILE).stat()]
    originals |= {file: [folder.fetch(file).stat()] for file in copies.copied}
    for parent in {parent for file in originals for parent in PurePosixPath(file).parents}:
        originals[str(parent)] = [(config.parent / parent).stat()]
    for name, statuses in originals.items():
        permissions.restrict(output / name, statuses)


def _with_errors(report: Report, errors: Errors) -> Report:
    if not errors:
        return report
    layers = tuple(replace(layer, sqnr_db=sqnr_db(*errors[layer.name])) for layer in report.layers)
    signal, noise = map(math.fsum, zip(*errors.values(), strict=True))
    return replace(report, layers=layers, sqnr_db=sqnr_db(signal, noise))
