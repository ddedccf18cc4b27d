"""--layers and the options that go with it: the plan, the config, and what is refused."""

import json

import pytest

from checkpoint_files import (
    DOWN_PROJ,
    Q_PROJ,
    group_of,
    llama,
    projections,
    read_json,
    weights,
    write_calibration,
    write_model,
)
from lowcast._cli import main
from lowcast._models import trials
from lowcast._models.roles import last_part
from lowcast.checkpoint import quantize

COLUMNS = ("transformers", trials.UNPACKING, "vllm")


def with_experts(layers=2):
    names = (f"layers.{n}.mlp.experts.{e}" for n in range(layers) for e in (0, 1))
    shapes = {f"model.{name}.{w}.weight": (128, 128) for name in names for w in ("w1", "w2", "w3")}
    return {k: x for k, x in llama(layers).items() if ".mlp." not in k} | weights(shapes)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, out):
    def run(scheme, layers=(), tensors=None, config=None, **options):
        config = {"model_type": "novel"} | (config or {})
        source = write_model(tmp_path / "source", tensors or llama(2), **config)
        return quantize(source, out, scheme, layers=layers, force=True, **options)

    return run


@pytest.fixture
def family(monkeypatch):
    def add(**outcomes):
        """Right in every case that all families were tried in, but for these."""
        found = {column: {"*": "right"} | outcomes for column in COLUMNS}
        row = {"layers": list(map(last_part, projections(llama()))), "outcomes": found}
        monkeypatch.setitem(trials.table()["families"], "novel", json.dumps(row))
        monkeypatch.setitem(trials.table(), "cases", ["w8a8", "fp8", "w4a16", trials.SOME_LAYERS])

    return add


def schemes(report):
    return {layer.name: layer.scheme for layer in report.layers}


def answers(report):
    return [loader.loads for loader in report.loaders]


def test_fp8_attention_and_int4_for_the_rest(convert, out):
    report = convert("w4a16", "self_attn=fp8")
    settings = read_json(out)["quantization_config"]
    assert settings["format"] == "mixed-precision"
    for module in projections(llama(2)):
        wanted = ("fp8", "float-quantized") if "attn" in module else ("w4a16", "pack-quantized")
        assert (schemes(report)[module], group_of(out, module)["format"]) == wanted
    for fused in ("self_attn.qkv_proj", "mlp.gate_up_proj"):
        assert group_of(out, f"model.layers.1.{fused}")["weights"]["num_bits"] == (
            8 if "attn" in fused else 4
        )
    assert group_of(out, "lm_head") is None
    assert "dequantize" not in settings  # transformers would decode both by one scheme.
    assert [(use.name, use.layers) for use in report.schemes] == [("fp8", 8), ("w4a16", 6)]
    kept = sum(item.bytes for item in report.kept)
    assert sum(use.bytes for use in report.schemes) + kept == report.output_bytes


@pytest.mark.parametrize(
    "layers",
    [
        ["layers.0.mlp=fp8", "down_proj.weight = W8A16"],
        [("layers.[0].mlp", "fp8"), ("down_proj", "w8a16")],
        {r"re:(?=.*\.0\.).*mlp": "fp8", "down_*": "w8a16"},
    ],
)
def test_the_first_match_wins(convert, layers):
    found = schemes(convert("w4a16", layers))
    assert found[DOWN_PROJ] == "fp8"
    assert found["model.layers.1.mlp.down_proj"] == "w8a16"
    assert found[Q_PROJ] == found["model.layers.1.mlp.up_proj"] == "w4a16"


def test_ignore_wins_and_an_idle_rule_is_noted(convert):
    report = convert("w4a16", ["mlp=fp8", "up_proj=w8a8", "o_proj=w8a8"], ignore="o_proj")
    assert {use.name for use in report.schemes} == {"fp8", "w4a16"}
    idle = [note.split()[1] for note in report.notes if "has no effect" in note]
    assert idle == ["up_proj=w8a8", "o_proj=w8a8"]


def test_each_scheme_finds_its_own_group_size(convert):
    report = convert("w4a16", "down_proj=w4a8", llama(inner=192))
    assert {use.name: use.group_size for use in report.schemes} == {"w4a16": 128, "w4a8": 64}


