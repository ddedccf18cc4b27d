"""Models on the Hugging Face hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import (
    hf_hub_download,
    list_repo_files,
    parse_safetensors_file_metadata,
    snapshot_download,
)
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, LocalEntryNotFoundError

_UNKNOWN_MODEL_STATUSES = (401, 403, 404)


def list_files(model_id: str) -> list[str]:
    """Ask the hub for a model's files. Raises ConnectionError if the hub gives no answer."""
    try:
        return list_repo_files(model_id)
    except Exception as error:  # The types are those of whichever HTTP client the library uses.
        if isinstance(error, GatedRepoError):
            raise _gated(model_id) from error
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else None
        if status in _UNKNOWN_MODEL_STATUSES:
            raise FileNotFoundError(
                f"{model_id}: no such file or folder, and no model of that name on the hub "
                "(for a private one, run `hf auth login`)"
            ) from error
        raise ConnectionError(
            f"{model_id}: no such file or folder, and the hub cannot be reached ({_cause(error)})"
        ) from error


def download(model_id: str, file_name: str) -> Path:
    with _fetching(model_id, file_name):
        return Path(hf_hub_download(model_id, file_name))


def fetch_header(model_id: str, file_name: str) -> dict[str, object]:
    """The entries of a safetensors file's header, without the download of its data."""
    with _fetching(model_id, file_name):
        tensors = parse_safetensors_file_metadata(model_id, file_name).tensors
    return {
        name: {"dtype": info.dtype, "shape": info.shape, "data_offsets": info.data_offsets}
        for name, info in tensors.items()
    }


@contextmanager
def _fetching(model_id: str, file_name: str) -> Iterator[None]:
    try:
        yield
    except GatedRepoError as error:
        raise _gated(model_id) from error
    except Exception as error:
        raise OSError(f"{model_id}: cannot download {file_name} ({_cause(error)})") from error


def cached_folder(model_id: str) -> Path | None:
    """The folder of whatever was downloaded of this model before, if anything was."""
    try:
        return Path(snapshot_download(model_id, allow_patterns=[], local_files_only=True))
    except LocalEntryNotFoundError:
        return None


def _gated(model_id: str) -> PermissionError:
    return PermissionError(
        f"{model_id}: the model is gated; ask for access on its page, then run `hf auth login`"
    )


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
