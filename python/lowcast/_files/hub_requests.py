"""Requests for the files of one commit on the Hugging Face hub."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, utils
from huggingface_hub.errors import GatedRepoError
from huggingface_hub.utils.tqdm import tqdm

_PART_OF_A_FILE = 206


@dataclass(frozen=True)
class Access:
    """Where the hub is, and who asks. What is None is left to this process's settings."""

    endpoint: str | None = None
    token: str | bool | None = field(default=None, repr=False)

    @staticmethod
    def of_this_process() -> "Access":
        return Access(constants.ENDPOINT, utils.get_token_to_send(None) or False)


@dataclass(frozen=True)
class Commit:
    model_id: str
    revision: str
    access: Access = Access()

    def cached(self, file: str) -> Path | None:
        found = huggingface_hub.try_to_load_from_cache(self.model_id, file, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def download(self, file: str, **options: Any) -> Path:
        """Into the hub's cache, unless the options name a `local_dir`."""
        options |= {"revision": self.revision, **vars(self.access)}
        with self._fetching(file):
            return Path(huggingface_hub.hf_hub_download(self.model_id, file, **options))

    def download_quietly(
        self, file: str, folder: Path | None, on_chunk: Callable[[], object]
    ) -> Path:
        """With no progress bar. `on_chunk` may raise an error, to end the download."""

        class NoBar(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

            def update(self, n: float | None = 1) -> None:
                on_chunk()

        return self.download(file, local_dir=folder, tqdm_class=NoBar)

    def read(self, file: str, start: int, stop: int) -> tuple[bytes, int | None]:
        """Those bytes, as far as the file goes, and its size if the hub tells that."""
        url = huggingface_hub.hf_hub_url(
            self.model_id, file, revision=self.revision, endpoint=self.access.endpoint
        )
        headers = utils.build_hf_headers(token=self.access.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}

        with self._fetching(file):
            timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
            response = utils.http_backoff("GET", url, headers=headers, timeout=timeout)
            utils.hf_raise_for_status(response)
        if response.status_code != _PART_OF_A_FILE:
            return response.content[start:stop], len(response.content)
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
        return response.content, int(size) if size.isdecimal() else None

    @contextmanager
    def _fetching(self, file: str) -> Iterator[None]:
        try:
            yield
        except GatedRepoError:
            raise gated(self.model_id) from None
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # The disk's, and not the hub's.
                raise
            cause = cause_of(error, self.access)
            raise OSError(f"{self.model_id}: cannot download {file} ({cause})") from None


def gated(model_id: str) -> PermissionError:
    return PermissionError(
        f"{model_id}: the model is gated; ask for access on its page, then run `hf auth login`"
    )


def cause_of(error: Exception, access: Access) -> str:
    """One line. A client or a proxy may quote the request's headers, so the token is taken out."""
    text = str(error)
    if token := utils.get_token_to_send(access.token):
        text = text.replace(token, "TOKEN")
    return text.strip().partition("\n")[0] or type(error).__name__
