"""Text and chats in the files, folders and hub data sets that users keep them in."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import socket
import threading
import tracemalloc
import unicodedata
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from local_hub import LocalHub
from lowcast.checkpoint._data import text
from lowcast.checkpoint._data.chats import Chat
from lowcast.checkpoint._data.find import find_data

TEXTS = ['The café said "no", and closed; why?', "Two\nlines of naïve text", "007", "NA"]
RECORDS = [{"id": number, "text": each} for number, each in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
EXCHANGE = [{"role": "user", "content": "Add\n\n1 and 2"}, {"role": "assistant", "content": "3"}]


@pytest.fixture(autouse=True)
def only_loopback(tmp_path, monkeypatch):
    """No request gets past this, and one that a library hides still fails the test."""
    asked, resolve = [], socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            asked.append(host)
            raise OSError("not the local hub")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.chdir(tmp_path)
    yield
    assert not asked


def read(name, data=None, **options):
    if data is not None:
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return [document.content for document in find_data(name, **options).documents()]


def as_csv(separator=",", header=("id", "text")):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([header, *enumerate(TEXTS)])
    return file.getvalue()


def as_parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


FILES = {
    "a.jsonl": LINES,
    "a.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "strings.json": json.dumps(TEXTS),
    "no-suffix": json.dumps(RECORDS),
    "nulls.jsonl": '{"text": null}\n{"text": " "}\n' + LINES,
    "mac.jsonl": unicodedata.normalize("NFD", LINES).replace("\n", "\r"),
    "web.json": json.dumps([each.replace(" ", "\xa0").replace("\n", " \n") for each in TEXTS]),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.json.xz": lzma.compress(json.dumps(RECORDS).encode("utf-16")),
    "a.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "a.csv": as_csv(),
    "copy [1].csv": as_csv(";", ("", "Text ")) + ";\r\n",
    "a.tsv": as_csv("\t").encode("utf-16"),
    "excel.csv": as_csv().encode("utf-8-sig"),
    "A.CSV.GZ": gzip.compress(as_csv().encode()),
    "a.parquet": as_parquet([record | {"image": b"\xff"} for record in RECORDS]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_texts(name):
    assert read(name, FILES[name]) == TEXTS


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_every_encoding_gives_the_same_text(encoding):
    words = "The café opens at nine.\nIts “naïve” menu is short, and so is the queue."
    assert read("a.txt", words.replace("\n", "\r\n").encode(encoding)) == [words]


@pytest.mark.parametrize(
    "words",
    ["plain " * 200_000 + "é", "今天" * 200_000, "a \x1b[31mlog\x1b[0m", "x = ~{ab~} +AGE- y"],
    ids=["ASCII at first", "a letter across the sample's end", "escapes", "like HZ"],
)
def test_utf8_is_read_as_utf8(words):
    assert "".join(read("a.txt", words)).replace(" ", "") == words.replace(" ", "")


def test_a_pipe():
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[LINES.encode()]).start()
    assert read("pipe") == TEXTS


def test_pieces_lose_nothing_and_split_no_word(monkeypatch):
    monkeypatch.setattr(text, "PIECE", 20)
    words = "one two three\nfour " * 30
    for chunks in ([words], list(words)):
        pieces = list(text.pieces(chunks))
        assert "".join(pieces) == words
        assert max(map(len, pieces)) <= 20
        assert [word for piece in pieces for word in piece.split()] == words.split()


@pytest.mark.parametrize(
    ("name", "start", "part", "end"),
    [("a.txt", "", "word " * 200, ""), ("a.json", "[", f'"{"word " * 200}",', '""]')],
    ids=["text", "array"],
)
def test_memory_does_not_grow_with_a_line(name, start, part, end):
    def peak(count):
        Path(name).write_text(start + part * count + end)
        tracemalloc.start()
        try:
            words = sum(each.content.count("word") for each in find_data(name).documents())
            assert words == 200 * count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2_000) + 1_000_000 > peak(20_000)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": EXCHANGE},
        {"text": None, "messages": json.dumps(EXCHANGE)},
        {
            "conversations": [
                {"from": "human", "value": "Add\n\n1 and 2"},
                {"from": "gpt", "value": "3"},
            ]
        },
        {"messages": repr(EXCHANGE)},
        {"instruction": "Add", "input": "1 and 2", "output": "3"},
        {"prompt": "Add\n\n1 and 2", "completion": "3"},
        {"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]},
        {
            "messages": [
                turn | {"content": [{"type": "image"}, {"type": "text", "text": turn["content"]}]}
                for turn in EXCHANGE
            ]
        },
    ],
)
def test_every_form_of_chat(record):
    assert read("a.jsonl", json.dumps(record)) == [Chat(EXCHANGE)]
    assert read("a.parquet", as_parquet([record])) == [Chat(EXCHANGE)]


def test_a_line_may_be_a_chat():
    for count in (1, 2):
        assert read("a.jsonl", count * f"{json.dumps(EXCHANGE)}\n") == count * [Chat(EXCHANGE)]


def test_a_tool_call_with_no_content():
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    record = {"system": "Be brief", "messages": messages, "tools": '[{"name": "add"}]'}
    parsed = call | {"function": {"name": "add", "arguments": {"a": 1}}}
    expected = [
        {"role": "system", "content": "Be brief"},
        {"role": "assistant", "content": "", "tool_calls": [parsed]},
        {"role": "tool", "content": "3"},
    ]
    assert read("a.json", json.dumps([record])) == [Chat(expected, [{"name": "add"}])]
    assert read("a.parquet", as_parquet([record])) == [Chat(expected, [{"name": "add"}])]


def test_a_field_is_chosen_by_name():
    assert read("a.csv", "text,body\na,b\n", field="Body") == ["b"]
    assert read("a.jsonl", '{"body": "a", "Body": "b"}', field="body") == ["a"]
    assert read("a.jsonl", '{"instruction": "a", "output": "b"}', field="instruction") == ["a"]


def test_a_folder_is_read_in_order_and_without_what_is_not_data():
    Path("set/more").mkdir(parents=True)
    names = ["2.txt", "10.txt", "more/test.txt", "README.md", ".hidden.txt", "logo.png"]
    for name in names:
        Path("set", name).write_text(name)
    assert read("set") == names[:3]
    Path("set/train.jsonl").write_text('"train"')
    assert read("set") == [*names[:2], "train"]
    assert read("set", split="test") == ["more/test.txt"]


def test_a_folder_that_datasets_saved():
    splits = {"train": RECORDS, "test": [{"id": 0, "text": "held out"}]}
    parts = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    datasets.DatasetDict(parts).save_to_disk("set")
    assert read("set") == TEXTS


def test_hub_data_sets(tmp_path, monkeypatch):
    card = "---\nconfigs:\n" + "".join(
        f"- config_name: {name}\n  data_files: {name}.jsonl\n" for name in ("en", "fr")
    )
    with LocalHub(tmp_path / "cache", monkeypatch) as hub:
        files = {"train.parquet": as_parquet(RECORDS), "test.parquet": as_parquet(RECORDS[:1])}
        hub.commit("datasets/org/plain", files)
        assert read("org/plain") == TEXTS
        assert read("org/plain", split="test") == TEXTS[:1]
        with pytest.raises(ValueError, match=r"no split 'dev'.*'train', 'test'.* with --split"):
            read("org/plain", split="dev")

        files = {
            "en.jsonl": LINES.encode(),
            "fr.jsonl": json.dumps({"messages": EXCHANGE}).encode(),
        }
        hub.commit("datasets/org/two", files | {"README.md": f"{card}---\n".encode()})
        assert read("org/two", subset="fr") == [Chat(EXCHANGE)]
        with pytest.raises(ValueError, match=r"choose one of \['en', 'fr'\] with --subset"):
            read("org/two")
        with pytest.raises(ValueError, match=r"org/absent: no such file.*doesn't exist"):
            read("org/absent")


@pytest.mark.parametrize("name", ["json", "data/absent.csv", "a/b/c"])
def test_a_mistyped_path_is_not_taken_for_a_hub_data_set(name):
    with pytest.raises(FileNotFoundError):
        read(name)


BAD_FILES = [
    ("a.txt", " \n", "there is no text"),
    ("a.csv", "text\n", "there is no text"),
    ("a.jsonl", '{"text": ""}', "there is no text"),
    ("a.txt", gzip.compress(LINES.encode(), mtime=0), "not text.*must end in one of .gz"),
    ("a.txt", b"plain " * 200_000 + "é.".encode("cp1252"), "not all in one encoding"),
    ("a.txt.gz", gzip.compress(LINES.encode())[:-9], "damaged or cut off"),
    ("a.jsonl", '"w1"\n{"text": "w', "line 2: not valid JSON"),
    ("a.json", '["a", "b" "c"]', "after record 2: not valid JSON"),
    ("a.json", "[" * 5000 + "]" * 5000, "nested too deeply"),
    ("a.jsonl", '{"body": "w1"}', r"line 1: .*no field 'text'.*\['body'\] with --field"),
    ("a.jsonl", '{"text": 5}', "field 'text': expected a string.* not 5"),
    ("a.jsonl", '{"messages": [{"who": "me"}]}', "each have a role and a content"),
    ("a.jsonl", '{"messages": "[{cut off"}', "each have a role and a content"),
    ("a.jsonl", '{"messages": [{"role": "a", "tool_calls": 5}]}', "each have a role"),
    ("a.jsonl", '{"text": "\\ud83d"}', "half of a character"),
    ("a.csv", "My export\n\nid,text\n1,a\n", r"must name the columns.*\['My export'\]"),
    ("a.csv", "text\nhello, world\n", "Expected 1 fields in line 2, saw 2"),
    ("a.parquet", "text\n", "cannot read it"),
]


@pytest.mark.parametrize(("name", "data", "cause"), BAD_FILES, ids=[row[2] for row in BAD_FILES])
def test_bad_data_is_refused_with_its_place(name, data, cause):
    with pytest.raises(ValueError, match=f"^{name}.*{cause}.*$"):
        read(name, data)
