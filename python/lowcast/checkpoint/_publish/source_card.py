"""What stays true of a model's card once its weights are converted: the licence and the credits."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from lowcast._files.model_folder import HUB_ID
from lowcast.checkpoint._formats import FORMATS
from lowcast.checkpoint._local_paths import is_local_path, text_without_local_paths
from lowcast.checkpoint._schemes import SCHEMES

TAG = "lowcast"
HISTORY_HEADING = "How it was made"
CREDITS_HEADING = "From the original model's card"

_MAX_DEPTH = 16
_METADATA = re.compile(r"\s*---\n(.*?\n)??---[ \t]*(\n|\Z)", re.S)
# Scores can be most of a card, and take long to parse.
_SCORES = re.compile(r"^model-index:.*\n([- \t#].*\n|\n)*", re.M)
_KEPT_KEYS = re.compile(
    r"licen[cs]e\w*|language|datasets|pipeline_tag|library_name|extra_gated_\w+"
)
_STORAGE_TAG = re.compile(
    r"(?i)(mx|nv)?(b?f(loat|p)?|int)\d+|w\d+a\d+.*|fp8.*|\d+-?bits?|quant.*"
    r"|gguf|awq|gptq|onnx|openvino|coreml|mlx|tf|jax|transformers\.js|model-index|mteb|.*leaderboard"
    rf"|{'|'.join(map(re.escape, (*FORMATS, *SCHEMES)))}"
)
_CREDIT_HEADING = re.compile(
    r"(?i)licen[cs]|\bcit(e|ing|ation)|bibtex|credit|acknowledg|author|attribution|copyright"
    r"|\bterms\b|\bnotice|disclaimer|limitation|\bbias|\brisks?\b|ethic|use polic|out-of-scope"
    r"|许可|协议|引用|致谢"
)
# They show how to load the source's own weights.
_EXAMPLE_HEADING = re.compile(r"(?i)how to|\busage\b|example|quick ?start|get(ting)? started")
_LOADING_CODE = re.compile(r"^\W*(import|from \S+ import) |from_pretrained|pipeline\(", re.M)
_CREDIT_LINE = re.compile(
    r"(?i)licen[cs]e|copyright|©|built with|(develop|creat|train|fund|shar|releas|publish|tun)ed by"
    r"|(introduced|proposed) in|organi[sz]ed by|in collaboration with|\bwe thank"
    r"|\bmade by|\bthanks to|(developers?|authors?|creators?|credits?)\W{0,3}:"
)
# Of contents, or of scores with a column for the licence.
_TABLE = re.compile(r"\]\(#|^[ |:]*-[-: ]*\|", re.M)


@dataclass(frozen=True)
class SourceCard:
    metadata: dict[str, Any] = field(default_factory=dict)
    # Markdown, as is the history.
    credits: str = ""
    # Of a card that lowcast wrote: the conversions so far, and the model that they began with.
    history: str = ""
    original: str | None = None


class _PlainLoader(yaml.SafeLoader):
    """Refuses aliases, by which a few lines can stand for gigabytes, and deep nesting."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent) or len(self.marks) > _MAX_DEPTH:
            raise yaml.YAMLError
        return super().compose_node(parent, index)

    def construct_word(self, node: yaml.ScalarNode) -> bool | str:
        """`no` is Norwegian."""
        word = str(node.value)
        return {"true": True, "false": False}.get(word.lower(), word)


_PlainLoader.add_constructor("tag:yaml.org,2002:bool", _PlainLoader.construct_word)


def read_card(path: Path) -> SourceCard:
    metadata, text = _split(path.read_text("utf-8-sig", errors="replace"))
    kept = {
        key: value
        for key, value in metadata.items()
        if _KEPT_KEYS.fullmatch(str(key)) and not is_local_path(value)
    }
    kept["datasets"] = _hub_ids(metadata.get("datasets")) or None
    kept["tags"] = [
        tag for tag in _strings(metadata.get("tags")) if not _STORAGE_TAG.fullmatch(tag)
    ]
    bases = _hub_ids(metadata.get("base_model"))
    if TAG in kept["tags"] and f"\n## {HISTORY_HEADING}\n" in text:
        history, _, credits = text.partition(f"\n## {HISTORY_HEADING}\n")[2].partition(
            f"\n## {CREDITS_HEADING}\n"
        )
        return SourceCard(
            kept,
            text_without_local_paths(credits.strip()),
            history.strip(),
            next(iter(bases), None),
        )
    lineage = [f"It derives from {', '.join(f'`{base}`' for base in bases)}."] if bases else []
    return SourceCard(kept, text_without_local_paths("\n\n".join([*lineage, *_credits(text)])))


def _split(card: str) -> tuple[dict[Any, Any], str]:
    """Metadata that cannot be read stays in the text, where its licence is still found."""
    match = _METADATA.match(card)
    if not match:
        return {}, card
    try:
        metadata = yaml.load(_SCORES.sub("", match[1] or ""), _PlainLoader)
    except (yaml.YAMLError, ValueError):
        metadata = None
    text = card[match.end() :]
    return (metadata, text) if isinstance(metadata, dict) else ({}, f"{match[1] or ''}\n{text}")


def _strings(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [item for item in items if isinstance(item, str)]


def _hub_ids(value: object) -> list[str]:
    return [name for name in _strings(value) if HUB_ID.fullmatch(name)]


def _credits(text: str) -> list[str]:
    """Whole sections by their headings, and single paragraphs from the others."""
    from markdown_it import MarkdownIt  # Only a source with a card pays for it.

    lines = text.split("\n")
    tokens = MarkdownIt().disable("inline").parse(text)
    paragraphs, sections = [], []
    depth = None  # Of the heading whose section is being kept.
    for index, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0:
            level, title = int(token.tag[1]), tokens[index + 1].content
            if depth is None or level <= depth or _EXAMPLE_HEADING.search(title):
                # The first heading is the model's name, whatever words that has.
                is_title = level == 1 and index == 0 and len(title.split()) != 1
                depth = level if _CREDIT_HEADING.search(title) and not is_title else None
            if depth is not None:
                sections.append(f"{'#' * min(3 + level - depth, 6)} {title}")
        elif depth is not None:
            is_example = token.type == "fence" and _LOADING_CODE.search(token.content)
            if token.level == 0 and token.map and not is_example:
                sections.append("\n".join(lines[slice(*token.map)]).rstrip())
        elif token.type == "inline" and tokens[index - 1].type == "paragraph_open":
            content = token.content
            if _CREDIT_LINE.search(content) and not _TABLE.search(content):
                paragraphs.append(content)
        elif token.type == "fence" and re.match(r"\s*@\w+\s*\{", token.content) and token.map:
            paragraphs.append("\n".join(lines[slice(*token.map)]))
    return [*paragraphs, *sections]
