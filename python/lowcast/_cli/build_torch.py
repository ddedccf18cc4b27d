"""Compile the PyTorch extensions now, rather than on first use, and print their paths."""

import argparse

from lowcast._cli.terminal import printable

SUMMARY = "compile the PyTorch extensions for the installed torch"


def run(_: argparse.Namespace) -> None:
    # It imports torch, which the other commands do without.
    from lowcast._torch_base import extensions

    for name in extensions.names():
        print(printable(str(extensions.build(name))))
