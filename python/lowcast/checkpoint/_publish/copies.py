"""Decides which of a source's files are copied, checks them, and copies them."""

import fnmatch
import json
import posixpath
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lowcast._files import bounded_json, git_lfs, safetensors
from lowcast._files.atomic_write import atomic_write
from lowcast._files.model_folder import CONFIG_FILE, ModelFolder, is_hidden
from lowcast.checkpoint._formats import SETTINGS_FILES, SHARD_STEMS
from lowcast.checkpoint._local_paths import without_local_paths
from lowcast.checkpoint._publish import needed_files

CARD_FILE = "README.md"

_MAX_CARD_BYTES = 5_000_000
_REWRITTEN = (CONFIG_FILE, *SETTINGS_FILES, CARD_FILE)
# A loader would take these for the output's own weights, or for their description.
_OWN_WEIGHTS = re.compile(
    rf"({'|'.join(SHARD_STEMS)})(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|(hf_quant|quant|quantize|quantization)_config\.json"
)
_OTHER_WEIGHTS = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?|recipe\.yaml")
_ADAPTER = re.compile(r"([^/]+/)?adapter_(config\.json|model\.(safetensors|bin))")
_ADAPTER_CONFIG = "adapter_config.json"
_LITTER = re.compile(r"(.*/)?(\.DS_Store|\.gitattributes|__pycache__/[^/]+\.pyc)")
# The hub's cache, git-annex and DVC keep a file under the hash of its content.
_STORED_BY_CONTENT = re.compile(r"(/blobs/[^/]+|[0-9a-f]{30}[^/]*)$")


def is_adapter(file: str) -> bool:
    return bool(_ADAPTER.fullmatch(file))


@dataclass(frozen=True)
class Copies:
    folder: ModelFolder
    copied: list[str]
    skipped: list[str]
    # The source's own card, of which the output's keeps the licence and the credits.
    card: str | None
    # Those that the user named.
    asked: Collection[str]

    def fetch(self, *, quantized_source: bool) -> None:
        """Fetch every file, and refuse one that is not what its name says."""
        for file in filter(None, (CONFIG_FILE, *self.copied, self.card)):
            path = self.folder.fetch(file)
            if file not in self.asked:
                _refuse_stray_link(file, path)
            if not path.is_file():
                raise ValueError(f"{path}: a broken link, or not a regular file")
            if file == self.card and path.stat().st_size > _MAX_CARD_BYTES:
                raise ValueError(
                    f"{path}: over the limit of {_MAX_CARD_BYTES // 10**6} MB for a card"
                )
            with path.open("rb") as content:
                git_lfs.refuse_pointer(content.read(len(git_lfs.SIGNATURE)), f"{path}: ")
            beside_weights = "/" not in file and file.endswith(".safetensors")
            if quantized_source and beside_weights and file not in self.asked:
                _refuse_codes(path)

    def write(self, output: Path) -> None:
        for file in self.copied:
            path = self.folder.fetch(file)
            (output / file).parent.mkdir(parents=True, exist_ok=True)
            with path.open("rb") as original, atomic_write(output / file) as copy:
                if cleaned := _cleaned_config(path):
                    copy.write(cleaned)
                else:
                    shutil.copyfileobj(original, copy)


