"""The model card of an output."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from huggingface_hub.repocard_data import ModelCardData

import lowcast
from lowcast._files.model_folder import ModelFolder
from lowcast._files.printable import printable
from lowcast.checkpoint._formats.format import listed
from lowcast.checkpoint._notes import RESCALED, held_out_figures, of_held_out
from lowcast.checkpoint._publish.source_card import (
    CREDITS_HEADING,
    HISTORY_HEADING,
    TAG,
    SourceCard,
)
from lowcast.checkpoint._report import Report
from lowcast.checkpoint._usage import in_transformers

_VERDICTS = {
    True: "It loads in {}",
    False: "A plain load in {} does not work",
    None: "It is untried in {}",
}


def model_card(
    report: Report,
    config: dict[str, Any],
    source: ModelFolder,
    source_card: SourceCard,
    command: Sequence[str],
) -> str:
    """The same conversion gives the same card, wherever its files are.

    Args:
        command: The subcommand, and then its options.
    """
    base = source.hub_id or source_card.original
    form = listed(_scheme_names(report)) or report.dtype
    parts = [
        f"---\n{_metadata(report, base, source_card)}\n---",
        f"# {_text(base.rpartition('/')[2]) if base else 'A model'} in {form}",
        _summary(report, base),
        *_quality(report),
        "## How to load it",
        "`MODEL` stands for this folder, or for its id on the hub.",
        *(_loaders(report) if report.loaders else [_block(in_transformers(config), "python")]),
        f"## {HISTORY_HEADING}",
        source_card.history,
        *_step(source, command),
    ]
    if source_card.credits:
        parts += [f"## {CREDITS_HEADING}", source_card.credits]
    return "\n\n".join(filter(None, parts)) + "\n"


def _scheme_names(report: Report) -> list[str]:
    return list(dict.fromkeys(use.name for use in report.schemes))


def _metadata(report: Report, base: str | None, source_card: SourceCard) -> str:
    metadata = dict(source_card.metadata)
    tags = [TAG, *_scheme_names(report), report.format] if report.scheme else [TAG]
    metadata["tags"] = [*metadata.get("tags", ()), *tags]
    if base and report.scheme:
        metadata["base_model_relation"] = "quantized"
    # With a library's name, the hub shows that library's plain load as the way to use the model.
    if any(loader.name == "transformers" and loader.loads is False for loader in report.loaders):
        metadata.pop("library_name", None)
    return ModelCardData(base_model=base, **metadata).to_yaml()


def _summary(report: Report, base: str | None) -> str:
    subject = _code(base) if base else "a model"
    layers = f"{len(report.layers):,} layer{'' if len(report.layers) == 1 else 's'}"
    if report.scheme is None:
        change = f"decoded to {report.dtype}. They keep the error of their quantization"
    else:
        is_mixed = len(report.schemes) > 1
        forms = [f"{use} ({use.layers:,})" if is_mixed else str(use) for use in report.schemes]
        change = f"quantized to {listed(forms)}, in the format {report.format}"
        change += f", and with scales for a KV cache in {report.kv_cache}" * bool(report.kv_cache)
    if kept := sum(layer.repacked for layer in report.layers):
        which = "They" if kept == len(report.layers) else f"Of those, {kept:,}"
        change += f". {which} keep the codes and scales of the source, with no second rounding"
    return (
        f"This is {subject} with the weights of {layers} {change}. "
        "Scores that were measured on the original do not hold for it."
    )


def _quality(report: Report) -> Iterator[str]:
    if not (report.fitting and (held_out := report.held_out)):
        return
    yield "## How near it is to the original"
    yield (
        f"Its weights were fitted on {report.fitting.tokens:,} tokens of text. These figures "
        f"compare it with the original on {held_out.tokens:,} "
        f"{'tokens that were held out' if held_out.is_unseen else 'of them'}."
    )
    rows = [("Measure", "This model", "Plain rounding"), ("---", "---:", "---:")]
    yield "\n".join(f"| {' | '.join(row)} |" for row in (*rows, *held_out_figures(held_out)))
    yield " ".join(of_held_out(held_out))
    if report.fitting.is_rescaled:
        yield RESCALED


def _loaders(report: Report) -> Iterator[str]:
    for loader in report.loaders:
        verdict = _VERDICTS[loader.loads].format(loader.name)
        if loader.loads is not None and not loader.tried:
            verdict += ", though this was not tried on its family"
        yield f"{verdict} ({_text(loader.note)})." if loader.note else f"{verdict}."
        if loader.usage:
            is_python = re.search(r"^(from|import) ", loader.usage, re.M)
            yield _block(loader.usage, "python" if is_python else "sh")


def _step(source: ModelFolder, command: Sequence[str]) -> Iterator[str]:
    origin, arguments = "a local folder", ["SRC", "DST"]
    if source.hub_id and source.commit:
        origin = f"{_code(source.hub_id)} at commit {_code(source.commit)}"
        arguments = [source.hub_id, "DST", "--revision", source.commit]
    yield f"lowcast {lowcast.__version__} converted {origin}:"
    yield _block(printable(shlex.join(["lowcast", command[0], *arguments, *command[1:]])), "sh")


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&~$]", r"\\\g<0>", printable(text))


def _code(text: str) -> str:
    return _text(text) if "`" in text else f"`{printable(text)}`"


def _block(code: str, language: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", code)))
    return f"{fence}{language}\n{code.strip()}\n{fence}"
