"""A Hugging Face model under calibration. Importing this needs torch and transformers."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from lowcast import Calibrator
from lowcast._arrays import Array
from lowcast._cli.calibration_text import Document
from lowcast._files import hub
from lowcast._observe import is_conv1d, observe_inputs

# A tokenizer needs many times the memory of its text, and a whole corpus may be one line.
_MOST_CHARACTERS = 1 << 19


class TextModel:
    """It loads the weights last, so that a fault in the text is found before their download."""

    def __init__(self, source: str) -> None:
        transformers.logging.set_verbosity_error()
        self._source = source
        if Path(source).is_file():
            raise ValueError(f"{source}: give the model's folder or its hub id, not a file")
        if Path(source).is_dir() and not Path(source, "config.json").is_file():
            raise FileNotFoundError(f"{source}: the folder has no config.json")
        if not Path(source).is_dir() and _is_uncached(source):
            hub.list_files(source)  # Says why, if the hub has no such model to give.
        with self._explained("read its configuration"):
            self._config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        if getattr(self._config, "quantization_config", None):
            raise ValueError(f"{source}: the model is quantized already; calibrate the original")
        with self._explained("load its tokenizer"):
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False
            )
        # Where the files are missing, transformers makes up a tokenizer that knows no word.
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids) + 1:
            raise FileNotFoundError(f"{source}: the model has no tokenizer files")

    @property
    def longest_input(self) -> int:
        positions = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        return int(min(self._tokenizer.model_max_length, positions or float("inf")))

    def windows(self, documents: Iterable[Document], length: int) -> Iterator[Array]:
        """Cuts each document into inputs of at most `length` tokens, the special ones included."""
        before, after = self._special_tokens()
        if length <= len(before) + len(after):
            raise ValueError(f"--length {length} leaves no room beside the model's special tokens")
        for document in documents:
            if isinstance(document.content, str):
                text, start, end = document.content, before, after
            else:
                text, start, end = self._chat(document), [], []  # The template writes its own.
            tokens = self._tokens(text)
            while some := list(itertools.islice(tokens, length - len(start) - len(end))):
                yield np.array([*start, *some, *end], np.int32)

    def load(self, dtype: str, device: str, *, show_progress: bool) -> Any:
        if not show_progress:
            transformers.logging.disable_progress_bar()
        with self._explained(f"use the device {device!r}"):
            torch.zeros(1, device=device).cpu()
        # The class that saved the checkpoint gives its layers the checkpoint's names.
        names = self._config.architectures or ()
        kind = getattr(transformers, names[0], None) if names else None
        with self._explained("load its weights"):
            model, report = (kind or transformers.AutoModel).from_pretrained(
                self._source, dtype=dtype, output_loading_info=True, trust_remote_code=False
            )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(
                f"{self._source}: the files lack {len(missing)} of the model's tensors, such as "
                f"{missing[0]}, and random ones would give wrong scales"
            )
        with self._explained(f"move it to {device!r}"):
            return model.to(device)

    def count_inputs(
        self,
        model: Any,
        windows: Iterable[Array],
        new_calibrator: Callable[[], Calibrator],
        advance: Callable[[int], None],
    ) -> dict[str, Calibrator]:
        """Runs the model, and returns a calibrator for each of its Linear layers."""
        layers = {
            name: module
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) or is_conv1d(module)
        }
        calibrators = {name: new_calibrator() for name in layers}

        def batches() -> Iterator[dict[str, Any]]:
            for window in windows:
                tokens = torch.from_numpy(window).long()[None].to(model.device)
                target = {"labels": tokens} if self._config.is_encoder_decoder else {}
                yield {"input_ids": tokens, **target}
                advance(len(window))

        with self._explained("run it on the text"):
            observe_inputs(
                model, layers, batches(), lambda name, rows: calibrators[name].update(rows.cpu())
            )
        return calibrators

    def _tokens(self, text: str) -> Iterator[int]:
        for first in range(0, len(text), _MOST_CHARACTERS):
            part = text[first : first + _MOST_CHARACTERS]
            yield from self._tokenizer(part, add_special_tokens=False)["input_ids"]

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """Those that the tokenizer puts before a text, and after it."""
        encoding = self._tokenizer("a", return_special_tokens_mask=True)
        tokens, is_added = encoding["input_ids"], encoding["special_tokens_mask"]
        start = is_added.index(0) if 0 in is_added else len(tokens)
        return tokens[:start], tokens[start + is_added.count(0) :]

    def _chat(self, document: Document) -> str:
        if self._tokenizer.chat_template is None:
            raise ValueError(
                f"{document.where}: this is a chat, and the model has no chat template"
            )
        with self._explained(f"apply its chat template to {document.where}"):
            return str(self._tokenizer.apply_chat_template(document.content, tokenize=False))

    @contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # The types are those of whichever libraries the model uses.
            raise ValueError(f"{self._source}: cannot {action}: {hub._cause(error)}") from error


def _is_uncached(model_id: str) -> bool:
    try:
        return hub.cached_folder(model_id) is None
    except ValueError:
        raise FileNotFoundError(f"{model_id}: no such folder, and not a hub id") from None
