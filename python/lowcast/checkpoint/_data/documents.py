"""Finds the text or the chat in a record."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lowcast.checkpoint._data.chats import Chat, read_chat
from lowcast.checkpoint._data.text import tidy

_CHATS = ("messages", "conversations", "conversation")
# Alpaca's form and its relatives: a request, what it is about, and the answer.
_REQUESTS, _CONTEXTS = ("instruction", "prompt"), ("input", "context")
_ANSWERS = ("output", "response", "completion")
_MAIN_FIELDS = ("text", *_CHATS, *_REQUESTS)
_ALL_FIELDS = (*_MAIN_FIELDS, *_CONTEXTS, *_ANSWERS, "system", "tools")


class Record(NamedTuple):
    where: str
    value: object


@dataclass(frozen=True)
class Document:
    """What starts a new input of the model."""

    where: str
    content: str | Chat


def useful_fields(holder: str, names: Iterable[str], field: str | None) -> list[str]:
    """Those of `names` that a document is made from. It is an error if they would make none."""
    names = list(names)
    main, useful = (_MAIN_FIELDS, _ALL_FIELDS) if field is None else ([_plain(field)],) * 2
    if not any(_plain(name) in main for name in names):
        wanted = "'text', 'messages', 'conversations' or 'instruction'"
        raise ValueError(
            f"{holder} has no field {wanted if field is None else repr(field)}; choose one of "
            f"{[name[:40] for name in names[:10]]} with --field"
        )
    return [name for name in names if _plain(name) in (*useful, "system", "tools")]


def read_document(record: Record, field: str | None) -> Document | None:
    """None if the record is empty, as a table's rows often are."""
    where, value = record
    try:
        if isinstance(value, Mapping):
            content = _content_of_fields(where, value, field)
        else:
            content = _content(where, value, {})
        whole = content if isinstance(content, str) else vars(content)
        json.dumps(whole, ensure_ascii=False, default=str).encode()
    except RecursionError:
        raise ValueError(f"{where}: it is nested too deeply") from None
    except UnicodeEncodeError:
        raise ValueError(f"{where}: a \\u escape is only half of a character") from None
    is_empty = not (content if isinstance(content, str) else content.messages)
    return None if is_empty else Document(where, content)


def _content_of_fields(where: str, record: Mapping[str, Any], field: str | None) -> str | Chat:
    names = useful_fields(f"{where}: the record", record, field)
    # Of names that differ only in case, the one that was asked for wins.
    names.sort(key=lambda name: name == (field or _plain(name)))
    fields = {_plain(name): record[name] for name in names if record[name] not in (None, "")}
    for name in ("text", *_CHATS) if field is None else [_plain(field)]:
        if name in fields:
            value = fields[name]
            is_chat = name in _CHATS and isinstance(value, str) and value.startswith(("[{", "[]"))
            return _content(f"{where}, field {name!r}", value, fields, is_chat=is_chat)
    return _exchange(where, fields)


def _exchange(where: str, fields: Mapping[str, Any]) -> str | Chat:
    request, context, answer = (
        next((fields[name] for name in names if name in fields), "")
        for names in (_REQUESTS, _CONTEXTS, _ANSWERS)
    )
    if isinstance(request, list):  # Both sides are messages already.
        return _content(where, request + (answer if isinstance(answer, list) else []), fields)
    if not any(name in fields for name in (*_CONTEXTS, *_ANSWERS, "instruction")):
        return _content(where, request, fields)  # A prompt alone may hold its template's marks.
    turns = {"user": "\n\n".join(tidy(str(part)) for part in (request, context) if part)}
    turns["assistant"] = str(answer)
    messages = [{"role": role, "content": text} for role, text in turns.items() if text]
    return _content(where, messages, fields)


def _content(
    where: str, value: object, fields: Mapping[str, Any], *, is_chat: bool = False
) -> str | Chat:
    if isinstance(value, str) and not is_chat:
        return tidy(value)
    if chat := read_chat(value, fields.get("system"), fields.get("tools")):
        return chat
    raise ValueError(
        f"{where}: expected a string, or a list of messages that each have a role and a content, "
        f"not {json.dumps(value, default=str)[:40]}"
    )


def _plain(name: str) -> str:
    return name.strip().lower()
