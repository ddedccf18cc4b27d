"""Run a model with its weights packed, and print its reply to a prompt as it is made."""

import argparse
import math
import resource
import sys
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING

from rich.filesize import decimal as size

from lowcast._cli.terminal import counted
from lowcast._cli.text_arguments import positive
from lowcast._files.printable import printable_prose
from lowcast.checkpoint._explain import needing_the_extra

if TYPE_CHECKING:
    from lowcast.torch._generation import Reply

SUMMARY = "run a checkpoint on a prompt"

_STDIN = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a hub id")
    add("prompt", metavar="PROMPT", help=f"the text, or {_STDIN} to read it from standard input")
    add("--revision", metavar="R", help="if MODEL is a hub id, its branch, tag or commit")
    add("--system", metavar="TEXT", help="the system message of the chat")
    add("--no-chat", dest="as_chat", action="store_false", help="continue the prompt as it is")
    add(
        "--max-tokens",
        type=positive,
        default=256,
        metavar="N",
        help="the longest reply (default: %(default)s)",
    )
    _add_sampling(parser.add_argument_group("sampling (default: as the checkpoint says)"))
    add = parser.add_argument_group("loading").add_argument
    add(
        "--activations",
        type=str.lower,
        choices=("auto", "float", "int8-blocks", "int8", "checkpoint"),
        default="auto",
        help="how layers round their input (default: the fastest way that keeps the quality)",
    )
    add(
        "--embeddings",
        type=str.lower,
        choices=("float", "int8"),
        help="int8 rounds them, and a tied head",
    )
    add("--trust-remote-code", action="store_true", help="run code that comes with the model")
    add(
        "--no-strict",
        dest="strict",
        action="store_false",
        help="leave out unknown tensors and any adapter",
    )


def _add_sampling(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    temperature = _number("0 or more", lambda value: value >= 0)
    add("--temperature", type=temperature, metavar="T", help="0 always takes the likeliest token")
    share = _number("over 0 and at most 1", lambda value: 0 < value <= 1)
    add("--top-p", type=share, metavar="P", help="draw from the likeliest tokens that add up to P")
    add("--top-k", type=positive, metavar="K", help="draw from the K likeliest tokens")
    penalty = _number("over 0", lambda value: value > 0)
    add("--repetition-penalty", type=penalty, metavar="X", help="over 1, it avoids earlier tokens")
    add("--seed", type=_seed, metavar="N", help="makes the draws the same in each run")


def run(arguments: argparse.Namespace) -> None:
    arguments.prompt = _read_prompt(arguments.prompt)
    with needing_the_extra("generate", "transformers"):
        from lowcast.torch import _generation, _loading

    request = _generation.Request(
        **{field.name: getattr(arguments, field.name) for field in fields(_generation.Request)}
    )
    options = _loading.read_options(
        None, arguments.activations, arguments.embeddings, strict=arguments.strict
    )
    opened = _loading.open_model(
        arguments.model,
        arguments.revision,
        trust_code=arguments.trust_remote_code,
        strict=arguments.strict,
    )
    screen = _Screen()
    try:
        reply = _generation.reply(opened, options, request, screen.write)
    finally:
        screen.end_line()
    _show_costs(reply, request.max_tokens)


class _Screen:
    def __init__(self) -> None:
        self._is_within_a_line = False

    def write(self, text: str) -> None:
        if text:
            self._is_within_a_line = not text.endswith("\n")
            print(printable_prose(text), end="", flush=True)

    def end_line(self) -> None:
        self.write("\n" * self._is_within_a_line)


def _read_prompt(given: str) -> str:
    data = sys.stdin.buffer.read() if given == _STDIN else given.encode(errors="surrogateescape")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"the prompt is not UTF-8 text, at byte {error.start}") from None
    # As a shell does with a command's output.
    return text.replace("\r\n", "\n").rstrip("\n") if given == _STDIN else text


def _show_costs(reply: "Reply", max_tokens: int) -> None:
    made = counted(reply.tokens, "token")
    if reply.tokens > 1:
        made += f" at {(reply.tokens - 1) / reply.later_seconds:.1f} tokens/s"
    if reply.is_cut_short:
        limit = "--max-tokens" if reply.tokens == max_tokens else "the model's last position"
        made += f", cut short by {limit}"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    lines = (
        f"Prompt: {counted(reply.prompt_tokens, 'token')} in {reply.first_seconds:.2f} s",
        f"Reply: {made}",
        f"Memory: {size(reply.weight_bytes)} of weights, {size(peak)} in all at the peak",
    )
    print("", *lines, sep="\n", file=sys.stderr)


def _number(wanted: str, is_allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(value := float(text)) and is_allowed(value)):
            raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")
        return value

    return number


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 1 << 64:
        raise argparse.ArgumentTypeError(f"must be a whole number of 64 bits, not {text!r}")
    return int(text)
