"""Write a plain float copy of a quantized checkpoint: lowcast's, FP8, GPTQ, AWQ or ModelOpt."""

import argparse
from functools import partial

from lowcast import checkpoint
from lowcast._cli import conversion
from lowcast.checkpoint._streamed import MODEL_DTYPES

SUMMARY = "turn a quantized checkpoint back into a float one"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dtype", choices=MODEL_DTYPES, help="the default is the model's own")
    conversion.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    conversion.run(partial(checkpoint.dequantize, dtype=arguments.dtype), arguments)
