"""The rows of CSV, Parquet and Arrow files and of hub data sets, as `datasets` streams them."""

import csv
import glob
import io
import itertools
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets

from lowcast.checkpoint._data.documents import Record, useful_fields
from lowcast.checkpoint._data.text import open_text
from lowcast.checkpoint._explain import explained

_SEPARATORS = ",\t;|"
_ROWS_AT_ONCE = 256


def read_csv(path: Path, field: str | None) -> Iterator[Record]:
    with open_text(path) as file:
        start, encoding = file.start, file.stream.encoding
    if not start:
        return
    with explained(f"{path}: cannot read its first row"):
        headers = {separator: _first_row(start, separator) for separator in _SEPARATORS}
    separator = max(headers, key=lambda separator: len(headers[separator]))
    header = headers[separator]
    useful_fields(f"{path}: the first row, which must name the columns,", header, field)
    # Names may be empty or repeated, and a cell such as 007 or NA is text.
    columns = {str(index): datasets.Value("string") for index in range(len(header))}
    with _reading(str(path)) as cache:
        rows = datasets.IterableDataset.from_csv(
            _pattern(path),
            features=datasets.Features(columns),
            cache_dir=cache,
            column_names=list(columns),
            sep=separator,
            encoding=encoding,
            na_filter=False,
            skipinitialspace=True,
            chunksize=_ROWS_AT_ONCE,
        )
        # Read as a row, the header makes any longer row an error.
        for number, row in itertools.islice(enumerate(rows, 1), 1, None):
            yield Record(f"{path}, row {number}", dict(zip(header, row.values(), strict=True)))


def read_parquet(path: Path, field: str | None) -> Iterator[Record]:
    with _reading(str(path)) as cache:
        rows = datasets.IterableDataset.from_parquet(
            _pattern(path), cache_dir=cache, batch_size=_ROWS_AT_ONCE
        )
    return _records(str(path), rows, field)


def read_arrow(path: Path, field: str | None) -> Iterator[Record]:
    with _reading(str(path)):
        rows = datasets.IterableDataset.from_file(str(path))
    return _records(str(path), rows, field)


def read_hub(
    name: str, subset: str | None, split: str | None, field: str | None
) -> Iterator[Record]:
    with explained(f"{name}: no such file or folder, and the hub gives no data set"), _quiet():
        try:
            splits = datasets.load_dataset(name, subset, streaming=True)
        except ValueError:
            subsets = datasets.get_dataset_config_names(name)
            if subset in subsets or (subset is None and len(subsets) == 1):
                raise
            splits = None
    if splits is None:
        raise ValueError(
            f"{name}: the data set has subsets; choose one of {subsets[:20]} with --subset"
        )
    if split is None:
        split = next(iter(splits)) if len(splits) == 1 else "train"
    if split not in splits:
        raise ValueError(
            f"{name}: there is no split {split!r}; choose one of {list(map(str, splits))} "
            "with --split"
        )
    return _records(name, splits[split], field)


def _records(name: str, rows: Any, field: str | None) -> Iterator[Record]:
    if rows.column_names:
        # The others may be pictures or sound, which would be fetched and decoded.
        rows = rows.select_columns(useful_fields(f"{name}: the table", rows.column_names, field))
    with _reading(name):
        for number, row in enumerate(rows, 1):
            yield Record(f"{name}, row {number}", row)


def _first_row(text: str, separator: str) -> list[str]:
    first_line = io.StringIO(text, newline=None).readline()
    return next(csv.reader([first_line], delimiter=separator, skipinitialspace=True))


def _pattern(path: Path) -> str:
    return glob.escape(str(path.absolute()))


@contextmanager
def _reading(name: str) -> Iterator[str]:
    """Gives a folder for the lock files that `datasets` makes even when it caches nothing."""
    with explained(f"{name}: cannot read it"), _quiet(), tempfile.TemporaryDirectory() as cache:
        yield cache


@contextmanager
def _quiet() -> Iterator[None]:
    """`datasets` logs the errors that it raises, and tells two more servers what is loaded."""
    config, level = datasets.config, datasets.logging.get_verbosity()
    before = config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT
    config.HF_UPDATE_DOWNLOAD_COUNTS = config.USE_PARQUET_EXPORT = False
    datasets.logging.set_verbosity(logging.CRITICAL)
    try:
        yield
    finally:
        datasets.logging.set_verbosity(level)
        config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT = before
