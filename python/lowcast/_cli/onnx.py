"""List the NPU nodes of an ONNX model, or rewrite them as standard operators."""

import argparse
import importlib.util
from pathlib import Path

from lowcast._cli import terminal
from lowcast.onnx import library_path

SUMMARY = "inspect or lower the NPU nodes of an ONNX model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    summary = "list the NPU nodes, and say which can be run and which can be lowered"
    inspect = actions.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument("model", metavar="MODEL", type=Path, help="an .onnx file")
    inspect.set_defaults(action=_inspect)

    summary = "rewrite the NPU nodes as standard operators, which any runtime loads"
    lower = actions.add_parser("lower", help=summary, description=summary)
    lower.add_argument("source", metavar="IN", type=Path, help="an .onnx file")
    lower.add_argument(
        "target", metavar="OUT", type=Path, help="the file to write; external data goes in OUT.data"
    )
    lower.set_defaults(action=_lower)


def run(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("onnx") is None:
        raise ImportError("this command needs the onnx package: pip install 'lowcast[onnx]'")
    arguments.action(arguments)


def _lower(arguments: argparse.Namespace) -> None:
    from lowcast.onnx._commands import lower_file

    lowered, data_path = lower_file(arguments.source, arguments.target)
    written = f"{arguments.target} and {data_path}" if data_path else arguments.target
    _say(f"Lowered {terminal.counted(lowered.node_count, 'NPU node')}, and wrote {written}.")
    if lowered.opset_note:
        _say(f"Note: {lowered.opset_note}.")


def _inspect(arguments: argparse.Namespace) -> None:
    from lowcast.onnx._commands import inspect_file

    nodes = inspect_file(arguments.model)
    if not nodes:
        _say(f"{arguments.model} has no NPU nodes.")
        return
    table = terminal.table(["Node", "Type", "Runs", "Lowers"])
    for node in nodes:
        answers = ("yes" if can else "no" for can in (node.runs, node.lowers))
        table.add_row(*map(terminal.printable, (node.name, node.op_type)), *answers)
    terminal.console().print(table)

    print()
    for node in nodes:
        for note in node.notes:
            _say(f"{node.name}: {note}.")
    _say(
        f"{terminal.counted(len(nodes), 'NPU node')}: "
        f"{sum(node.runs for node in nodes)} can be run, "
        f"{sum(node.lowers for node in nodes)} can be lowered."
    )
    try:
        library_path()
    except FileNotFoundError as error:
        _say(f"This installation can run none of them: {error}.")


def _say(text: str) -> None:
    print(terminal.printable(text))
