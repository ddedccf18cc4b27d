"""What an output holds beside its weights, and who may read it."""

import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors as reference

from checkpoint_files import (
    DOWN_PROJ,
    as_fp8,
    contents,
    fp8_settings,
    llama,
    read_json,
    write_model,
)
from lowcast._cli import main
from lowcast._files import safetensors
from lowcast.checkpoint import dequantize, quantize

WRITTEN = {"config.json", "model.safetensors", "README.md"}
OUT = Path("out")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_model(Path("source"), llama())


def add(folder, files):
    """A list of names stands for files that hold their own names."""
    for name in files:
        content = files[name] if isinstance(files, dict) else name
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def assert_copies(source, needed, left_out, **options):
    add(source, needed)
    add(source, left_out)
    report = quantize(source, OUT, "w8a8", **options)
    assert (set(report.copied_files), set(report.skipped_files)) == (set(needed), set(left_out))
    output, original = contents(OUT), contents(source)
    assert output.keys() == WRITTEN | set(needed)
    assert all(output[name] == original[name] for name in needed)


def test_files_are_known_by_name(source):
    needed = ["tokenizer.json", "spiece.model", "merges.txt", "qwen.tiktoken", "spk_dict.pt"]
    needed += ["chat_template.jinja", "additional_chat_templates/tools.jinja", "mtp.safetensors"]
    needed += ["LICENSE", "LICENSE-MODEL", "Notice.txt", "USE_POLICY.md", "Qwen LICENSE AGREEMENT"]
    needed += ["speech_tokenizer/config.json", "speech_tokenizer/model.safetensors"]
    needed += ["mtp/model.safetensors", "vision-lora/adapter_model.safetensors"]
    left_out = ["secret.env", ".env", ".git/config", "1000_steps/optimizer.pt", "a/b/c/d.txt"]
    left_out += ["1000_steps/config.json", "checkpoint-5/adapter_model.safetensors", "train.py"]
    left_out += ["training_args.bin", "trainer_state.json", "wandb_config.json", "license.key"]
    left_out += ["consolidated.safetensors", "params.json", "speech_tokenizer/optimizer.pt"]
    assert_copies(source, needed, left_out)


def test_training_snapshots_and_licence_keys_are_left_out(source):
    left_out = ["license_key", "client_license_key.txt", "LICENSE_secret.txt"]
    left_out += [
        f"{run}/adapter_model.safetensors" for run in ("1000_steps", "checkpoint-best", "a")
    ]
    left_out += ["a/trainer_state.json", "first_draft/model.safetensors"]
    assert_copies(source, ["MONKEY_LICENSE"], left_out)


def test_a_processors_config_loses_its_local_path(source):
    add(source, {"processor_config.json": {"_name_or_path": "/home/me/x", "size": 1}})
    quantize(source, OUT, "w8a8")
    assert read_json(OUT, "processor_config.json") == {"size": 1}


def test_the_card_loses_any_local_path_and_tables_of_scores(source):
    card = "---\nlicense: mit\nlicense_link: /home/me/LICENSE\n---\n# M\n\n"
    card += "Trained by us in /gpfs/me/run, see [this](/org/model/blob/main/a).\n\n"
    add(
        source,
        {"README.md": card + "| Model | License | MMLU |\n| --- | --- | --- |\n| M | mit | 71.3 |"},
    )
    quantize(source, OUT, "w8a8")
    text = (OUT / "README.md").read_text()
    assert [part for part in ("/home/me", "/gpfs", "71.3") if part in text] == []
    assert all(
        part in text for part in ("license: mit", "Trained by us", "(/org/model/blob/main/a)")
    )


def test_the_card_keeps_norwegian_and_loses_an_example_among_the_limitations(source):
    card = "---\nlanguage: [en, no]\n---\n# M\n\n## Limitations\n\nIt errs.\n\n"
    card += "```\nA.from_pretrained('org/float')\n```\n\n### How to use\n\nLike so.\n"
    add(source, {"README.md": card})
    with pytest.raises(ValueError, match="matches no file that can be copied"):
        quantize(source, OUT, "w8a8", copy="README.md")
    quantize(source, OUT, "w8a8")
    text = (OUT / "README.md").read_text()
    assert "- 'no'" in text
    assert [part in text for part in ("It errs.", "org/float", "Like so.")] == [True, False, False]


