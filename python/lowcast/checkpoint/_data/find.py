"""What `--data` names: a file, a folder of files, or a data set on the hub."""

import os
import re
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lowcast._models.roles import natural_order
from lowcast.checkpoint._data import json_records, text
from lowcast.checkpoint._data.documents import Document, Record, read_document

_TABLES = (".csv", ".tsv", ".parquet", ".arrow")
_KINDS = (".txt", ".text", ".md", ".rst", *json_records.SUFFIXES, *_TABLES)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# What a data set's folder holds beside its data.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE
)
_HELD_OUT = {"test", "validation", "valid", "val", "dev", "eval"}


@dataclass(frozen=True)
class Data:
    name: str
    files: tuple[Path, ...]
    """Empty for a hub data set."""
    field: str | None
    subset: str | None
    split: str | None

    def documents(self) -> Generator[Document, None, None]:
        """Reads only as far as it is asked to. It is an error if there is no document."""
        is_empty = True
        for record in self._records():
            if document := read_document(record, self.field):
                is_empty = False
                yield document
        if is_empty:
            raise ValueError(f"{self.name}: there is no text in it")

    def _records(self) -> Iterator[Record]:
        if not self.files:
            from lowcast.checkpoint._data import tables

            yield from tables.read_hub(self.name, self.subset, self.split, self.field)
        for path in self.files:
            yield from _read_file(path, self.field)


def find_data(
    data: str | os.PathLike[str],
    field: str | None = None,
    subset: str | None = None,
    split: str | None = None,
) -> Data:
    """Lists the files, and neither reads them nor asks the hub."""
    name, path = os.fspath(data), Path(data)
    if not name:
        raise ValueError("--data is an empty string")
    if not path.exists() and _HUB_ID.fullmatch(name) and text.kind_of(path) not in _KINDS:
        return Data(name, (), field, subset, split)
    path.stat()
    if subset is not None:
        raise ValueError(f"{name}: --subset is for a data set on the hub")
    if split is not None and not path.is_dir():
        raise ValueError(f"{name}: --split is for a folder, or a data set on the hub")
    files = _list_folder(path, split) if path.is_dir() else [path]
    return Data(name, tuple(files), field, subset, split)


def _list_folder(folder: Path, split: str | None) -> list[Path]:
    words = {
        path: set(re.findall("[a-z]+", str(path.relative_to(folder)).lower()))
        for path in _visible_files(folder)
        if text.kind_of(path) in _KINDS and not _NOT_DATA.fullmatch(path.name)
    }
    files = sorted(words, key=lambda path: natural_order(str(path)))
    if not files:
        raise ValueError(f"{folder}: no file's name ends in one of {', '.join(_KINDS)}")
    if split is not None:
        if files := [path for path in files if split.lower() in words[path]]:
            return files
        raise ValueError(f"{folder}: no file has the split {split!r} in its name")
    if any("train" in found for found in words.values()):
        # A model that is calibrated on them could no longer be judged by them.
        return [path for path in files if "train" in words[path] or not words[path] & _HELD_OUT]
    return files


def _visible_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (Path(parent, name) for name in files if not name.startswith("."))


def _read_file(path: Path, field: str | None) -> Iterator[Record]:
    kind = text.kind_of(path)
    if kind in _TABLES:
        yield from _read_table(path, kind, field)
        return
    with text.open_text(path) as file:
        is_json = kind in json_records.SUFFIXES or json_records.RECORD_START.match(file.start)
        if is_json or field is not None:
            yield from json_records.read_json(path, file)
        else:
            for piece in text.pieces(iter(partial(file.stream.read, text.PIECE), "")):
                yield Record(str(path), piece)


def _read_table(path: Path, kind: str, field: str | None) -> Iterable[Record]:
    from lowcast.checkpoint._data import tables  # Slow to import.

    readers = {".parquet": tables.read_parquet, ".arrow": tables.read_arrow}
    return readers.get(kind, tables.read_csv)(path, field)
