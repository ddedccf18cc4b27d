"""What a plan says and refuses, given a table of trials. `make test-loaders` checks the table."""

import json
import shutil

import pytest

from checkpoint_files import (
    DOWN_PROJ,
    group_of,
    llama,
    projections,
    read_json,
    weights,
    write_calibration,
    write_model,
)
from lowcast._models import trials
from lowcast._models.roles import last_part
from lowcast.checkpoint import quantize

ALL_RIGHT = {column: {"*": "right"} for column in ("transformers", trials.UNPACKING, "vllm")}
EXPERTS = {f"model.layers.0.mlp.experts.0.{name}.weight": (8, 8) for name in ("w1", "w2", "w3")}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def family(monkeypatch):
    def add(model_type="novel", outcomes=None, experts=False, **fields):
        layers = [*map(last_part, projections(llama())), "qkv_proj"]
        layers += ["w1", "w2", "w3", trials.EXPERTS] * experts
        row = {"layers": layers, "outcomes": ALL_RIGHT | (outcomes or {})} | fields
        monkeypatch.setitem(trials.table()["families"], model_type, json.dumps(row))

    return add


@pytest.fixture
def convert(tmp_path, out):
    def run(scheme="w8a8", tensors=None, config=None, **options):
        config = {"model_type": "novel"} | (config or {})
        source = write_model(tmp_path / "source", tensors or llama(), **config)
        report = quantize(source, out, scheme, force=True, **options)
        return {loader.name: loader for loader in report.loaders if loader.name != "lowcast"}

    return run


def answers(loaders):
    return [loader.loads for loader in loaders.values()]


def unpacks(out):
    return read_json(out)["quantization_config"].get("dequantize", False)


def test_the_table_is_read_by_lines_as_it_would_be_whole():
    table = trials.table()
    families = {name: json.loads(row) for name, row in table["families"].items()}
    assert table | {"families": families} == json.loads(trials.TABLE_FILE.read_bytes())


def test_a_family_that_no_trial_had_is_untried(convert, out):
    loaders = convert()
    assert answers(loaders) == [None, None, None]
    assert all("'novel'" in loader.note and not loader.tried for loader in loaders.values())
    assert unpacks(out)


@pytest.mark.parametrize(("model_type", "loads"), [("llama", True), ("novel", None)])
def test_lowcasts_own_answer_depends_on_the_family(tmp_path, out, model_type, loads):
    source = write_model(tmp_path / "source", llama(), model_type=model_type)
    own = quantize(source, out, "w8a8", format="ascend").loaders[-1]
    assert (own.name, own.loads, own.tried) == ("lowcast", loads, bool(loads))
    assert own.usage in (out / "README.md").read_text()


def test_each_loader_gets_the_outcome_of_its_trial(family, convert, out):
    family(outcomes={"vllm": {"*": "right", "fp8": "raises"}})
    assert answers(convert()) == [True, True, None]
    assert not unpacks(out)
    loaders = convert("fp8")
    assert answers(loaders) == [True, False, None]
    assert loaders["vLLM"].note.startswith("it raises an error; it takes --scheme w8a8 or")


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (weights({"model.layers.0.mlp.fc1.weight": (8, 8)}), {}, "a layer called fc1"),
        (llama(), {"text_config": {"model_type": "llama"}}, "language model of the type 'llama'"),
    ],
)
def test_what_the_trial_did_not_have_is_untried(family, convert, tensors, config, cause):
    family()
    loaders = convert(tensors=tensors, config=config)
    assert answers(loaders) == [None, None, None]
    assert cause in loaders["transformers"].note


def test_a_scheme_that_no_trial_had_is_untried(family, convert, monkeypatch):
    family()
    monkeypatch.setitem(trials.table(), "cases", ["w8a8"])
    assert answers(convert("fp8")) == [None, None, None]


def test_a_config_with_its_language_models_settings_at_the_top(family, convert):
    family(parts=["novel_text"])
    assert answers(convert())[:2] == [True, True]


@pytest.mark.parametrize("is_tried", [True, False])
def test_the_lines_that_load_a_model_with_code_of_its_own(family, convert, is_tried):
    heads = ("Model", "ModelForCausalLM", "ModelForSequenceClassification")
    auto_map = {f"Auto{head}": f"net.Novel{head}" for head in heads}
    if is_tried:
        family()
    config = {"architectures": ["NovelModelForCausalLM"], "auto_map": auto_map}
    arguments = "MODEL" if is_tried else "MODEL, trust_remote_code=True"
    usage = convert(config=config)["transformers"].usage
    assert usage.endswith(f"AutoModelForCausalLM.from_pretrained({arguments})")


