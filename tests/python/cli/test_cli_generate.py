"""`lowcast generate`: what the model is given, what is printed, and how it ends."""

import io
import json
import re
import shutil
import sys

import pytest
import torch
import transformers

from lowcast import checkpoint
from lowcast._cli import main
from lowcast._files.printable import printable_prose
from lowcast.torch import _generation, from_pretrained
from text_models import save_model

TEMPLATE = (
    "{% for m in messages %}{{ 'w80' if m.role == 'system' else 'w81' }} {{ m.content }} "
    "{% endfor %}{% if add_generation_prompt %}w82{% endif %}"
)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generate")
    for family in ("llama", "t5"):
        # With large weights, the reply depends on all of the prompt.
        large = {"initializer_range": 0.3} if family == "llama" else {}
        save_model(family, folder / f"{family}-source", eos_token_id=None, vocab_size=88, **large)
        checkpoint.quantize(folder / f"{family}-source", folder / family, "w4a16")
    (shutil.copytree(folder / "llama", folder / "chat") / "chat_template.jinja").write_text(
        TEMPLATE
    )
    save_model("bert", folder / "bert")
    save_model("gpt2", folder / "short", max_position_embeddings=6, eos_token_id=None)
    return folder


@pytest.fixture
def run(work, monkeypatch, capsys):
    monkeypatch.chdir(work)

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["generate", "--max-tokens", "6", *map(str, arguments)]) == status
        return capsys.readouterr()

    return run


def expected_reply(folder, text, *, special=True):
    model, tokenizer = from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer(text, add_special_tokens=special).input_ids])
    output = model.generate(ids, max_new_tokens=6)[0]
    reply = tokenizer.decode(output[1 if model.config.is_encoder_decoder else ids.shape[1] :])
    return reply + "\n" * bool(reply)


@pytest.mark.parametrize("model", ["llama", "t5"])
def test_the_reply_is_alone_on_stdout(run, model):
    out, err = run(model, "w1 w2 w3")
    assert out == expected_reply(model, "w1 w2 w3")
    assert re.search(r"Prompt: 4 tokens in [\d.]+ s\nReply: 6 tokens at [\d.]+ tokens/s", err)
    assert re.search(r"cut short by --max-tokens\nMemory: [\d.]+ kB of weights, [\d.]+ [MG]B", err)


@pytest.mark.parametrize(
    ("options", "text"),
    [([], "w81 w1 w82"), (["--system", "w7"], "w80 w7 w81 w1 w82"), (["--no-chat"], "<s> w1")],
)
def test_a_chat_template_is_applied(run, options, text):
    out, err = run("chat", "w1", *options)
    assert out == expected_reply("chat", text.removeprefix("<s> "), special="<s>" in text)
    assert f"Prompt: {len(text.split())} tokens" in err


def test_the_prompt_may_come_from_stdin(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfw1 w2\r\n")))
    assert run("llama", "-").out == run("llama", "w1 w2").out


def test_a_seed_repeats_a_drawn_reply(run):
    first, again, other = (run("llama", "w1", "--temperature", 5, "--seed", n).out for n in "112")
    assert first == again != other
    greedy = run("llama", "w1").out
    assert run("llama", "w1", "--top-k", 1).out == greedy
    assert run("llama", "w1", "--temperature", 0, "--top-p", 0.9).out == greedy


def test_a_reply_that_the_model_ends_is_not_cut_short(run, work, tmp_path):
    folder = shutil.copytree(work / "llama", tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(88)]}))
    assert "Reply: 1 token\n" in run(folder, "w1", "--max-tokens", 1).err


def test_a_reply_ends_at_the_last_position(run):
    assert re.search(
        "Reply: 2 tokens .* by the model's last position", run("short", "w1 w2 w3").err
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["short", "w1 w2 w3 w4 w5"], "the prompt has 6 tokens, and short takes 6 in all"),
        (["llama", " "], "the prompt is empty"),
        (["llama", "w1 \udcff"], "the prompt is not UTF-8 text, at byte 3"),
        (["llama", "w1", "--system", "w2"], "needs a chat template, and llama has none"),
        (["bert", "w1"], "BertModel does not generate text"),
        (["./absent", "w1"], "no such file or folder"),
        (["llama/model.safetensors", "w1"], "not a file"),
    ],
)
def test_bad_input_gets_one_line_before_any_weight_is_read(run, monkeypatch, arguments, message):
    monkeypatch.setattr(_generation, "load", lambda *_: pytest.fail("it loaded the model"))
    out, err = run(*arguments, status=1)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize(
    "option", ["--temperature=-1", "--temperature=nan", "--top-p=0", "--top-k=0", "--seed=-1"]
)
def test_a_number_out_of_range_is_refused(run, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        run("llama", "w1", option)
    assert "must be" in capsys.readouterr().err


def test_the_models_text_cannot_drive_the_terminal(run, work, tmp_path):
    file = shutil.copytree(work / "llama", tmp_path / "model") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    words = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {k.replace("w", "\x1b[2J\x9b\r"): v for k, v in words.items()}
    file.write_text(json.dumps(tokenizer))
    out = run(file.parent, "w1").out
    assert r"\x1b[2J\x9b\r" in out
    assert out.removesuffix("\n").isprintable()


def test_prose_keeps_its_lines_spaces_and_emoji():
    text = "a\tb\nc\xa0d\u3000\U0001f469\u200d\U0001f52c"
    assert printable_prose(text + "\u202e\x07") == text + r"\u202e\x07"


def test_ctrl_c_keeps_what_was_streamed_and_ends_its_line(run, monkeypatch):
    whole, put = run("llama", "w1").out, _generation._Streamer.put

    def interrupted(self, tokens):
        if len(self.times) > 3:
            raise KeyboardInterrupt
        put(self, tokens)

    monkeypatch.setattr(_generation._Streamer, "put", interrupted)
    out, err = run("llama", "w1", status=130)
    assert (out[-1], err) == ("\n", "")
    assert 0 < len(out.split()) < len(whole.split())
    assert whole.startswith(out.rstrip())
