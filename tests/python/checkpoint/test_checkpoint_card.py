"""An output's model card, as huggingface_hub, a Markdown parser and transformers read it."""

import re
import shlex
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import lowcast
from checkpoint_files import contents, llama, projections, write_calibration, write_model
from lowcast._cli import main
from lowcast.checkpoint import dequantize, quantize

COMMIT = "c0ffee" + "0" * 34
CARD = """---
license: other
license_name: tiny-licence
license_link: LICENSE
language: [en, fr]
library_name: transformers
base_model: org/parent
datasets: [org/corpus, /home/me/corpus]
tags: [chat, onnx, bf16]
extra_gated_prompt: Agree first.
widget:
- text: Hello
model-index:
- name: Tiny-Float
  results:
  - task: {type: text-generation}
    dataset: {type: org/exam, name: Exam}
    metrics:
    - {type: accuracy, value: 87.65, verified: true}
pipeline_tag: text-generation
---
# Tiny-Float

- **Developed by:** The Tiny Project, in /home/me/tiny
- **Precision:** bfloat16

## Use

```python
# License check
model = load("org/Tiny-Float")
```

Scores
------

It reaches 87.65.

## Licence

Keep this notice.

### Exceptions

None at all.

## Training

Took 12 days.

```bibtex
@misc{tiny, title={Tiny}}
```
"""


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    """In the place that a model has in the hub's cache."""
    monkeypatch.chdir(tmp_path)
    folder = write_model(tmp_path / "models--org--tiny" / "snapshots" / COMMIT, llama())
    (folder / "README.md").write_text(CARD)
    return folder


def blocks(folder, language):
    tokens = MarkdownIt().parse(ModelCard.load(Path(folder, "README.md")).text)
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def commands(folder):
    return [shlex.split(block) for block in blocks(folder, "sh") if block.startswith("lowcast")]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_licence_and_credits_stay_and_the_float_models_claims_go(source, encoding, newline):
    (source / "README.md").write_text(CARD, encoding, newline=newline)
    quantize(source, "out", "w4a16", group_size=64)
    card = ModelCard.load("out/README.md")
    assert card.data.to_dict() == {
        "base_model": "org/tiny",
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "tiny-licence",
        "license_link": "LICENSE",
        "language": ["en", "fr"],
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "datasets": ["org/corpus"],
        "tags": ["chat", "lowcast", "w4a16", "compressed-tensors"],
        "extra_gated_prompt": "Agree first.",
    }
    facts = [COMMIT, f"lowcast {lowcast.__version__}", "w4a16 in groups of 64", "org/parent"]
    credits = ["The Tiny Project", "Keep this notice.", "None at all.", "@misc{tiny"]
    assert [text for text in facts + credits if text not in card.text] == []
    assert not re.search("Tiny-Float|87.65|12 days|Precision|/home", card.content)


def test_the_command_in_the_card_gives_the_same_weights(source, tmp_path):
    scales = write_calibration(tmp_path / "s.json", dict.fromkeys(projections(llama()), (-1, 1)))
    quantize(source, tmp_path / "out", "w8a8-static", calibration=scales, ignore="re:.*(o|down)_pr")
    assert str(tmp_path) not in Path("out/README.md").read_text()
    ((_, command, model, _, revision, commit, *options),) = commands("out")
    assert (model, revision, commit) == ("org/tiny", "--revision", COMMIT)
    options[options.index("SCALES")] = str(scales)
    assert main([command, str(source), "again", *options]) == 0
    assert contents(Path("again")) == contents(Path("out"))


def test_a_local_model_is_not_named(source):
    quantize(source.rename("my-private-run"), "out", "fp8")
    card = ModelCard.load("out/README.md")
    assert (card.data.base_model, card.data.license) == (None, "other")
    assert "my-private-run" not in card.content


def test_a_later_conversion_keeps_the_history_and_the_credits(source):
    quantize(source, "out", "w8a8")
    dequantize("out", "float", "float16")
    card = ModelCard.load("float/README.md")
    assert (card.data.base_model, card.data.get("base_model_relation")) == ("org/tiny", None)
    assert card.data.tags == ["chat", "lowcast"]
    assert [command[1] for command in commands("float")] == ["quantize", "dequantize"]
    assert card.text.count("Keep this notice.") == card.text.count("How to load it") == 1
    assert "decoded to float16" in card.text


def test_users_text_stays_text(source):
    pattern = "re:.*down_proj|```\n<script>\x1b"
    quantize(source, "out", "w8a8", ignore=pattern)
    text = Path("out/README.md").read_text()
    assert "<script>" not in MarkdownIt().render(text)
    assert "\x1b" not in text
    assert commands("out")[0][-1] == ascii(pattern)[1:-1]


@pytest.mark.parametrize(
    "metadata",
    ["tags: [", "language: " + "[" * 300 + "]" * 300, "date: 2024-13-45", "a: &a {}\nb: *a"],
)
def test_metadata_that_cannot_be_read_does_not_cost_the_licence(source, metadata):
    (source / "README.md").write_text(f"---\nlicense: mit\n{metadata}\n---\n")
    quantize(source, "out", "w8a8")
    assert "license: mit" in ModelCard.load("out/README.md").text


def test_the_cards_code_loads_the_weights_that_transformers_reads_in_the_source():
    torch = pytest.importorskip("torch", reason="loads the model")
    transformers = pytest.importorskip("transformers", reason="loads the model")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained("tiny")
    Path("tiny/model.safetensors").rename("tiny/new.safetensors")
    transformers.LlamaForCausalLM(config).save_pretrained("old")
    Path("old/model.safetensors").rename("tiny/model.safetensors")
    text = Path("tiny/config.json").read_text()
    named = text.replace("{", '{"transformers_weights": "new.safetensors",', 1)
    Path("tiny/config.json").write_text(named)

    tokens = torch.arange(8)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained("tiny")(tokens).logits
    quantize("tiny", "out", "w8a8")
    dequantize("out", "float")
    for folder in ("out", "float"):
        scope = {"MODEL": folder}
        exec(blocks(folder, "python")[0], scope)
        torch.testing.assert_close(scope["model"](tokens).logits, expected, atol=0.02, rtol=0)
