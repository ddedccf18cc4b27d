"""A model's configuration, tokenizer and weights, as transformers loads them from one commit."""

import inspect
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from lowcast._files import bounded_json
from lowcast._files.model_files import locate
from lowcast._files.model_folder import CONFIG_FILE
from lowcast.checkpoint._explain import explained


class Pretrained:
    """It loads the weights last, so that a fault in the text is found before their download.

    Attributes:
        path: Where the files are. For a hub id, that is the commit's folder in the cache.
        name: The hub id, or else the last part of the path, so that it may be published.
    """

    def __init__(self, source: str, revision: str | None) -> None:
        self._source = source
        folder = locate(source, revision)
        if isinstance(folder, Path):
            raise ValueError(f"{source}: give the model's folder or its hub id, not a file")
        self.folder = folder
        if CONFIG_FILE not in self.folder.files:
            raise FileNotFoundError(f"{source}: the model has no {CONFIG_FILE}")
        self.path = self.folder.fetch(CONFIG_FILE).parent
        self.name = self.folder.hub_id or Path(os.path.normpath(self.path.absolute())).name
        bounded_json.read_object(self.path / CONFIG_FILE)  # Its errors are clearer.
        self._origin = {"revision": self.folder.commit, "trust_remote_code": False}
        with self.explained("read its configuration"):
            self._config = transformers.AutoConfig.from_pretrained(source, **self._origin)
            self._class = _model_class(self._config)
        if getattr(self._config, "quantization_config", None):
            raise ValueError(f"{source}: the model is quantized already; calibrate the original")
        if "input_ids" not in inspect.signature(self._class.forward).parameters:
            raise ValueError(
                f"{source}: {self._class.__name__} takes {self._class.main_input_name}, not text, "
                "so text cannot calibrate it; the scheme w8a8 needs no calibration"
            )
        with self.explained("load its tokenizer"):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(source, **self._origin)
        # Where the files are missing, transformers makes up a tokenizer that knows no word.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids) + 1:
            raise FileNotFoundError(f"{source}: the model has no tokenizer files")

    @property
    def longest_input(self) -> int:
        positions = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        return int(min(self.tokenizer.model_max_length, positions or float("inf")))

    def load(self, dtype: str, device: str) -> Any:
        with self.explained(f"use the device {device!r}"):
            torch.zeros(1, device=device).cpu()
        with self.explained("load its weights"):
            model, report = self._class.from_pretrained(
                self._source, dtype=dtype, output_loading_info=True, **self._origin
            )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(
                f"{self._source}: the files lack {len(missing)} of the model's tensors, such as "
                f"{missing[0]}, and random ones would give wrong scales"
            )
        with self.explained(f"move it to {device!r}"):
            return model.to(device)

    def explained(self, action: str) -> AbstractContextManager[None]:
        return explained(f"{self._source}: cannot {action}")


@contextmanager
def quiet_transformers(*, keep_bars: bool) -> Iterator[None]:
    logging = transformers.logging
    level, hides_bars = logging.get_verbosity(), logging.is_progress_bar_enabled() and not keep_bars
    logging.set_verbosity_error()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if hides_bars:
            logging.enable_progress_bar()


def _model_class(config: Any) -> Any:
    """The class that saved the checkpoint has all of its layers."""
    names = config.architectures or ()
    if named := getattr(transformers, names[0], None) if names else None:
        return named
    base = transformers.MODEL_MAPPING[type(config)]
    return base[0] if isinstance(base, tuple | list) else base
