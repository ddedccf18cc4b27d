"""What `--size` may spend its bytes on, and the choice among that. It needs only the headers."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from rich.filesize import decimal

from lowcast._models import roles
from lowcast.checkpoint._formats import FORMATS
from lowcast.checkpoint._jobs import Job
from lowcast.checkpoint._kv_cache import QUERY_WEIGHTS
from lowcast.checkpoint._options import Options
from lowcast.checkpoint._plan import Plan
from lowcast.checkpoint._report import Report
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._sizes import at_least
from lowcast.checkpoint._source import Source

# Layers that get their bits together.
Unit = tuple[str, ...]
Assigned = Mapping[str, Scheme]

# A header's bytes at most: those of a file, and those of a tensor but for its name.
_FILE_HEADER, _TENSOR_HEADER = 64, 112


class Budget:
    """It refuses a size that is too small, and a model whose loaders take no mixture.

    Args:
        plan: That of the options alone.
        replan: Gives the plan in which some layers have these schemes.

    Attributes:
        choices: For each layer that may get 8 bits, its plan without them and that with them.
        room: The bytes that are left for that.
    """

    def __init__(self, plan: Plan, options: Options, replan: Callable[[Assigned], Plan]) -> None:
        assert options.size is not None
        self._size, self._plan, self._replan = options.size, plan, replan
        self._least = _stored_bytes(plan.jobs()) + _FILE_HEADER * len(plan.shards)
        if options.kv_cache:
            self._least += _cache_bytes(plan.source)
        if self._size < self._least:
            raise ValueError(
                f"{plan.source.name}: --size {at_least(self._size)} is too small; "
                f"the least for {options.scheme.name} with these options is {at_least(self._least)}"
            )
        format = FORMATS[plan.report.format]
        self._wide = format.as_stored(options.scheme.in_eight_bits())
        if not format.holds(self._wide):
            raise ValueError(
                f"--size needs {self._wide.name}, which the format {format.name} lacks"
            )
        layers = plan.layers()
        choices = {name: plan.choices[layer.weight.name] for name, layer in layers.items()}
        self._schemes = {name: choice.asked for name, choice in choices.items()}
        free = {name for name, each in choices.items() if each.scheme.bits < 8 and not each.rule}
        free -= {name for name, layer in layers.items() if layer.repacking}
        self._units, self._mixed = self._loadable_units(free, options.loaders_that_count)
        self.choices = {
            name: (layers[name], replace(layers[name], scheme=self._wide))
            for unit in self._units
            for name in unit
        }
        widest = replan(self.assigned(self.choices))
        narrow, wide = _bytes_by_layer(plan), _bytes_by_layer(widest)
        self._costs = {unit: sum(wide[x] - narrow[x] for x in unit) for unit in self._units}
        self._most_bytes = widest.report.output_bytes
        self.room = (
            self._size - self._least - _FILE_HEADER * (len(widest.shards) - len(plan.shards))
        )

    @property
    def needs_gains(self) -> bool:
        """Some of the units fit, and not all."""
        return min(self._costs.values()) <= self.room < sum(self._costs.values())

    def planned(self, report: Report) -> Report:
        """The plan's report, with what is known before the choice."""
        note = (
            f"--size will give {self._wide.name} to the layers that gain most from it, "
            f"with up to {decimal(self.room)} more than they take in {report.scheme}."
        )
        return replace(
            report,
            output_bytes=min(report.output_bytes + self.room, self._most_bytes),
            loaders=self._mixed.loaders,
            notes=(*report.notes, note),
        )

    def choose(self, gains: Mapping[str, float]) -> list[str]:
        """The layers that get 8 bits."""
        gain = {unit: math.fsum(gains.get(name, 0) for name in unit) for unit in self._units}
        fitting = [unit for unit in self._units if self._costs[unit] <= self.room]
        order = sorted(fitting, key=lambda unit: -gain[unit] / max(self._costs[unit], 1))
        # A few small units could leave no room for a large one that is worth more than all.
        best = sorted(order, key=lambda unit: -gain[unit])[:1]
        tries = [list(self._fill(each)) for each in (order, dict.fromkeys([*best, *order]))]
        chosen = max(tries, key=lambda units: sum(map(gain.__getitem__, units)))
        return [name for unit in chosen for name in unit]

    def assigned(self, widened: Iterable[str]) -> dict[str, Scheme]:
        """For every layer, so that no group size is chosen anew."""
        return self._schemes | dict.fromkeys(widened, self._wide)

    def note(self, widened: Sequence[str]) -> str:
        """Each kind of layer, with the blocks in which it was chosen."""
        blocks: dict[str, dict[str, None]] = defaultdict(dict)
        for name in sorted(widened, key=roles.natural_order):
            kind = "experts" if roles.ROUTED_EXPERT.match(name) else roles.last_part(name)
            blocks[kind][next(filter(str.isdigit, name.split(".")), "-")] = None
        kinds: dict[str, list[str]] = defaultdict(list)
        for kind, numbers in blocks.items():
            kinds[", ".join(numbers)].append(kind)
        places = "; ".join(f"{', '.join(names)} in {numbers}" for numbers, names in kinds.items())
        start = f"--size gave {self._wide.name} to {len(widened):,} of {len(self.choices):,} layers"
        return f"{start}, by block: {places}." if widened else f"{start}."

    def _fill(self, units: Iterable[Unit]) -> Iterator[Unit]:
        room = self.room
        for unit in units:
            if self._costs[unit] <= room:
                room -= self._costs[unit]
                yield unit

    def _loadable_units(self, free: set[str], loaders: Sequence[str]) -> tuple[list[Unit], Report]:
        """The finest with which the loaders do as well as without, or else that none misreads."""

        def failing(report: Report) -> set[str]:
            return {x.name.lower() for x in report.loaders if x.loads is False}.intersection(
                loaders
            )

        passed, refusal = [], "every layer has a rule of --layers, is repacked, or has 8 bits"
        for units in _divisions(free, self._schemes):
            try:
                reports = [self._replan(self.assigned(x)).report for x in _mixtures(units)]
            except ValueError as error:
                refusal = str(error).removeprefix(f"{self._plan.source.name}: ")
                continue
            passed.append((units, max(reports, key=lambda report: len(failing(report)))))
            if failing(passed[-1][1]) <= failing(self._plan.report):
                return passed[-1]
        if not passed:
            raise ValueError(f"{self._plan.source.name}: --size has no layer to choose: {refusal}")
        return passed[0]


