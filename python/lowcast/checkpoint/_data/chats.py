"""Chats in the forms that data sets have them, as the messages that chat templates take."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lowcast.checkpoint._data.text import tidy

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"} | {
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    """Each has a role, and a content that is a string."""
    tools: list[Any] | None = None


def read_chat(turns: object, system: object = None, tools: object = None) -> Chat | None:
    """None if `turns` is not a list of messages, in OpenAI's form or in ShareGPT's."""
    turns = _parsed(turns)
    if not isinstance(turns, list):
        return None
    messages = [message for turn in turns if (message := _message(turn))]
    if len(messages) < len(turns):
        return None
    if messages and isinstance(system, str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": tidy(system)})
    tools = _without_nulls(_parsed(tools))
    return Chat(messages, tools if tools and isinstance(tools, list) else None)


def _message(turn: object) -> dict[str, Any] | None:
    if not isinstance(turn, Mapping):
        return None
    if not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
        return None
    message: dict[str, Any] = _without_nulls(turn)
    role = message.pop("role", None) or message.pop("from", None)
    content = _text(message.pop("content", None) or message.pop("value", ""))
    if not isinstance(role, str) or content is None:
        return None
    # Some templates ask only whether the key is there.
    calls = _parsed(message.pop("tool_calls", None)) or []
    if not isinstance(calls, list):
        return None
    if calls:
        message["tool_calls"] = calls
    for call in calls:
        match call:
            case {"function": {"arguments": str(arguments)} as function}:
                function["arguments"] = _parsed(arguments)  # Templates take an object.
    return {"role": _ROLES.get(role.lower(), role.lower()), "content": tidy(content), **message}


def _text(content: object) -> str | None:
    """Of a content in parts, those that are text: pictures and sound are left out."""
    if isinstance(content, list):
        parts = [part.get("text", "") if isinstance(part, Mapping) else part for part in content]
        is_text = all(isinstance(part, str) for part in parts)
        return "\n".join(filter(None, parts)) if is_text else None
    return content if isinstance(content, str) else None


def _parsed(value: object) -> object:
    """A table's cell holds a list or an object as JSON or, if pandas wrote it, as Python."""
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(value) if value.startswith("[{'") else json.loads(value)
    return value


def _without_nulls(value: object) -> Any:
    """A table gives each message the keys of all the others, with null for a value."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
