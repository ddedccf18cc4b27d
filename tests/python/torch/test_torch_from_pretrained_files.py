"""What `from_pretrained` makes of a checkpoint's files, and of its own arguments."""

import json
import shutil

import pytest
import torch
import transformers

from checkpoint_files import contents
from lowcast import checkpoint
from lowcast.torch import from_pretrained
from text_models import save_model
from whole_measures import edit_tensors

IDS = torch.tensor([[5, 9, 33, 7]])
NORM = "model.layers.1.input_layernorm.weight"
OWN_CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class Config(transformers.LlamaConfig):
    model_type = "llama_of_its_own"
class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    save_model("llama", folder / "source", torch.bfloat16)
    checkpoint.quantize(folder / "source", folder / "w4a16", "w4a16")
    return folder


@pytest.fixture
def folder(work, tmp_path):
    return shutil.copytree(work / "w4a16", tmp_path / "model")


def edit_config(folder, file="config.json", **changes):
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))


@torch.no_grad()
def logits(folder, **options):
    return from_pretrained(folder, **options)(IDS).logits


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(NORM), f"lack 1 of the model's tensors, such as {NORM}"),
        (lambda t: t.update({NORM: torch.ones(3)}), r"as \[3\], and the configuration makes it"),
        (lambda t: t.update({"model.norm.bias": torch.ones(64)}), "no place .* model.norm.bias"),
    ],
)
def test_tensors_that_are_not_the_models_are_refused(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 2}, "no place for 9 of the files' tensors"),
        ({"num_hidden_layers": 4}, "lack 9 of the model's tensors"),
        ({"tie_word_embeddings": False}, "such as lm_head.weight"),
        ({"architectures": ["pipeline"]}, "name no model"),
    ],
)
def test_a_config_of_another_model_is_refused(folder, change, message):
    edit_config(folder, **change)
    with pytest.raises(ValueError, match=message):
        from_pretrained(folder)


def test_an_adapter_is_not_left_out_in_silence(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds an adapter"):
        from_pretrained(folder)
    assert len(from_pretrained(folder, strict=False).model.layers) == 3


def test_unused_tensors_are_left_out_on_request(folder):
    assert len(from_pretrained(folder, strict=False, num_hidden_layers=2).model.layers) == 2


def test_tensors_that_change_nothing_are_passed_over(work, folder):
    attention = "model.layers.0.self_attn"
    spare = {f"{attention}.{name}": torch.ones(1) for name in ("k_scale", "v_scale")}
    spare |= {f"{attention}.rotary_emb.inv_freq": torch.ones(8), "model.norm.bias": torch.zeros(64)}
    edit_tensors(folder, lambda tensors: tensors.update(spare))
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    edit_config(folder, quantization_config=settings | {"kv_cache_scheme": cache})
    assert torch.equal(logits(folder), logits(work / "w4a16"))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_copy_of_a_tied_head_is_shared_if_it_is_equal(work, folder, factor):
    edit_tensors(
        folder, lambda t: t.update({"lm_head.weight": factor * t["model.embed_tokens.weight"]})
    )
    model = from_pretrained(folder)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)
    torch.testing.assert_close(model(IDS).logits, factor * logits(work / "w4a16"))


@pytest.mark.parametrize("kind", [transformers.AutoModel, transformers.LlamaModel])
def test_another_class_takes_its_own_part(tmp_path, kind):
    save_model("llama", tmp_path, tie_word_embeddings=False)
    base = from_pretrained(tmp_path, model_class=kind)
    assert type(base) is transformers.LlamaModel
    assert torch.equal(base(IDS)[0], from_pretrained(tmp_path).model(IDS)[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model_class": transformers.LlamaForSequenceClassification}, ValueError, "score.weight"),
        ({"model_class": transformers.BertModel}, ValueError, "BertModel cannot hold"),
        ({"model_class": "LlamaModel"}, TypeError, "must be a model class"),
        ({"dtype": torch.int8}, ValueError, "no dtype 'int8'"),
        ({"activations": "fp8"}, ValueError, "no mode of activations 'fp8'"),
        ({"embeddings": "int4"}, ValueError, "no format of embeddings 'int4'"),
        ({"device_map": "auto"}, TypeError, "device_map is neither"),
        ({"torch_dtype": torch.float16}, TypeError, "torch_dtype is neither"),
        ({"revision": "v2"}, ValueError, "this is a local path"),
    ],
)
def test_wrong_arguments_are_named(work, options, error, message):
    with pytest.raises(error, match=message):
        from_pretrained(work / "w4a16", **options)


def test_the_generation_config_and_settings_are_taken(folder):
    edit_config(folder, "generation_config.json", max_new_tokens=3, eos_token_id=None)
    model = from_pretrained(folder, attn_implementation="eager")
    assert model.generate(IDS).shape == (1, 7)
    assert model(IDS, output_attentions=True).attentions[0].shape == (1, 4, 4, 4)


def test_an_old_config_holds_the_generation_settings(folder):
    (folder / "generation_config.json").unlink()
    edit_config(folder, no_repeat_ngram_size=3)
    assert from_pretrained(folder).generation_config.no_repeat_ngram_size == 3


def test_a_models_own_code_runs_only_if_it_is_trusted(work, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    mark = tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(folder, auto_map=classes, architectures=["LlamaForCausalLM"])
    assert type(from_pretrained(folder)) is transformers.LlamaForCausalLM
    edit_config(folder, model_type="llama_of_its_own", architectures=["Model"])
    with pytest.raises(ValueError, match="only if you trust it"):
        from_pretrained(folder)
    assert not mark.exists()
    assert torch.equal(logits(folder, trust_remote_code=True), logits(work / "w4a16"))
    assert mark.exists()


def test_a_revision_on_the_hub_is_loaded(work, folder, tmp_path, monkeypatch):
    local_hub = pytest.importorskip("local_hub", reason="the local hub needs datasets")
    edit_config(folder, rms_norm_eps=0.5)
    edit_tensors(folder, lambda tensors: tensors[NORM].mul_(2))
    with local_hub.LocalHub(tmp_path / "cache", monkeypatch) as hub:
        first = hub.commit("org/m", contents(work / "w4a16"))
        hub.commit("org/m", contents(folder))
        assert torch.equal(logits("org/m", revision=first), logits(work / "w4a16"))
        assert torch.equal(logits("org/m"), logits(folder))


def test_an_unknown_method_is_refused_before_the_weights_are_fetched(folder, tmp_path, monkeypatch):
    local_hub = pytest.importorskip("local_hub", reason="the local hub needs datasets")
    edit_config(folder, quantization_config={"quant_method": "novel"})
    with local_hub.LocalHub(tmp_path / "cache", monkeypatch) as hub:
        hub.commit("org/m", contents(folder))
        with pytest.raises(ValueError, match="novel"):
            from_pretrained("org/m")
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*/*")] == ["config.json"]
