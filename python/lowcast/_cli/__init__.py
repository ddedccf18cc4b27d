"""The `lowcast` command: its arguments, and how it ends."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import lowcast
from lowcast._cli import (
    build_torch,
    calibrate,
    compare,
    demo,
    dequantize,
    generate,
    info,
    onnx,
    quantize,
)
from lowcast._cli import eval as evaluate
from lowcast._cli.terminal import printable

# The statuses that a shell gives a command ended by SIGINT and by SIGPIPE.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return the exit status."""
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Tensor names can be any text.
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would report that failure too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (OSError, ValueError, MemoryError, ImportError) as error:
        print(f"lowcast: error: {printable(_describe(error))}", file=sys.stderr)
        return 1
    return 0


class _Parser(argparse.ArgumentParser):
    """The parser of every command, which argparse makes of the same class."""

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        if "choices" in settings:
            settings.setdefault("type", str.lower)
        return super().add_argument(*names, **settings)

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="lowcast", description="Low-precision tensor operators.")
    parser.add_argument("--version", action="version", version=f"lowcast {lowcast.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    modules = {
        "build-torch": build_torch,
        "calibrate": calibrate,
        "compare": compare,
        "demo": demo,
        "dequantize": dequantize,
        "eval": evaluate,
        "generate": generate,
        "info": info,
        "onnx": onnx,
        "quantize": quantize,
    }
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.SUMMARY, description=module.__doc__)
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    return str(error)