def test_vllm_is_known_by_class(family, convert):
    family(architectures=["NovelForCausalLM"])
    assert answers(convert(config={"architectures": ["NovelForCausalLM"]}))[:2] == [True, True]
    assert answers(convert(config={"architectures": ["NovelForRanking"]}))[:2] == [True, None]


def test_a_wrong_model_is_refused_only_for_the_loaders_that_count(family, convert, out):
    wrong = {"*": "wrong", trials.float_experts("w8a8"): "right"}
    family(outcomes={"transformers": wrong, trials.UNPACKING: wrong}, experts=True)
    assert answers(convert())[:2] == [True, True]  # A dense model of that family.
    shutil.rmtree(out)
    tensors = llama() | weights(EXPERTS)
    for loader in (None, "Transformers"):
        with pytest.raises(ValueError, match=r"wrong model.*--ignore experts.*add --for vllm$"):
            convert(tensors=tensors, loader=loader)
        assert not out.exists()
    for loader in ("vllm", "lowcast"):
        assert answers(convert(tensors=tensors, loader=loader))[:2] == [False, True]
    assert answers(convert(tensors=tensors, ignore="experts"))[:2] == [True, True]


def test_a_language_model_that_goes_wrong_alone_is_refused_within_another(family, convert):
    family("inner", {"vllm": {"*": "wrong"}})
    with pytest.raises(ValueError, match="vLLM would run a wrong model"):
        convert(config={"text_config": {"model_type": "inner"}})


def test_vllm_ascend_counts_for_its_own_format_or_on_request(tmp_path, family, convert):
    family(
        outcomes={"vllm-ascend": {"*": "right", "w8a8-static": "wrong", "ascend: w8a8": "wrong"}}
    )
    scales = write_calibration(tmp_path / "s", dict.fromkeys(projections(llama()), (-1, 1)))
    assert answers(convert("w8a8-static", calibration=scales)) == [True, True, False]
    with pytest.raises(ValueError, match=r"vllm-ascend would run a wrong .* --format ascend"):
        convert("w8a8-static", calibration=scales, loader="vllm-ascend")
    with pytest.raises(ValueError, match="vllm-ascend would run a wrong"):
        convert(format="Ascend")
    with pytest.raises(ValueError, match="transformers does not read the format ascend"):
        convert(format="ascend", loader="transformers")
    with pytest.raises(ValueError, match="no loader 'sglang'; choose from transformers"):
        convert(loader="sglang")


def test_layers_that_are_treated_apart_need_a_trial_of_their_own(family, convert):
    family(outcomes={"vllm": {"*": "right", trials.SOME_LAYERS: "raises"}})
    assert convert(ignore="embed_tokens")["vLLM"].loads
    assert convert(ignore="down_proj")["vLLM"].loads is False
    assert convert("mxfp4", llama(inner=40))["vLLM"].loads is False


def test_the_config_asks_for_unpacking_where_that_is_the_cure(tmp_path, family, convert, out):
    family(outcomes={"transformers": {"*": "right", "fp8": "wrong"}})
    assert "activations in float" in convert("fp8")["transformers"].note
    assert unpacks(out)
    assert convert(config={"architectures": ["NovelModel"]})["transformers"].loads
    assert unpacks(out)
    (tmp_path / "source/modules.json").write_text("[]")
    assert convert()["transformers"].loads
    assert unpacks(out)


def test_the_config_has_the_names_that_a_loader_gives(family, convert, out):
    family(renames={"mlp.down_proj": ["ffn.outer"]})
    convert(tensors=llama(layers=2), ignore="layers.1")
    assert group_of(out, "model.layers.0.ffn.outer") == group_of(out, DOWN_PROJ) is not None
    assert group_of(out, "model.layers.1.ffn.outer") is None
    assert group_of(out, "model.layers.0.self_attn.qkv_proj") is not None


def test_shapes_that_vllm_does_not_take(family, convert):
    family()
    assert convert("w4a16", group_size=16)["vLLM"].loads is False
    fused = weights({"model.layers.0.self_attn.qkv_proj.weight": (384, 256)})
    config = {"num_attention_heads": 4, "num_key_value_heads": 1}
    assert answers(convert("fp8-block", fused, config))[:2] == [True, None]
