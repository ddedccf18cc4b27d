"""How `lowcast calibrate` turns its data into tokens."""

import json
import re

import pytest
import transformers

from calibration_runs import LINES, TEXT, ids
from lowcast.checkpoint._data import text as text_files


def test_only_so_many_tokens_are_used(calibrate):
    scales, report = calibrate("--tokens", "70", "--length", "20")
    assert scales.tokens == 70
    assert re.search(r"70 tokens in 4 inputs.*the text has more", report)
    assert "has more" not in calibrate("--tokens", "208")[1]


def test_text_as_editors_save_it(calibrate):
    expected = calibrate()[0]
    for data in (TEXT.replace("\n", "\r\n"), f"\ufeff{TEXT}", f"\n \n{TEXT}\n\n"):
        assert calibrate(data=data)[0] == expected


def test_special_tokens_in_the_text_are_not_doubled(calibrate):
    for text in (LINES[0], " ".join(TEXT.split()[:62]), TEXT):
        expected = calibrate(data=text)[0]
        for marked in (f"<s> {text}", f"{text} </s>", f"<s> {text} </s>"):
            assert calibrate(data=marked)[0] == expected


def test_a_corpus_on_one_line_is_tokenized_only_as_far_as_it_is_used(calibrate, monkeypatch):
    sizes, tokenize = [], transformers.PreTrainedTokenizerBase.__call__

    def spy(self, text, **options):
        sizes.append(len(text))
        return tokenize(self, text, **options)

    record = json.dumps("w10 w11 " * 100)
    expected = calibrate(data=record, name="a.jsonl")[0]
    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", spy)
    monkeypatch.setattr(text_files, "PIECE", 99)
    assert calibrate(data=record, name="a.jsonl")[0] == expected
    sizes.clear()
    calibrate("--tokens", "208", data="w10 w11 " * 100_000)
    assert sum(sizes) < 2000


def test_every_form_of_json_lines(calibrate):
    def run(record, *options, name="data.jsonl", end="\n"):
        data = "".join(json.dumps(record(f"user {line}")) + end for line in LINES)
        return calibrate(*options, data=data, name=name)[0]

    def chat(text):
        return {"messages": [{"role": "user", "content": text.removeprefix("user ")}]}

    expected = run(lambda text: {"id": 1, "text": text})
    assert expected.tokens == 8 * 28
    assert run(lambda text: text, end="\r\n\r\n") == expected
    assert run(lambda text: {"text": text}, name="data.txt") == expected
    assert run(lambda text: {"text": "w1", "body": text}, "--field", "body") == expected
    assert run(chat) == expected
    spaced = "".join(f'{{ "text" : "user {line}" }}\n' for line in LINES)
    assert calibrate(data=spaced)[0] == expected


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.role + ' ' + m.content }}",
        "{{ m.role }}{% for part in m.content %} {{ part.text }}{% endfor %}",
    ],
    ids=["a template for strings", "a template for parts"],
)
def test_the_chat_template_gets_every_form_of_chat(llama, tmp_path, body):
    from lowcast.checkpoint._data.find import find_data
    from lowcast.checkpoint._forward.windows import Windows

    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = (
        "<s> {{ tools[0].name if tools }} {% for m in messages %}" + body + " "
        "{% for call in m.tool_calls %}{{ call.function.arguments.city }} {% endfor %}{% endfor %}"
    )
    call = {"function": {"name": "f", "arguments": '{"city": "w2"}'}}
    asked = {"role": "user", "content": [{"type": "text", "text": "w1"}]}
    records = [
        {"conversations": [{"from": "human", "value": "w1"}, {"from": "gpt", "value": "w2"}]},
        {"instruction": "w1", "input": "", "output": "w2"},
        {"messages": [asked, {"role": "assistant", "content": None, "tool_calls": [call]}]},
        {"messages": [asked], "tools": [{"name": "w9"}]},
    ]
    (tmp_path / "a.json").write_text(json.dumps(records))
    windows = Windows(tokenizer, 64).of(find_data(tmp_path / "a.json").documents())
    expected = 3 * [ids("<s> user w1 ? w2")] + [ids("<s> w9 user w1")]
    assert [window.tolist() for window in windows] == expected


def test_a_bad_line_stops_the_command_before_the_weights_are_loaded(calibrate, monkeypatch):
    monkeypatch.setattr("lowcast.checkpoint._calibration.run.read_folder", None)
    error = calibrate(data='"w1"\n{"text": "w', name="a.jsonl", fails=True)
    assert "a.jsonl, line 2: not valid JSON" in error