def test_options_apply_to_the_schemes_that_take_them(convert):
    report = convert("fp8", ["down_proj=w4a16", "o_proj=w4a8"], group_size=32, asymmetric=True)
    wanted = {"fp8", "asymmetric w4a16 in groups of 32", "w4a8 in groups of 32"}
    assert set(map(str, report.schemes)) == wanted


def test_a_misfit_names_the_rule_that_would_fit(convert):
    report = convert("w8a8", "down_proj=fp8-block", llama(inner=192))
    assert {item.remedy for item in report.kept} == {None, "--layers down_proj=fp8"}


def test_only_the_static_layers_need_scales(convert, tmp_path):
    scales = write_calibration(tmp_path / "scales.json", {DOWN_PROJ: (-1, 2)})
    report = convert("w4a16", "down_proj=w8a8-static", llama(), calibration=scales)
    assert schemes(report)[DOWN_PROJ] == "w8a8-static"


@pytest.mark.parametrize(
    ("scheme", "options", "cause"),
    [
        ("w4a16", {"layers": "down_proj"}, "takes PATTERN=SCHEME"),
        ("w4a16", {"layers": "=fp8"}, "takes PATTERN=SCHEME"),
        ("w4a16", {"layers": [("a", "fp8", "b")]}, "takes PATTERN=SCHEME"),
        ("w4a16", {"layers": "down_proj=fp9"}, "no scheme 'fp9'"),
        ("w4a16", {"layers": "re:(=fp8"}, "not a regular expression"),
        ("w4a16", {"layers": "down=fp8"}, "'down' matches no module"),
        ("w4a16", {"layers": "lm_head=fp8"}, r"only what stays in float: lm_head \(output head"),
        ("w4a16", {"layers": "embed_tokens=fp8"}, r"only what stays in float.*\(embedding"),
        ("w4a16", {"layers": "v_proj=w8a16"}, "q_proj would be w4a16.*v_proj w8a16, but .* fuse"),
        ("fp8", {"layers": "up_proj=w8a8", "loader": "lowcast"}, "a rule for `mlp`"),
        ("fp8", {"layers": "mlp=w8a8-static"}, "needs --calibration"),
        ("fp8", {"layers": "mlp=nvfp4"}, "needs --data.*nvfp4a16"),
        ("w8a8", {"layers": "mlp=fp8", "format": "ascend"}, "ascend has .*, not fp8"),
        ("w8a8", {"layers": "mlp=fp8", "group_size": 32}, "not w8a8 or fp8"),
        ("w4a8", {"asymmetric": True}, "w4a16 or w8a16, not w4a8"),
        ("w8a16", {"asymmetric": True, "format": "ascend"}, "not asymmetric w8a16"),
        ("w4a8", {"group_size": 32, "format": "ascend"}, "groups"),
    ],
)
def test_refusals(convert, out, scheme, options, cause):
    with pytest.raises(ValueError, match=cause):
        convert(scheme, **options)
    assert not out.exists()


@pytest.mark.parametrize("rule", ["w2=w8a16", "experts.1=w8a16"])
def test_a_layers_experts_have_one_scheme(convert, rule):
    with pytest.raises(ValueError, match="all of a layer's experts in one scheme"):
        convert("w4a16", rule, with_experts(), loader="vllm")


def test_a_rule_names_fused_experts_as_the_file_does(convert):
    stacks = {"gate_up_proj": (2, 256, 128), "down_proj": (2, 128, 128)}
    tensors = llama() | weights({f"model.layers.0.mlp.experts.{k}": v for k, v in stacks.items()})
    config = {"model_type": "qwen3_moe", "num_experts": 2, "hidden_size": 128}
    report = convert("fp8", "re:.*experts$=w4a16", tensors, config)
    assert {use.name: use.layers for use in report.schemes} == {"fp8": 7, "w4a16": 6}
    with pytest.raises(ValueError, match="all of a layer's experts"):
        convert("fp8", "experts.gate_up_proj=w4a16", tensors, config)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": "experts=nvfp4a16"}, "drops the global scale"),
        ({"layers": "experts=w4a16", "asymmetric": True}, "no zero points"),
        ({"layers": ["layers.0.mlp=w8a16", "experts=w4a16"]}, "all layers by one scheme"),
    ],
)
def test_experts_that_transformers_misreads_need_another_loader(convert, options, cause):
    with pytest.raises(ValueError, match=f"transformers .*{cause}.* add --for vllm"):
        convert("fp8-block", tensors=with_experts(), **options)
    report = convert("fp8-block", tensors=with_experts(), loader="vllm", dry_run=True, **options)
    assert answers(report)[:2] == [False, None]


