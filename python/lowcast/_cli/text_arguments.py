"""The arguments by which every command that takes --data chooses its text."""

import argparse

from lowcast.checkpoint._options import DEFAULT_LENGTH

KINDS_OF_DATA = "a file of text, JSON, CSV, Parquet or Arrow, a folder of them, or a hub data set"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """All but --data and --tokens, whose meaning is the command's."""
    add = parser.add_argument
    add("--field", metavar="NAME", help="the field of each record (default: text, or a chat's)")
    add("--subset", metavar="NAME", help="of a hub data set that has several")
    add("--split", metavar="NAME", help="of a hub data set or a folder (default: train)")
    add(
        "--length",
        type=positive,
        metavar="N",
        help=f"tokens in one input (default: {DEFAULT_LENGTH}, or the model's limit if less)",
    )


class Once(argparse.Action):
    """For --data. argparse would keep the last of several, and drop the others in silence."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error("--data is given twice; put the files in a folder, and name that")
        setattr(namespace, self.dest, values)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, not {text!r}")
    return int(text)