def test_custom_code_comes_with_what_it_imports_and_opens(source):
    write_model(
        source,
        llama(),
        auto_map={"AutoModel": "net.Net", "AutoConfig": "org/other--settings.Config"},
        mel_filters="assets/mel.npz",
        train_file="data.json",
        resume="1000_steps/optimizer.pt",
        environment="secret.env",
    )
    needed = {
        "net.py": "from .layers.attention import A\nfrom . import (\n  rope,  # unused\n)\n",
        "layers/__init__.py": "",
        "layers/attention.py": "from ..tables import T\nimport os, helper as h",
        "tables.py": "def f(): return open(here / 'table.npy'), open('secret.env')",
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Words", None]}},
    }
    needed |= dict.fromkeys(["rope.py", "helper.py", "settings.py", "words.py"], "")
    needed |= dict.fromkeys(["table.npy", "assets/mel.npz"], "")
    left_out = ["unused.py", "data.json", "1000_steps/optimizer.pt", "secret.env", "assets/a.png"]
    assert_copies(source, needed, left_out)


def test_the_modules_of_sentence_transformers(source):
    modules = [{"path": "", "type": "custom_st.Transformer"}, {"path": "head", "type": "a.Dense"}]
    needed = {"modules.json": modules, "custom_st.py": "", "sentence_bert_config.json": "{}"}
    needed |= {"head/config.json": "{}", "head/pytorch_model.bin": "", "1_Pooling/config.json": ""}
    assert_copies(source, needed, ["head/notes.txt", "eval/results.csv"])


def test_copy_adds_more(source):
    needed = ["assets/a/b.png", "paper.pdf", ".gitattributes", "odd[1].txt"]
    patterns = ["./assets/", "*.pdf", ".gitattributes", "odd[1].txt"]
    assert_copies(source, needed, ["assets/.env", "notes.txt"], copy=patterns)


def test_copy_never_brings_weights_that_a_loader_would_take_for_the_outputs(source):
    stale = ["model.safetensors.index.json", "model-00001-of-00002.safetensors", ".env"]
    assert_copies(source, ["notes.txt"], stale, copy="*")


@pytest.mark.parametrize("pattern", ["*.pdf", "../source/config.json", "model.safetensors"])
def test_a_pattern_that_adds_nothing_is_refused(source, pattern):
    with pytest.raises(ValueError, match="matches no file that can be copied"):
        quantize(source, OUT, "w8a8", copy=pattern)


def test_the_command_lists_what_is_left_out(source, capsys):
    add(source, ["notes.txt", "secret.env", *(f".git/objects/{n}" for n in range(20))])
    assert main(["quantize", "source", "out", "--scheme", "fp8", "--copy", "notes.txt"]) == 0
    assert ": secret.env, .git/ (20 files)" in " ".join(capsys.readouterr().out.split())
    assert contents(OUT).keys() == WRITTEN | {"notes.txt"}


def test_an_adapter_is_refused_or_kept_whole(source):
    adapter = ["adapter_config.json", "adapter_model.safetensors"]
    add(source, adapter)
    with pytest.raises(ValueError, match=r"holds an adapter .* --copy 'adapter_\*'"):
        quantize(source, OUT, "w8a8")
    assert_copies(source, adapter, [], copy="adapter_config.json")


def test_a_draft_head_survives_dequantize_unless_it_is_quantized_too(source):
    head = {"mtp.fc.weight": np.ones((128, 128), np.float32)}
    safetensors.write(source / "mtp.safetensors", head)
    quantize(source, OUT, "w8a8", format="ascend")
    dequantize(OUT, "float")
    assert Path("float/mtp.safetensors").read_bytes() == (source / "mtp.safetensors").read_bytes()

    write_model(
        source, as_fp8(llama(), [f"{DOWN_PROJ}.weight"])[0], quantization_config=fp8_settings()
    )
    safetensors.write(source / "mtp.safetensors", as_fp8(head, head)[0])
    with pytest.raises(ValueError, match=r"mtp\.safetensors: holds quantized weights"):
        dequantize(source, "other")


@pytest.mark.parametrize("name", ["LICENSE", "README.md", "vocab.txt"])
@pytest.mark.parametrize("target", ["../private/id_rsa", ".git/config"])
def test_a_link_to_a_private_file_is_not_followed_unasked(source, name, target):
    add(source, {target: "license: private"})
    (source / name).symlink_to(target)
    with pytest.raises(ValueError, match=f"{name}: a link to .* pass --copy {name}"):
        quantize(source, OUT, "w8a8")
    quantize(source, OUT, "w8a8", copy=name)
    assert "private" in (OUT / name).read_text()


def test_nor_is_a_config_that_links_to_another_programs(source):
    add(Path(".docker"), {"config.json": {"auths": "private"}})
    (source / "config.json").unlink()
    (source / "config.json").symlink_to("../.docker/config.json")
    with pytest.raises(ValueError, match=r"config\.json: a link to"):
        quantize(source, OUT, "w8a8")


