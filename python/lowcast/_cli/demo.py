"""Run five operators on generated data with outliers, and show what each did."""

import argparse

from rich.padding import Padding

import lowcast
from lowcast._cli import terminal
from lowcast._demo.sections import sections

SUMMARY = "run five operators on generated data"


def run(_: argparse.Namespace) -> None:
    console = terminal.console()
    threads = terminal.counted(lowcast.get_num_threads(), "thread")
    console.print(
        f"lowcast {lowcast.__version__}, {lowcast.active_target()}, {threads}", style="bold"
    )
    console.print("Errors are given as SQNR in dB: higher is better, and 6 dB is worth one bit.")
    for number, section in enumerate(sections(), 1):
        results = section.results
        table = terminal.table(results.text_columns, results.number_columns)
        for row in results.rows:
            table.add_row(*(x if isinstance(x, str) else terminal.decibels(x) for x in row))
        console.print(f"\n{number}. {section.title}", style="bold cyan")
        console.print(Padding.indent(section.text, 3))
        console.print(Padding(table, (1, 0, 0, 3), expand=False))
    console.print("\nNow try a real model: lowcast compare distilbert/distilgpt2")
