"""A data set as the windows of tokens that one model takes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import transformers

from lowcast._arrays import Array
from lowcast._files import bounded_json
from lowcast._files.model_folder import CONFIG_FILE, ModelFolder
from lowcast.checkpoint._data.documents import Document
from lowcast.checkpoint._explain import explained
from lowcast.checkpoint._forward import architecture
from lowcast.checkpoint._forward.windows import Windows


class Text(NamedTuple):
    windows: list[Array]
    has_more: bool


def read_text(
    model: ModelFolder,
    data_name: str,
    documents: Iterable[Document],
    *,
    tokens: int,
    length: int | None,
    default_length: int,
) -> Text:
    """The first `tokens` tokens. It needs none of the model's weights."""
    windows, has_more = windows_for(model, length, default_length).first(documents, tokens)
    if not windows:
        raise ValueError(f"{data_name}: there is no text in it")
    return Text(windows, has_more)


def windows_for(model: ModelFolder, length: int | None, default_length: int) -> Windows:
    """Without a `length`, a window has the default one, or the model's limit if that is less."""
    config = _checked_config(model)
    tokenizer = load_tokenizer(model)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    longest = int(min(tokenizer.model_max_length, positions or float("inf")))
    if length is not None and length > longest:
        raise ValueError(f"--length {length} is over the model's limit, {longest}")
    return Windows(tokenizer, length or min(default_length, longest))


def load_tokenizer(model: ModelFolder, *, trust_code: bool = False) -> Any:
    with explained(f"{model.name}: cannot load its tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            model.name, revision=model.commit, trust_remote_code=trust_code
        )
    # Where the files are missing, transformers makes up a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise FileNotFoundError(f"{model.name}: the model has no tokenizer files")
    return tokenizer


def _checked_config(model: ModelFolder) -> Any:
    if CONFIG_FILE not in model.files:
        raise FileNotFoundError(f"{model.name}: the model has no {CONFIG_FILE}")
    path = model.fetch(CONFIG_FILE)
    bounded_json.read_object(path)  # Its errors are clearer.
    return architecture.read_config(model.name, path.parent)