def test_a_linked_folder_gives_nothing_that_only_a_config_names(source):
    add(Path("private"), ["id_rsa"])
    (source / "keys").symlink_to("../private")
    write_model(source, llama(), vocab_file="keys/id_rsa")
    with pytest.raises(ValueError, match="keys/id_rsa: a link to"):
        quantize(source, OUT, "w8a8")


def test_links_to_another_models_files_and_into_the_hubs_cache_are_followed(source):
    add(Path("base"), ["tokenizer.json", "1_Pooling/config.json", "blobs/0a"])
    links = {name: f"../base/{name}" for name in ("tokenizer.json", "1_Pooling")}
    for name, target in (links | {"vocab.txt": "../base/blobs/0a", "loop": "loop"}).items():
        (source / name).symlink_to(target)
    report = quantize(source, OUT, "w8a8")
    assert report.copied_files == ("1_Pooling/config.json", "tokenizer.json", "vocab.txt")
    assert report.skipped_files == ("loop",)
    assert not any(path.is_symlink() for path in OUT.rglob("*"))


def test_configs_lose_the_paths_that_nothing_reads(source):
    vision = {"_name_or_path": "C:\\Users\\me\\clip", "tower": "/home/me/tower"}
    text = {"_name_or_path": "org/model", "output_dir": "/home/me/run"}
    write_model(source, llama(), _name_or_path="/home/me/a", vision_config=vision, other=text)
    words = {"name_or_path": "/home/me/a", "tokenizer_file": "/home/me/t", "eos_token": "/a/b"}
    add(source, {"tokenizer_config.json": words})
    report = quantize(source, OUT, "w8a8")
    config = read_json(OUT)
    assert "_name_or_path" not in config
    assert config["vision_config"] == {"_name_or_path": "clip", "tower": "/home/me/tower"}
    assert config["other"] == {"_name_or_path": "org/model"}
    assert read_json(OUT, "tokenizer_config.json") == {"name_or_path": "a", "eos_token": "/a/b"}
    assert any(note.startswith("vision_config.tower in config.json") for note in report.notes)


def modes(folder):
    return {str(path): stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(
    ("given", "folders", "files"),
    [(0o700, 0o700, 0o600), (0o750, 0o750, 0o640), (0o777, 0o755, 0o644), (0o555, 0o755, 0o644)],
)
def test_an_output_is_no_more_open_than_its_source(source, usual_umask, given, folders, files):
    add(source, ["tokenizer.json", "1_Pooling/config.json"])
    for path in (*source.rglob("*"), source):
        path.chmod(given if path.is_dir() else given & 0o666)

    def while_it_is_written(*_):
        assert stat.S_IMODE(Path("out.lowcast-partial").stat().st_mode) == 0o700

    quantize(source, OUT, "w8a8", on_progress=while_it_is_written)
    assert modes(OUT) == {name: folders if Path(name).is_dir() else files for name in modes(OUT)}


def test_each_file_follows_its_own_source_and_a_private_destination_stays_so(source, usual_umask):
    add(source, ["tokenizer.json"])
    for name, mode in {".": 0o755, "tokenizer.json": 0o644, "model.safetensors": 0o600}.items():
        (source / name).chmod(mode)
    OUT.mkdir(0o700)
    quantize(source, OUT, "w8a8", force=True)
    expected = {"out": 0o700, "out/model.safetensors": 0o600, "out/tokenizer.json": 0o644}
    assert modes(OUT).items() >= expected.items()


@pytest.mark.parametrize(("dtype", "size"), [("F4", 6), ("F6_E2M3", 9), ("F6_E3M2", 9)])
def test_a_tensor_of_less_than_a_byte_to_a_value_is_copied(source, dtype, size):
    def read(folder):
        return dict(reference.deserialize((folder / "model.safetensors").read_bytes()))

    data = (source / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, end = json.loads(data[8:start]), len(data) - start
    name = "model.layers.1.mlp.down_proj.weight"
    header[name] = {"dtype": dtype, "shape": [4, 3], "data_offsets": [end, end + size]}
    offsets = [end + size, end + size + 4]
    header[f"{name}_scales"] = {"dtype": "F8_E8M0", "shape": [4], "data_offsets": offsets}
    text = json.dumps(header).encode()
    parts = (len(text).to_bytes(8, "little"), text, data[start:], bytes(range(200, 204 + size)))
    (source / "model.safetensors").write_bytes(b"".join(parts))

    report = quantize(source, OUT, "w8a8", loader="lowcast")
    dequantize(OUT, "float", "Float32")
    for folder in (OUT, Path("float")):
        assert all(read(folder)[key] == read(source)[key] for key in (name, f"{name}_scales"))
    assert [item.bytes for item in report.kept if item.name == name] == [size]
    assert main(["compare", "source"]) == 0
