"""A comparison as tables that fit 80 columns."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from rich.filesize import decimal as size
from rich.table import Table

from lowcast._cli import terminal
from lowcast._cli.terminal import counted, decibels, printable
from lowcast._files.model_files import ReadableTensor
from lowcast.checkpoint import Comparison
from lowcast.checkpoint._compare.measure import MeasuredWeight

_WORST_LAYERS = 5
_WORST_LAYER_COLUMNS = {
    "int8": "int8",
    "int8-tensor": "int8\ntensor",
    "int8-ifmr": "int8\nIFMR",
    "e4m3": "e4m3",
    "int4": "int4",
    "e2m1": "e2m1",
}
_NAMES_PER_REASON = 3


def show(comparison: Comparison) -> None:
    console = terminal.console()
    console.print(printable(comparison.source), style="bold")
    values = counted(_value_count(comparison.layers), "value")
    console.print(
        f"{counted(len(comparison.layers), 'weight tensor')}, "
        f"{values}, {size(comparison.stored_bytes)} as stored\n"
        f"Computed with {comparison.target} on {counted(comparison.threads, 'thread')}\n"
    )
    console.print(_schemes(comparison))
    console.print()
    console.print(_checkpoint_schemes(comparison))
    console.print(
        "\nSQNR is in dB: higher is better, and 6 dB is worth one bit. Lowest is the worst\n"
        f"layer's. Sizes include the scales. {_scope(comparison)}\n",
        style="dim",
    )
    console.print(_worst_layers(comparison))
    console.print()
    for note in _notes(comparison):
        console.print(note)
    if comparison.left_out:
        console.print()
        console.print(_left_out(comparison))


def _scope(comparison: Comparison) -> str:
    if any(plan.converted is None for plan in comparison.plans.values()):
        return "Both tables count every weight."
    return (
        "The --scheme table counts only the layers\n"
        "that `lowcast quantize` would convert. Output is the size of all that it writes."
    )


def _value_count(layers: Iterable[MeasuredWeight]) -> int:
    return sum(math.prod(layer.weight.tensor.shape) for layer in layers)


def _schemes(comparison: Comparison) -> Table:
    table = terminal.table(["Format", "Scales"], ["Size", "Bits", "SQNR", "Lowest", "GB/s"])
    for scheme in comparison.schemes:
        if not scheme.for_checkpoints:
            speed = f"{comparison.total(scheme.name).bytes_per_second / 1e9:.1f}"
            table.add_row(scheme.format, scheme.scales, *_totals(comparison, scheme.name), speed)
    return table


def _checkpoint_schemes(comparison: Comparison) -> Table:
    numbers = ["Size", "Bits", "SQNR", "Lowest", "Layers", "Output"]
    table = terminal.table(["--scheme", "Scales"], numbers)
    for scheme in comparison.schemes:
        if plan := comparison.plans.get(scheme.name):
            output = (f"{plan.layers:,}", "-" if plan.bytes is None else size(plan.bytes))
            table.add_row(scheme.name, scheme.scales, *_totals(comparison, scheme.name), *output)
    return table


def _totals(comparison: Comparison, scheme: str) -> tuple[str, ...]:
    total, worst = comparison.total(scheme), comparison.worst_layer(scheme)
    if worst is None:
        return ("-",) * 4
    return (
        size(total.output_bytes),
        f"{8 * total.output_bytes / _value_count(comparison.counted(scheme)):.2f}",
        decibels(total.sqnr_db),
        decibels(worst.scores[scheme].sqnr_db),
    )


def _worst_layers(comparison: Comparison) -> Table:
    def rank(layer: MeasuredWeight) -> float:
        # Capped, so that being exact in one scheme does not hide a failure in another.
        return sum(min(layer.scores[name].sqnr_db, 60) for name in _WORST_LAYER_COLUMNS)

    table = terminal.table(["Worst layers (SQNR)"], list(_WORST_LAYER_COLUMNS.values()))
    for layer in sorted(comparison.layers, key=rank)[:_WORST_LAYERS]:
        values = (decibels(layer.scores[name].sqnr_db) for name in _WORST_LAYER_COLUMNS)
        table.add_row(printable(layer.weight.tensor.name), *values)
    return table


def _notes(comparison: Comparison) -> Iterator[str]:
    for layout, count in Counter(layer.weight.layout for layer in comparison.layers).most_common():
        yield f"In {counted(count, 'tensor')}, a channel is {layout.value}."
    if count := sum(layer.padded for layer in comparison.layers):
        yield f"In {counted(count, 'tensor')} of odd width, 4-bit channels are padded with a zero."
    refusals = (plan.refusal for plan in comparison.plans.values())
    for refusal in dict.fromkeys(filter(None, refusals)):
        yield f"Refused by `lowcast quantize`: {printable(refusal)}."
    if comparison.unread_files:
        yield f"Other files, not read: {printable(', '.join(comparison.unread_files))}"


def _left_out(comparison: Comparison) -> Table:
    by_reason: dict[str, list[ReadableTensor]] = defaultdict(list)
    for item in comparison.left_out:
        by_reason[item.reason].append(item.tensor)
    table = terminal.table(["Left out", "Tensors (--json lists all)"], ["Size"])
    table.columns[0].no_wrap = True
    for reason, tensors in by_reason.items():
        names = [printable(tensor.name) for tensor in tensors]
        if len(names) > _NAMES_PER_REASON:
            names = [f"{names[0]} and {len(names) - 1:,} more"]
        table.add_row(reason, "\n".join(names), size(sum(tensor.nbytes for tensor in tensors)))
    return table