def choose_copies(
    folder: ModelFolder, weight_files: Iterable[str], patterns: Sequence[str], *, quantizing: bool
) -> Copies:
    """Put each file but those that a conversion rewrites among the copied or the skipped."""
    converted = {*weight_files, *_REWRITTEN}
    others = [file for file in folder.files if file not in converted]
    allowed = [f for f in others if not _OWN_WEIGHTS.fullmatch(f) and not f.endswith("/")]
    # To name the config or the card is to vouch for a link of that name.
    local = [
        file for file in (CONFIG_FILE, CARD_FILE) if file in folder.files and not folder.remote
    ]
    nameable = [*allowed, *(file for file in local if folder.fetch(file).is_symlink())]
    asked: set[str] = set()
    for pattern in patterns:
        matching = _matching(pattern, nameable)
        if not matching:
            raise ValueError(f"--copy {pattern!r} matches no file that can be copied")
        asked.update(matching)
    wanted = needed_files.needed_files(folder) | asked | _adapters(folder, asked, quantizing)
    copied = [file for file in allowed if file in wanted]
    card = CARD_FILE if CARD_FILE in folder.files else None
    folder.require(filter(None, (*copied, card)))
    if not folder.is_fully_listed and not any(map(needed_files.is_tokenizer_or_processor, copied)):
        raise folder.lack_of(
            "its tokenizer or processor (tokenizer.json, tokenizer_config.json, "
            "preprocessor_config.json or the like)"
        )
    return Copies(folder, copied, sorted(set(others).difference(copied)), card, asked)


def other_work(folder: ModelFolder) -> list[str]:
    """The files in a model's folder that are no part of the model."""
    needed = needed_files.needed_files(folder, only_certain=True).union(_REWRITTEN)
    return [
        file
        for file in folder.files
        if file not in needed
        and not any(names.fullmatch(file) for names in (_OWN_WEIGHTS, _OTHER_WEIGHTS, _LITTER))
    ]


def _matching(pattern: str, files: Iterable[str]) -> list[str]:
    """As in a shell, a wildcard does not match a hidden name."""
    pattern = posixpath.normpath(pattern)
    test = re.compile("|".join(map(fnmatch.translate, (pattern, f"{pattern}/*"))))
    return [
        file
        for file in files
        if file == pattern or (test.match(file) and (is_hidden(pattern) or not is_hidden(file)))
    ]


def _adapters(folder: ModelFolder, asked: Collection[str], quantizing: bool) -> set[str]:
    snapshots = needed_files.snapshot_folders(folder)
    files = {
        file
        for file in folder.files
        if is_adapter(file)
        and posixpath.dirname(file) not in snapshots
        and not (is_hidden(file) or needed_files.is_training_state(file))
    }
    if quantizing and _ADAPTER_CONFIG in files and files.isdisjoint(asked):
        raise ValueError(
            f"{folder.name}: holds an adapter ({_ADAPTER_CONFIG}), which was made for the float "
            "layers; merge it into the model first, or keep it as it is with --copy 'adapter_*'"
        )
    return files


def _refuse_stray_link(file: str, path: Path) -> None:
    """A repository can hold a link to any file of whoever clones it."""
    if not path.exists():
        return
    root = path.absolute().parents[file.count("/")].resolve()
    target = path.resolve()
    if target.is_relative_to(root) and not is_hidden(target.relative_to(root).as_posix()):
        return
    is_usual = (
        target.name == path.name and _is_model_file(path.name) and not is_hidden(target.parent.name)
    )
    if not is_usual and not _STORED_BY_CONTENT.search(target.as_posix()):
        raise ValueError(
            f"{path}: a link to {target}, which is no file of the model; "
            f"if it may be published, pass --copy {file}"
        )


def _is_model_file(name: str) -> bool:
    return needed_files.is_known(name) or name.endswith((".safetensors", ".bin", ".py", CARD_FILE))


def _refuse_codes(path: Path) -> None:
    for tensor in safetensors.read_header(path).tensors.values():
        if tensor.name.endswith((".weight_scale", ".weight_scale_inv")):
            raise ValueError(
                f"{path}: holds quantized weights that the output's config would not describe; "
                "list its tensors in the model's index, or move it out of the folder"
            )


def _cleaned_config(path: Path) -> bytes | None:
    """A config without its local paths, if it has any."""
    if path.name.endswith(CONFIG_FILE):
        with suppress(ValueError):
            config = bounded_json.read_object(path)
            if (cleaned := without_local_paths(config)) != config:
                return f"{json.dumps(cleaned, indent=2)}\n".encode()
    return None
