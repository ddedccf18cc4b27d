"""Models on the Hugging Face hub, each at one commit."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import huggingface_hub
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from lowcast._files.atomic_write import atomic_write
from lowcast._files.hub_requests import Access, Commit, cause_of, gated
from lowcast._files.model_folder import ModelFolder, list_folder
from lowcast._files.remote_shards import RemoteShards

_UNKNOWN_MODEL_STATUSES = (401, 403, 404)
# The library tries downloads and listings again after these, but no other request.
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_SECONDS_BETWEEN_TRIES = (1, 2, 4, 8, 8)
_MAX_SECONDS_TO_WAIT = 300

_Result = TypeVar("_Result")


def open_folder(model_id: str, revision: str | None = None) -> ModelFolder:
    """Fix the model's commit, once. Without the hub, use what was downloaded of it before."""
    try:
        with _asking(model_id, revision):
            commit = _patiently(
                lambda: (
                    huggingface_hub.resolve_revision(
                        model_id,
                        revision=revision,
                        local_files_only=huggingface_hub.is_offline_mode(),
                    ).resolved
                )
            )
        files = list_files(model_id, commit)
    except ConnectionError:
        if snapshot := cached_folder(model_id, revision):
            return _CachedFolder(model_id, snapshot)
        raise
    # For a later run offline. The cache may be read-only.
    with suppress(OSError), atomic_write(_listing_path(model_id, commit)) as listing:
        listing.write(json.dumps(files).encode())
    return _HubFolder(Commit(model_id, commit), files)


def list_files(model_id: str, revision: str | None = None) -> list[str]:
    """Ask the hub for a model's files. Raises ConnectionError if the hub gives no answer."""
    with _asking(model_id, revision):
        return huggingface_hub.list_repo_files(model_id, revision=revision)


def cached_folder(model_id: str, revision: str | None = None) -> Path | None:
    """The folder of whatever was downloaded of this model before, if anything was."""
    try:
        folder = huggingface_hub.snapshot_download(
            model_id, revision=revision, allow_patterns=[], local_files_only=True
        )
    except LocalEntryNotFoundError:
        return None
    return Path(folder)


class _HubFolder(ModelFolder):
    def __init__(self, commit: Commit, files: Iterable[str]) -> None:
        super().__init__(commit.model_id, files, commit.model_id, commit.revision)
        self._commit = commit
        self.remote = RemoteShards(commit)

    def identity(self, file: str) -> object:
        return self.commit

    def _locate(self, file: str) -> Path:
        return self._commit.download(file)


class _CachedFolder(ModelFolder):
    """What the cache holds of a model, which may be only some of its files."""

    def __init__(self, model_id: str, snapshot: Path) -> None:
        self._snapshot = snapshot
        self._cached = set(list_folder(snapshot))
        self._listing = _cached_listing(model_id, snapshot.name)
        super().__init__(model_id, self._listing or self._cached, model_id, snapshot.name)

    @property
    def is_fully_listed(self) -> bool:
        return self._listing is not None

    def identity(self, file: str) -> object:
        return self.commit

    def unavailable(self, files: Iterable[str]) -> list[str]:
        return [file for file in files if file not in self._cached]

    def lack_of(self, what: str) -> OSError:
        return FileNotFoundError(
            f"{self.name}: the hub cannot be reached, and the cache lacks {what}"
        )

    def _locate(self, file: str) -> Path:
        self.require([file])
        return self._snapshot / file


def _listing_path(model_id: str, commit: str) -> Path:
    return huggingface_hub.cached_assets_path("lowcast", model_id, "files") / f"{commit}.json"


def _cached_listing(model_id: str, commit: str) -> list[str] | None:
    """The model's files as an earlier run saw them, or else as `hf download` did."""
    with suppress(OSError, ValueError):
        return list(json.loads(_listing_path(model_id, commit).read_bytes()))
    with suppress(CachedRepoTreeNotFoundError):
        tree = huggingface_hub.get_cached_repo_tree(model_id, revision=commit)
        return [file.path for file in tree]
    return None


def _patiently(request: Callable[[], _Result]) -> _Result:
    for seconds in _SECONDS_BETWEEN_TRIES:
        try:
            return request()
        except HfHubHTTPError as error:
            if error.response.status_code not in _PASSING_STATUSES:
                raise
            asked = error.response.headers.get("Retry-After", "")
            time.sleep(min(int(asked), _MAX_SECONDS_TO_WAIT) if asked.isdecimal() else seconds)
    return request()


@contextmanager
def _asking(model_id: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except GatedRepoError:
        raise gated(model_id) from None
    except RevisionNotFoundError as error:
        raise FileNotFoundError(
            f"{model_id}: the model has no branch, tag or commit {revision!r}"
        ) from error
    except Exception as error:  # The types are those of whichever HTTP client the library uses.
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in _UNKNOWN_MODEL_STATUSES:
            raise FileNotFoundError(
                f"{model_id}: no such file or folder, and no model of that name on the hub "
                "(for a private one, run `hf auth login`)"
            ) from error
        is_offline = huggingface_hub.is_offline_mode()
        cause = "HF_HUB_OFFLINE is set" if is_offline else cause_of(error, Access())
        raise ConnectionError(
            f"{model_id}: no such file or folder, and the hub cannot be reached ({cause})"
        ) from None
