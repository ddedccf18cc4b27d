"""One reply of a model to one prompt, as it is made, with what it took."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from lowcast.checkpoint._data.chats import Chat
from lowcast.checkpoint._explain import explained
from lowcast.checkpoint._forward.quiet import quiet_transformers
from lowcast.checkpoint._forward.text import load_tokenizer
from lowcast.checkpoint._forward.windows import Windows

from ._loading import LoadOptions, OpenedModel, load


@dataclass(frozen=True)
class Request:
    prompt: str
    max_tokens: int
    system: str | None = None
    # The prompt is a user's message, if the model has a chat template.
    as_chat: bool = True
    # Where one of these is None, the checkpoint's own setting holds.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Reply:
    prompt_tokens: int
    tokens: int
    # Until the first token, which is mostly the time to read the prompt, and from then on.
    first_seconds: float
    later_seconds: float
    # It reached `max_tokens` or the model's last position, before the model ended it.
    is_cut_short: bool
    weight_bytes: int


def reply(
    opened: OpenedModel, options: LoadOptions, request: Request, on_text: Callable[[str], object]
) -> Reply:
    """All that can be refused is, before the weights are read."""
    name = opened.folder.name
    _check_generates(opened)
    tokenizer = load_tokenizer(opened.folder, trust_code=opened.trusts_code)
    prompt = _tokens(name, tokenizer, request)
    limit = _room(name, opened.config, len(prompt), request.max_tokens)
    model = load(opened, options)
    streamer, inputs = _Streamer(tokenizer, on_text), torch.tensor([prompt])
    with _seeded(request.seed), torch.inference_mode(), _running(name):
        output = model.generate(
            input_ids=inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=limit,
            streamer=streamer,
            **_settings(request),
        )
    start, first, *_ = times = streamer.times
    has_ended = torch.isin(output[0, -1], torch.tensor(_end_tokens(model)))
    is_cut_short = len(times) > limit and not has_ended
    spans = first - start, times[-1] - first
    return Reply(len(prompt), len(times) - 1, *spans, is_cut_short, weight_bytes(model))


def weight_bytes(model: torch.nn.Module) -> int:
    """Of its parameters and buffers. Memory that several of them share counts once."""
    storages = [tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class _Streamer(transformers.TextStreamer):  # type: ignore[misc]
    def __init__(self, tokenizer: Any, on_text: Callable[[str], object]) -> None:
        # Tidying the spaces would change text that has been shown already.
        decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        super().__init__(tokenizer, skip_prompt=True, **decoding)
        self._on_text = on_text
        self.times = [time.perf_counter()]

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)


def _check_generates(opened: OpenedModel) -> None:
    model = opened.build(opened.wanted_class, torch.float32)
    what = f"{opened.folder.name}: {type(model).__name__}"
    if not model.can_generate():
        raise ValueError(f"{what} does not generate text; lowcast.torch.from_pretrained loads it")
    if model.main_input_name != "input_ids":
        raise ValueError(f"{what} takes {model.main_input_name}, not text")


def _tokens(name: str, tokenizer: Any, request: Request) -> list[int]:
    if not request.prompt.strip():
        raise ValueError("the prompt is empty")
    text, is_chat = request.prompt, request.as_chat and tokenizer.chat_template is not None
    if request.system is not None and not is_chat:
        cause = f"{name} has none" if request.as_chat else "--no-chat turns that off"
        raise ValueError(f"--system needs a chat template, and {cause}")
    if is_chat:
        turns = {"system": request.system, "user": text}
        chat = Chat([{"role": k, "content": v} for k, v in turns.items() if v is not None])
        text = Windows(tokenizer, sys.maxsize).render(name, chat, for_reply=True)
    with explained(f"{name}: its tokenizer refuses the prompt"):
        # A template writes its own special tokens.
        return list(tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"])


def _room(name: str, config: Any, prompt_tokens: int, wanted: int) -> int:
    """How many tokens the reply may have."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not positions or positions < 0:
        return wanted
    if prompt_tokens + (not config.is_encoder_decoder) > positions:
        raise ValueError(
            f"the prompt has {prompt_tokens:,} tokens, and {name} takes {positions:,} in all"
        )
    return int(min(wanted, positions - (1 if config.is_encoder_decoder else prompt_tokens)))


def _settings(request: Request) -> dict[str, Any]:
    sampling = {"temperature": request.temperature, "top_p": request.top_p, "top_k": request.top_k}
    settings: dict[str, Any] = {key: value for key, value in sampling.items() if value is not None}
    if settings:
        settings = (
            {"do_sample": False} if request.temperature == 0 else settings | {"do_sample": True}
        )
    if request.repetition_penalty is not None:
        settings["repetition_penalty"] = request.repetition_penalty
    # A search among several replies has none to show until it ends.
    return settings | {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}


def _end_tokens(model: Any) -> Any:
    tokens = model.generation_config.eos_token_id
    return [] if tokens is None else tokens


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    with torch.random.fork_rng(devices=[], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def _running(name: str) -> Iterator[None]:
    """What `on_text` raises about its pipe or its file is no fault of the model."""
    try:
        with quiet_transformers(keep_bars=False), explained(f"{name}: cannot generate"):
            yield
    except ValueError as error:
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        raise
