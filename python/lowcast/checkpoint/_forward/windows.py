"""Turns documents into the inputs of a model: windows of tokens."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from lowcast._arrays import Array
from lowcast.checkpoint._data.chats import Chat
from lowcast.checkpoint._data.documents import Document
from lowcast.checkpoint._data.text import pieces
from lowcast.checkpoint._explain import explained

BATCH_TOKENS = 1024


class Windows:
    """Cuts each document into inputs of at most `length` tokens, the special ones included."""

    def __init__(self, tokenizer: Any, length: int) -> None:
        self._tokenizer = tokenizer
        self.length = length
        encoding = tokenizer("a", return_special_tokens_mask=True)
        tokens, is_added = encoding["input_ids"], encoding["special_tokens_mask"]
        start = is_added.index(0) if 0 in is_added else len(tokens)
        self.opening: list[int] = tokens[:start]
        self._after: list[int] = tokens[start + is_added.count(0) :]
        if length <= len(self.opening) + len(self._after):
            raise ValueError(f"--length {length} leaves no room beside the model's special tokens")

    def of(self, documents: Iterable[Document]) -> Iterator[Array]:
        for document in documents:
            if isinstance(document.content, Chat):
                # The template writes its own special tokens.
                yield from self._cut(self.render(document.where, document.content), [], [])
            else:
                yield from self._cut(document.content, self.opening, self._after)

    def first(self, documents: Iterable[Document], limit: int) -> tuple[list[Array], bool]:
        """The inputs that hold the first `limit` tokens, and whether there are more."""
        taken = []
        for window in self.of(documents):
            if limit > 0:
                taken.append(window[:limit])
            limit -= len(window)
            if limit < 0:
                return taken, True
        return taken, False

    def _cut(self, text: str, before: list[int], after: list[int]) -> Iterator[Array]:
        tokens = itertools.chain.from_iterable(
            self._tokenizer(piece, add_special_tokens=False)["input_ids"]
            for piece in pieces([text])
        )
        room = self.length - len(before) - len(after)
        # The text may hold the special tokens already, and a window is to have each once.
        while some := list(
            itertools.islice(itertools.dropwhile(before.__contains__, tokens), room)
        ):
            while some and some[-1] in after:
                some.pop()
            if some:
                yield np.array([*before, *some, *after], np.int32)

    def render(self, where: str, chat: Chat, *, for_reply: bool = False) -> str:
        if self._tokenizer.chat_template is None:
            raise ValueError(
                f"{where}: this is a chat, and the model has no chat template; give it plain text, "
                "or choose a field of text with --field"
            )
        with explained(f"{where}: the model's chat template refuses it"):
            return self._apply(chat, in_parts=self._needs_parts, for_reply=for_reply)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates of vision-language models drop a content that is a plain string."""
        word = "sample"
        chat = Chat([{"role": "user", "content": word}])
        try:
            return word not in self._apply(chat, in_parts=False)
        except Exception:  # A template may raise anything, and may also want more messages.
            return False

    def _apply(self, chat: Chat, *, in_parts: bool, for_reply: bool = False) -> str:
        messages = chat.messages
        if in_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        options = {"tools": chat.tools, "add_generation_prompt": for_reply}
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))


def batches(windows: Iterable[Array], tokens: int = BATCH_TOKENS) -> list[Array]:
    """Stacks windows of one length, so that none is padded, in the order of each batch's first."""
    groups: list[list[Array]] = []
    open_groups: dict[int, list[Array]] = {}
    for window in windows:
        group = open_groups.get(len(window))
        if group is None or (len(group) + 1) * len(window) > tokens:
            group = open_groups[len(window)] = []
            groups.append(group)
        group.append(window)
    return [np.stack(group) for group in groups]
