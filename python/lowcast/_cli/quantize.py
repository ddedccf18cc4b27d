"""Write a quantized copy of a model, a few megabytes at a time. The same command resumes it."""

import argparse
from contextlib import closing
from functools import partial

from lowcast import checkpoint
from lowcast._cli import conversion, text_arguments
from lowcast._cli.block_progress import BlockProgress
from lowcast.checkpoint._formats import DEFAULT_FORMAT, FORMATS
from lowcast.checkpoint._options import DEFAULT_TOKENS, KV_CACHES, LOADERS
from lowcast.checkpoint._schemes import SCHEMES, STATIC_SCHEMES

SUMMARY = "quantize a checkpoint for transformers, vLLM or vllm-ascend"

_DATA_OPTIONS = ("data", "field", "subset", "split", "tokens", "length", "device", "rescale")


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
        help="; ".join(f"{name} has {each.held_schemes}" for name, each in FORMATS.items())
        + f" (default: {DEFAULT_FORMAT}, or the model's own if that has the scheme)",
    )
    parser.add_argument(
        "--for",
        dest="loader",
        choices=LOADERS,
        metavar="LOADER",
        help=f"the only program that must load it rightly: {', '.join(LOADERS)} "
        f"(default: {usual_loaders})",
    )
    conversion.add_block_options(parser)
    parser.add_argument(
        "--layers",
        action="append",
        default=[],
        metavar="PATTERN=SCHEME",
        help="give some layers another scheme (experts=nvfp4a16), with patterns as for --ignore; "
        "may be repeated, and the first match wins",
    )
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
        help=f"for {STATIC_SCHEMES} without --data, the output of `lowcast calibrate`",
    )
    conversion.add_arguments(parser)
    _add_data_arguments(parser)


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        action=text_arguments.Once,
        help=f"text to fit the weights to, for a better model: {text_arguments.KINDS_OF_DATA}",
    )
    text_arguments.add_arguments(parser)
    add(
        "--tokens",
        type=text_arguments.positive,
        metavar="N",
        help=f"fit on no more of the text than this (default: {DEFAULT_TOKENS})",
    )
    add("--device", metavar="D", help="to run the blocks on, such as cuda (default: cpu)")
    add(
        "--no-rescale",
        dest="rescale",
        action="store_false",
        help="keep each weight at its own size, so that adapters made for SRC still fit",
    )
    add(
        "--size",
        help="with --data and a 4-bit scheme, give 8 bits to the layers that suffer most, until "
        "the weights take this much (5GB, 4.5GiB)",
    )
    add(
        "--kv-cache",
        choices=KV_CACHES,
        help="with --data, add the scales with which loaders cache keys and values in 8 bits",
    )


def run(arguments: argparse.Namespace) -> None:
    convert = partial(
        checkpoint.quantize,
        scheme=arguments.scheme,
        format=arguments.format,
        group_size=arguments.group_size,
        asymmetric=arguments.asymmetric,
        layers=arguments.layers,
        ignore=arguments.ignore,
        calibration=arguments.calibration,
        loader=arguments.loader,
        size=arguments.size,
        kv_cache=arguments.kv_cache,
        **{name: getattr(arguments, name) for name in _DATA_OPTIONS},
    )
    with closing(BlockProgress()) as progress:
        step = "block" if arguments.data else "shard"
        conversion.run(partial(convert, on_block=progress), arguments, step)