def _divisions(free: set[str], every: Iterable[str]) -> Iterator[list[Unit]]:
    """The fused sets and each layer's experts; then with all experts as one; then with none."""
    sets: dict[str, list[str]] = defaultdict(list)
    for name in every:
        sets[roles.fusion_key(name)].append(name)
    units = list(filter(free.issuperset, map(tuple, sets.values())))
    dense = [unit for unit in units if not _are_experts(unit)]
    experts = tuple(name for unit in filter(_are_experts, units) for name in unit)
    yield from filter(None, (units, [*dense, experts], dense) if experts else (units,))


def _mixtures(units: Sequence[Unit]) -> Iterator[list[str]]:
    """The layers of every other unit, with none of the experts, with some and with all."""
    dense = [unit for unit in units if not _are_experts(unit)][::2]
    experts = list(filter(_are_experts, units))
    for count in sorted({0, min(len(experts), 1), len(experts)}):
        yield [name for unit in (*dense, *experts[:count]) for name in unit]


def _are_experts(unit: Unit) -> bool:
    return bool(roles.ROUTED_EXPERT.match(unit[0]))


def _stored_bytes(jobs: Iterable[Job]) -> int:
    outputs = (output for job in jobs for output in job.outputs().items())
    return sum(spec.nbytes + len(name.encode()) + _TENSOR_HEADER for name, spec in outputs)


def _cache_bytes(source: Source) -> int:
    """For the two scales beside each projection of queries. Their names are shorter than its."""
    names = (x.name for x in source.tensors if x.name.endswith(QUERY_WEIGHTS))
    return sum(2 * (source.dtype.itemsize + len(name.encode()) + _TENSOR_HEADER) for name in names)


def _bytes_by_layer(plan: Plan) -> dict[str, int]:
    return {each.module: _stored_bytes([each]) for job in plan.jobs() for each in job.quantizing}
