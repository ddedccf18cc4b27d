"""Quantize every weight matrix of a model in each format, and report the size and the error."""

import argparse
import json

from rich.progress import TaskProgressColumn

from lowcast import checkpoint
from lowcast._cli import compare_report, conversion, terminal

SUMMARY = "find out which formats a model survives"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a hub id (distilbert/distilgpt2), a model folder, or a safetensors or .npy file",
    )
    conversion.add_block_options(parser)
    conversion.add_revision(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every layer")
    parser.add_argument(
        "--plot", metavar="FILE", help="draw the error by layer in a .png, .svg or .pdf file"
    )


def run(arguments: argparse.Namespace) -> None:
    with terminal.progress_bar("Quantizing", TaskProgressColumn()) as bar:
        comparison = checkpoint.compare(
            arguments.source,
            group_size=arguments.group_size,
            asymmetric=arguments.asymmetric,
            revision=arguments.revision,
            plot=arguments.plot,
            on_progress=bar,
        )
    if arguments.json:
        print(json.dumps(comparison.to_dict(), indent=2, allow_nan=False))
    else:
        compare_report.show(comparison)
