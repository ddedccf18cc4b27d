"""A conversion's plan and result, as tables that fit 80 columns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.filesize import decimal as size
from rich.table import Table

from lowcast._cli import terminal
from lowcast._cli.terminal import counted, decibels, printable
from lowcast.checkpoint import HeldOut, Kept, Report
from lowcast.checkpoint._notes import held_out_figures, of_held_out

_FILES_NAMED = 6
_ANSWERS = {True: "yes", False: "no", None: "untried"}


def show_plan(console: Console, plan: Report) -> None:
    console.print(printable(f"{plan.source} -> {plan.destination}"), style="bold")
    if plan.scheme is None:
        action = f"Decoding {counted(len(plan.layers), 'layer')} to {plan.dtype}"
    else:
        form = plan.schemes[0] if len(plan.schemes) == 1 else counted(len(plan.schemes), "scheme")
        action = (
            f"Quantizing {counted(len(plan.layers), 'layer')} of a {plan.dtype} model to "
            f"{form}, as {plan.format}"
        )
        action += f", with a KV cache in {plan.kv_cache}" if plan.kv_cache else ""
    console.print(f"{action}\n{_sizes(plan)}, in {counted(len(plan.shards), 'shard')}")
    if cluster := plan.cluster:
        console.print(
            f"On {counted(cluster.nodes, 'node')} of a Ray cluster, as "
            f"{counted(cluster.workers, 'worker')} of {counted(cluster.threads, 'thread')}"
        )
    if plan.share_note:
        console.print(printable(plan.share_note), style="yellow")
    if fitting := plan.fitting:
        where = " for each worker," if plan.cluster else ""
        console.print(
            f"Fitting {counted(fitting.blocks, 'block')} on {fitting.tokens:,} tokens, and "
            f"measuring on {fitting.held_out_tokens:,}, on {printable(fitting.device)}\n"
            f"It needs about {size(fitting.memory_bytes)} of memory{where} and "
            f"{size(fitting.disk_bytes)} of disk"
        )
    for table in (_schemes(plan), _kept(plan), _loaders(plan)):
        if table.row_count:
            console.print()
            console.print(table)
    if notes := list(_notes(plan)):
        console.print()
        for note in notes:
            console.print(printable(note))


def show_result(console: Console, report: Report, plan: Report) -> None:
    console.print()
    if not report.written:
        console.print("This was a dry run: nothing was written.")
        return
    if report.fitting:
        _show_fitting(console, report, plan)
        if blocks := report.fitting.resumed_blocks:
            console.print(f"An earlier run had fitted {counted(blocks, 'block')}.")
    elif report.sqnr_db is not None and not all(layer.repacked for layer in report.layers):
        which = "rounded" if any(layer.repacked for layer in report.layers) else "quantized"
        table = terminal.table(["Worst layers"], ["SQNR, dB"])
        for layer in report.worst_layers():
            if not layer.repacked:
                table.add_row(printable(layer.name), decibels(layer.sqnr_db or 0))
        table.add_row(f"All {which} layers", decibels(report.sqnr_db), style="bold")
        console.print(table)
        console.print()
    if report.resumed_shards:
        console.print(f"An earlier run had finished {counted(report.resumed_shards, 'shard')}.")
    console.print(
        printable(f"Wrote {report.destination} in {report.seconds:.1f} s: {_sizes(report)}.")
    )
    if report.loaders and not any(loader.loads for loader in report.loaders):
        console.print("No loader is known to run it: see the plan above.", style="yellow")
    if report.held_out:
        console.print()
        _show_held_out(console, report.held_out)


def _show_fitting(console: Console, report: Report, plan: Report) -> None:
    """What the plan could not know."""
    if report.loaders != plan.loaders:
        console.print("The schemes that the data chose change this:", style="yellow")
        console.print(_loaders(report))
        console.print()
    for note in report.notes:
        if note not in plan.notes:
            console.print(printable(note))


def _show_held_out(console: Console, held_out: HeldOut) -> None:
    console.print(" ".join(of_held_out(held_out)), style="yellow" if held_out.is_worse else None)
    console.print()
    title = f"On {held_out.tokens:,} {'held-out' if held_out.is_unseen else 'fitted'} tokens"
    table = terminal.table([title], ["This model", "Plain rounding"])
    for row in held_out_figures(held_out):
        table.add_row(*row)
    console.print(table)


def _sizes(report: Report) -> str:
    share = report.output_bytes / report.source_bytes
    return f"{size(report.source_bytes)} -> {size(report.output_bytes)} ({share:.0%})"


def _schemes(plan: Report) -> Table:
    table = terminal.table(["Scheme"], ["Layers", "Size"])
    for use in plan.schemes if len(plan.schemes) > 1 else ():
        table.add_row(str(use), f"{use.layers:,}", size(use.bytes))
    return table


def _kept(plan: Report) -> Table:
    by_reason: dict[str, list[Kept]] = defaultdict(list)
    for item in plan.kept:
        by_reason[item.reason + (f"; try {item.remedy}" if item.remedy else "")].append(item)
    table = terminal.table(["Not quantized (--json lists all)"], ["Tensors", "Size"])
    sizes = {reason: sum(item.bytes for item in items) for reason, items in by_reason.items()}
    for reason in sorted(sizes, key=lambda reason: -sizes[reason]):
        first, *others = by_reason[reason]
        text = f"{printable(reason)}\n  {printable(first.name)}{', ...' if others else ''}"
        style = "yellow" if first.remedy else None
        table.add_row(text, f"{1 + len(others):,}", size(sizes[reason]), style=style)
    return table


def _loaders(plan: Report) -> Table:
    table = terminal.table(["Loader", "Loads it", "Known from", "Note"])
    for column in table.columns[:-1]:
        column.no_wrap = True
    for loader in plan.loaders:
        basis = "" if loader.loads is None else "trials" if loader.tried else "its source"
        table.add_row(loader.name, _ANSWERS[loader.loads], basis, printable(loader.note))
    return table


def _notes(plan: Report) -> Iterator[str]:
    for loader in plan.loaders:
        if loader.argument:
            yield f"In {loader.name}: {loader.usage.splitlines()[-1]}"
    if plan.tensor_parallel_sizes:
        yield f"Tensor-parallel sizes: {', '.join(map(str, plan.tensor_parallel_sizes))}"
    yield from (note for note in plan.notes if note != plan.share_note)
    if plan.skipped_files:
        yield f"Files left out (--copy adds them): {_some(_by_folder(plan.skipped_files))}"


def _by_folder(files: Sequence[str]) -> list[str]:
    """Each folder once, and hidden names last."""
    groups: dict[str, list[str]] = defaultdict(list)
    for file in sorted(files, key=lambda file: file.startswith(".")):
        groups[file.partition("/")[0]].append(file)
    return [
        f"{top}/ ({len(inside):,} files)" if len(inside) > 1 else inside[0]
        for top, inside in groups.items()
    ]


def _some(names: Sequence[str]) -> str:
    more = len(names) - _FILES_NAMED
    return ", ".join(names[:_FILES_NAMED]) + (f" and {more:,} more" if more > 0 else "")