def test_the_experts_group_is_the_one_that_transformers_takes(convert, out):
    convert("fp8", "experts=w4a16", with_experts())
    groups = read_json(out)["quantization_config"]["config_groups"].values()
    first = next(group for group in groups if "experts" in "".join(group["targets"]))
    assert first == group_of(out, "model.layers.1.mlp.experts.0.w2")
    assert first["format"] == "pack-quantized"


def test_experts_of_w4a8_keep_float_inputs(convert):
    report = convert("w4a8", tensors=with_experts())
    assert {use.name: use.layers for use in report.schemes} == {"w4a8": 8, "w4a16": 12}
    assert any("experts keep their inputs in float" in note for note in report.notes)


@pytest.mark.parametrize(
    ("scheme", "options", "note"),
    [
        ("fp8", {"layers": "mlp=w8a16", "group_size": 16}, "groups of 32, 64 and 128"),
        ("w4a8-fp8", {"group_size": 64}, "groups of 128"),
        ("w4a8-fp8", {"tensors": with_experts()}, "multiples of 256"),
    ],
)
def test_the_limits_of_vllms_kernels(convert, scheme, options, note):
    vllm = convert(scheme, dry_run=True, **options).loaders[1]
    assert (vllm.loads, vllm.tried) == (False, False)
    assert note in vllm.note


def test_a_case_that_a_family_never_had_is_untried(convert, family):
    family()
    assert answers(convert("w4a16"))[:2] == [True, True]
    assert answers(convert("w8a16"))[:2] == [None, None]
    assert answers(convert("w4a16", "mlp=fp8"))[:2] == [None, None]
    family(w8a16="right", **{trials.mixed(4): "right"})
    assert answers(convert("w8a16"))[:2] == [True, True]
    assert answers(convert("w4a16", "mlp=fp8"))[:2] == [True, True]
    assert answers(convert("w4a16", "mlp=w4a8"))[:2] == [None, None]


def test_but_a_wrong_model_in_a_like_scheme_is_a_warning_that_counts(convert, family):
    family(w4a16="wrong")
    with pytest.raises(ValueError, match="wrong model with no error, as it did in a trial"):
        convert("w8a16")
    family(**{trials.SOME_LAYERS: "wrong"})
    with pytest.raises(ValueError, match="for all layers"):
        convert("w8a8", "mlp=fp8")


def test_other_rules_do_not_resume_a_run(tmp_path, out):
    source = write_model(tmp_path / "source", llama(), 2)

    def stop(done, total):
        if done > 0.95 * total:
            raise KeyboardInterrupt

    for layers, resumed in (("mlp=fp8", 1), ("mlp=w8a8", 0), ("self_attn=fp8", 0)):
        with pytest.raises(KeyboardInterrupt):
            quantize(source, out, "w4a16", layers="mlp=fp8", force=True, on_progress=stop)
        assert quantize(source, out, "w4a16", layers=layers, force=True).resumed_shards == resumed


def test_the_command_prints_the_schemes_and_the_card_repeats_it(tmp_path, out, capsys):
    source = write_model(tmp_path / "source", llama())
    options = ["--layers", "self_attn=fp8", "--layers", "down_*=w8a16", "--asymmetric"]
    assert not main(["quantize", str(source), str(out), "--scheme", "w4a16", *options])
    printed, card = capsys.readouterr().out, (out / "README.md").read_text()
    assert "to 3 schemes" in printed
    for text in (printed, card):
        assert "asymmetric w4a16 in groups of 128" in text
        assert "asymmetric w8a16" in text
    assert "--layers self_attn=fp8 --layers 'down_*=w8a16' --asymmetric" in card
