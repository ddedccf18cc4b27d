"""Write a quantized copy of a model, a few megabytes at a time. The same command resumes it."""

import argparse
from functools import partial

from lowcast import checkpoint
from lowcast._cli import conversion
from lowcast.checkpoint._formats import DEFAULT_FORMAT, FORMATS
from lowcast.checkpoint._options import LOADERS
from lowcast.checkpoint._schemes import SCHEMES, STATIC_SCHEMES

SUMMARY = "quantize a checkpoint for transformers, vLLM or vllm-ascend"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    usual_loaders = "; ".join(
        f"{' and '.join(each.default_loaders)} for {name}" for name, each in FORMATS.items()
    )
    parser.add_argument(
        "--scheme", required=True, choices=SCHEMES, metavar="S", help=", ".join(SCHEMES)
    )
    parser.add_argument(
        "--format",
        choices=FORMATS,
        default=DEFAULT_FORMAT,
        help="; ".join(f"{name} has {each.held_schemes}" for name, each in FORMATS.items())
        + " (default: %(default)s)",
    )
    parser.add_argument(
        "--for",
        dest="loader",
        choices=LOADERS,
        metavar="LOADER",
        help=f"the only program that must load it rightly: {', '.join(LOADERS)} "
        f"(default: {usual_loaders})",
    )
    conversion.add_group_size(parser)
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave modules in float: parts of a name, with wildcards (down_proj, layers.0), "
        "or re: and a regular expression; may be repeated",
    )
    parser.add_argument(
        "--calibration",
        metavar="FILE",
        help=f"for {STATIC_SCHEMES}, the output of `lowcast calibrate`",
    )
    conversion.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    convert = partial(
        checkpoint.quantize,
        scheme=arguments.scheme,
        format=arguments.format,
        group_size=arguments.group_size,
        ignore=arguments.ignore,
        calibration=arguments.calibration,
        loader=arguments.loader,
    )
    conversion.run(convert, arguments)
