"""`lowcast calibrate` on small models, and what `lowcast quantize` makes of its file."""

import json
import os
import pty
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import lowcast
from checkpoint_files import contents
from local_hub import LocalHub
from lowcast import checkpoint
from lowcast._cli import main
from lowcast._files import activation_scales
from lowcast.checkpoint._calibration.report import assess
from lowcast.checkpoint._data import text as text_files

WORDS = ["<s>", "</s>", "?", *(f"w{number}" for number in range(60)), "é", "user"]
TINY = {"vocab_size": len(WORDS), "num_attention_heads": 2, "num_hidden_layers": 2}
LINES = [" ".join(np.random.default_rng(seed).choice(WORDS[3:], 25)) for seed in range(8)]
TEXT = "\n".join(LINES)
OUTLIER = "model.layers.1.mlp.down_proj"


def save_tokenizer(folder):
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    template = "<s> {% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}</s>"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template
    ).save_pretrained(folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **TINY, hidden_size=32, intermediate_size=2048, max_position_embeddings=64
    )
    model = transformers.LlamaForCausalLM(config)
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight.data[0] *= 3000
    mlp.down_proj.weight.data[:, 0] /= 3000
    folder = tmp_path_factory.mktemp("llama")
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture
def calibrate(llama, tmp_path, monkeypatch, capsys):
    """Returns the scales and the report, or the error's one line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def calibrate(*options, data=TEXT, name="data.txt", model=llama, fails=False):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        before = sorted(tmp_path.iterdir())
        capsys.readouterr()
        own = () if "--data" in options else ("--data", name)
        status = main(["calibrate", str(model), *own, *options])
        out, err = capsys.readouterr()
        if not fails:
            assert status == 0, err
            return activation_scales.read("calibration.json"), out
        assert (status, out, sorted(tmp_path.iterdir())) == (1, "", before)
        assert re.fullmatch("lowcast: error: .*\n", err)
        return err

    return calibrate


def ids(text):
    return [WORDS.index(word) for word in text.split()]


def inputs_of(model, batches):
    """By layer, all that a Linear or a Conv1D was given."""
    seen = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D):
            module.register_forward_pre_hook(
                lambda _, args, name=name: seen.setdefault(name, []).append(args[0].flatten())
            )
    with torch.no_grad():
        for batch in batches:
            model(torch.tensor([batch]))
    return {name: torch.cat(parts).numpy() for name, parts in seen.items()}


def test_the_scales_are_those_of_each_layers_inputs(calibrate, llama):
    scales, report = calibrate("--method", "minmax")
    windows = [[0, *ids(TEXT)[start : start + 62], 1] for start in range(0, 200, 62)]
    inputs = inputs_of(transformers.AutoModelForCausalLM.from_pretrained(llama), windows)
    assert (scales.method, scales.tokens, list(scales.layers)) == ("minmax", 208, list(inputs))
    for name, x in inputs.items():
        layer = scales.layers[name]
        assert layer.symmetric_scale == pytest.approx(np.abs(x).max() / 127, rel=1e-5)
        assert layer.scale == pytest.approx((x.max() - x.min()) / 255, rel=1e-5)
        assert layer.offset == -round(x.min() / layer.scale) - 128

    assert "208 tokens in 4 inputs" in report
    assert re.search(rf"─\n{OUTLIER} ", report)
    assert [name for name, layer in scales.layers.items() if layer.per_token] == [OUTLIER]
    assert f"1 layer, marked per_token in the file: {OUTLIER}." in " ".join(report.split())
    assert max(map(len, report.splitlines())) <= 80


def test_the_damage_is_what_quantizing_the_values_does():
    x = np.random.default_rng(0).standard_normal(100_000).astype(np.float32)
    x[:5], x[5:20_000] = 300, 0
    layer = assess("layer", lowcast.Calibrator("minmax").update(x))
    x = x[x != 0]
    bulk = np.abs(x) <= np.quantile(np.abs(x), 0.999)
    for damage, scale, offset in (
        (layer.symmetric, layer.scales.symmetric_scale, 0),
        (layer.with_offset, layer.scales.scale, layer.scales.offset),
    ):
        rounded = (np.clip(np.rint(x / scale) + offset, -128, 127) - offset) * scale
        for decibels, part in ((damage.sqnr_db, slice(None)), (damage.bulk_sqnr_db, bulk)):
            ratio = np.square(x[part]).sum() / np.square(x - rounded)[part].sum()
            assert decibels == pytest.approx(10 * np.log10(ratio), abs=0.02)
        assert damage.zeroed == pytest.approx((rounded == 0).mean(), abs=0.001)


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


def test_options_in_any_letter_case(calibrate):
    scales, report = calibrate("--method", "MinMax", "--dtype", "BFloat16")
    assert scales.method == "minmax"
    assert "run in bfloat16" in report


def test_the_function_takes_the_commands_options(calibrate, llama, tmp_path):
    expected = calibrate("--method", "percentile", "--tokens", "100", "--length", "50")[0]
    steps, verbosity = [], transformers.logging.get_verbosity()
    report = checkpoint.calibrate(
        llama,
        tmp_path / "data.txt",
        output=tmp_path / "other.json",
        method="PERCENTILE",
        tokens=100,
        length=50,
        on_progress=lambda *step: steps.append(step),
    )
    assert activation_scales.read("other.json") == expected
    assert {layer.name: layer.scales for layer in report.layers} == expected.layers
    assert steps == [(0, 100), (50, 100), (100, 100)]
    assert transformers.logging.get_verbosity() == verbosity
    assert expected.model == llama.name
    assert str(llama.parent) not in Path("other.json").read_text()
    with pytest.raises(ValueError, match="no method 'best'"):
        checkpoint.calibrate(llama, "data.txt", method="best")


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


def test_no_output_replaces_an_input(calibrate, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    (tmp_path / "blob").write_bytes((model / "tokenizer.json").read_bytes())
    (model / "tokenizer.json").unlink()
    (model / "tokenizer.json").symlink_to(tmp_path / "blob")
    (tmp_path / "soft.png").symlink_to(model / "model.safetensors")
    (tmp_path / "hard.png").hardlink_to(model / "config.json")
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text(TEXT)
    (tmp_path / "text.svg").symlink_to("texts/a.txt")
    before = contents(tmp_path)
    for options, cause in (
        (["-o", "model/model.safetensors"], "replace the model's file model.safetensors"),
        (["-o", "model/added_tokens.json"], "take it for a file of the model's"),
        (["-o", "blob"], "replace the model's file tokenizer.json"),
        (["--plot", "soft.png"], "replace the model's file model.safetensors"),
        (["--plot", "hard.png"], "replace the model's file config.json"),
        (["--data", "texts", "-o", "texts/a.txt"], "--output and --data name the same file"),
        (["--data", "texts", "--plot", "text.svg"], "--plot and --data name the same file"),
        (["-o", "a.png", "--plot", "a.png"], "--output and --plot name the same file"),
    ):
        assert cause in calibrate(*options, model="model", fails=True)
    assert contents(tmp_path) == before | {"data.txt": TEXT.encode()}

    for tokens in (30, 40):  # Its own output it may replace, even beside the weights.
        checkpoint.calibrate(model, "texts", output=model / "scales.json", tokens=tokens)
        assert activation_scales.read(model / "scales.json").tokens == tokens


def test_one_commit_of_a_hub_model_is_used(calibrate, llama, tmp_path, monkeypatch):
    first = contents(llama)
    weights = safetensors.torch.load(first["model.safetensors"])
    doubled = safetensors.torch.save({name: 2 * x for name, x in weights.items()})
    expected = calibrate()[0]
    with LocalHub(tmp_path / "cache", monkeypatch) as hub:
        old = hub.commit("org/tiny", first)
        hub.after_download["config.json"] = lambda: hub.commit(
            "org/tiny", first | {"model.safetensors": doubled}
        )
        scales, report = calibrate(model="org/tiny")
        assert (scales.model, scales.layers) == ("org/tiny", expected.layers)
        assert scales.weights == expected.weights
        assert f"org/tiny at {old[:7]}" in report
        assert calibrate(model="org/tiny")[0].layers != expected.layers
        assert calibrate("--revision", old, model="org/tiny")[0] == scales

        cached = next((tmp_path / "cache").glob(f"*/snapshots/{old}/model.safetensors"))
        for path in (cached, cached.resolve()):
            assert "the hub's cache" in calibrate("-o", str(path), model="org/tiny", fails=True)
        assert "org/absent: no such" in calibrate(model="org/absent", fails=True)
    assert "is for a model on the hub" in calibrate("--revision", "main", fails=True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--data", "absent.txt"], "absent.txt: No such file"),
        (["--output", "absent/scales.json"], "its folder does not exist"),
        (["--output", "./data.txt"], "--output and --data name the same file"),
        (["--output", "."], "not a regular file"),
        (["--plot", "plot.bmp"], "must end in .png"),
        (["--percentile", "99.9"], "at most 1, not 99.9"),
        (["--length", "65", "--plot", "plot.png"], "over the model's limit, 64"),
        (["--length", "2"], "no room beside the model's special tokens"),
        (["--device", "abacus"], "cannot use the device 'abacus'"),
    ],
)
def test_bad_options_are_refused(calibrate, options, cause):
    assert cause in calibrate(*options, fails=True)


def test_bad_models_are_refused(calibrate, llama, tmp_path):
    def error_after(change):
        folder = shutil.copytree(llama, tmp_path / "model", dirs_exist_ok=True)
        change(folder)
        return calibrate(model=folder, fails=True)

    def with_weights(change):
        weights = safetensors.torch.load_file(llama / "model.safetensors")
        change(weights)
        return error_after(
            lambda at: safetensors.torch.save_file(weights, at / "model.safetensors")
        )

    def mark_quantized(folder):
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = {"quant_method": "hqq"}
        (folder / "config.json").write_text(json.dumps(config))

    assert "no config.json" in error_after(lambda at: (at / "config.json").unlink())
    assert "tokenizer" in error_after(lambda at: [*map(os.remove, at.glob("tokenizer*"))])
    assert "cannot load its weights" in error_after(
        lambda at: os.truncate(at / "model.safetensors", 999)
    )
    assert "quantized with the method 'hqq'" in error_after(mark_quantized)
    assert f"such as {OUTLIER}" in with_weights(lambda weights: weights.pop(f"{OUTLIER}.weight"))
    assert "lm_head holds a NaN" in with_weights(
        lambda weights: weights["model.norm.weight"].div_(0)
    )
    nested = '{"model_type": "llama", ' + '"text_config": {' * 600 + "}" * 601
    assert "nested over the limit" in error_after(
        lambda at: (at / "config.json").write_text(nested)
    )
    assert "WhisperModel takes input_features, not text" in error_after(
        transformers.WhisperConfig().save_pretrained
    )
    assert "not a file" in calibrate(model=llama / "config.json", fails=True)
    assert "no such" in calibrate(model=tmp_path / "absent", fails=True)


@pytest.mark.parametrize(
    ("kind", "sizes", "layer"),
    [
        (
            "BertForMaskedLM",
            {"hidden_size": 8, "intermediate_size": 8},
            "bert.encoder.layer.1.output.dense",
        ),
        ("GPT2LMHeadModel", {"hidden_size": 8, "n_positions": 30}, "transformer.h.1.mlp.c_proj"),
        (
            "T5ForConditionalGeneration",
            {"d_model": 8, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": 0},
            "decoder.block.0.layer.1.EncDecAttention.k",
        ),
        (
            "Qwen3MoeForCausalLM",
            {
                "hidden_size": 8,
                "num_key_value_heads": 2,
                "moe_intermediate_size": 8,
                "num_experts": 8,
            },
            "model.layers.1.self_attn.o_proj",
        ),
    ],
)
def test_other_kinds_of_model(calibrate, tmp_path, kind, sizes, layer):
    model_class = getattr(transformers, kind)
    model_class(model_class.config_class(**TINY, **sizes)).save_pretrained(tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    assert layer in calibrate("--dtype", "bfloat16", model="model")[0].layers


def test_layers_have_the_checkpoints_names(calibrate, tmp_path):
    text = transformers.LlamaConfig(**TINY, hidden_size=8, intermediate_size=8)
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=2
    )
    config = transformers.LlavaConfig(text_config=text, vision_config=vision)
    model = transformers.LlavaForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    stored = safetensors.torch.load_file(tmp_path / "model/model.safetensors")
    weights = {f"{name}.weight" for name in calibrate(model="model")[0].layers}
    assert len(weights) == 15
    assert weights <= stored.keys() - model.state_dict().keys()


def test_weights_in_a_bin_file_are_identified_too(calibrate, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    weights = safetensors.torch.load_file(llama / "model.safetensors")
    torch.save(weights, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    scales, expected = calibrate(model="model")[0], calibrate()[0]
    assert (scales.layers, scales.weights) == (expected.layers, expected.weights)


def test_weights_in_several_bin_files(calibrate, llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    weights = safetensors.torch.load_file(llama / "model.safetensors")
    (model / "model.safetensors").unlink()
    files = {name: f"part-{number % 2}.bin" for number, name in enumerate(weights)}
    for file in set(files.values()):
        # Such a file may hold a matrix column by column.
        part = {name: x.t().contiguous().t() for name, x in weights.items() if files[name] == file}
        torch.save(part, model / file)
    (model / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert calibrate(model="model")[0].layers == calibrate()[0].layers


def test_the_plot_names_the_worst_layers(calibrate, tmp_path):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        calibrate("--plot", "plot.svg", "--worst", "4")
    picture = (tmp_path / "plot.svg").read_text()
    assert picture.count("bulk SQNR") == 4
    assert OUTLIER in picture
    assert "mathdefault" not in picture


def test_a_terminal_gets_a_progress_bar(llama, tmp_path):
    (tmp_path / "data.txt").write_text(TEXT, encoding="utf-8")
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "lowcast", "calibrate", llama, "--data", "data.txt"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    shown = b""
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=terminal) as process:
        os.close(terminal)
        with pytest.raises(OSError, match="Input/output"):  # Once the command has ended.
            while True:
                shown += os.read(reader, 4096)
    os.close(reader)
    assert process.returncode == 0
    assert b"Calibrating" in shown
    assert b"208/208" in shown


def test_transformers_runs_the_static_checkpoint(calibrate, llama):
    scales, _ = calibrate()
    options = ["--scheme", "w8a8-static", "--calibration", "calibration.json", "--ignore", OUTLIER]
    assert main(["quantize", str(llama), "static", *options]) == 0
    assert main(["quantize", str(llama), "ascend", *options, "--format", "ascend"]) == 0

    name = "model.layers.0.self_attn.o_proj"
    layer = scales.layers[name]
    ascend = safetensors.torch.load_file("ascend/quant_model_weights.safetensors")
    # A float32 model is served as bfloat16 there.
    assert ascend[f"{name}.input_scale"].item() == torch.tensor(layer.scale).bfloat16().item()
    assert ascend[f"{name}.input_offset"].item() == layer.offset

    load = transformers.AutoModelForCausalLM.from_pretrained
    static, tokens = load("static"), torch.tensor([[0, *ids(LINES[3])[::-1]]])
    assert static.get_submodule(name).input_scale.item() == layer.symmetric_scale
    exact = load(llama)(tokens).logits
    assert 0 < (static(tokens).logits - exact).norm() < 0.06 * exact.norm()


def test_the_table_of_methods(llama):
    script = runpy.run_path(
        str(Path(__file__).parents[3] / "examples/calibration/compare_methods.py")
    )
    arguments = SimpleNamespace(
        model=llama, calibration_windows=2, evaluation_windows=1, exclude=[OUTLIER]
    )
    with torch.no_grad():
        rows, raw_bytes, tokens = script["measure"](arguments)
        exact = rows[0].model(tokens, labels=tokens).loss.exp().item()
        script["show_accuracy"](rows, raw_bytes)
        script["show_times"](rows, tokens[:, :2])
    assert raw_bytes == 4 * 2 * 256 * (12 * 32 + 2048 + 32)
    assert (rows[0].perplexity, rows[0].agreement) == (pytest.approx(exact), 1)
    assert all(0 < abs(row.perplexity / rows[0].perplexity - 1) < 0.1 for row in rows[1:])
    assert [row.calibration_bytes > 0 for row in rows] == [False] * 2 + [True] * 7 + [False]


def test_on_real_activations_the_loss_is_within_a_hundredth_of_ifmrs():
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        topics["specialnames"][:4000]
    ).input_ids
    model = transformers.AutoModel.from_pretrained(name)
    for x in inputs_of(model, [tokens[:200], tokens[200:400]]).values():
        calibrator = lowcast.Calibrator().update(x)
        for format, bits in (("int8", 8), ("int4", 4)):
            for with_offset in (False, True):
                options = {"bits": bits, "with_offset": with_offset}
                ours, best = (
                    lowcast.squared_error(x, lowcast.quantize(x, format, *chosen))[1]
                    for chosen in (calibrator.result(**options), lowcast.ifmr(x, **options))
                )
                assert ours <= 1.01 * best
