"""Which layers are quantized, how the config names them, and how fused experts are split."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpoint_files import (
    DOWN_PROJ,
    Q_PROJ,
    group_of,
    llama,
    projections,
    read_tensors,
    sqnr_db,
    weights,
    write_calibration,
    write_model,
)
from lowcast._files import safetensors
from lowcast.checkpoint import _streamed, dequantize, quantize

LAYER = "model.layers.0"
EXPERTS = f"{LAYER}.mlp.experts"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(tmp_path, out):
    def run(tensors, scheme="w8a8", config=None, **options):
        source = write_model(tmp_path / "source", tensors, min(len(tensors), 2), **config or {})
        return quantize(source, out, scheme, force=True, loader="lowcast", **options)

    return run


def names(report):
    return {layer.name for layer in report.layers}


def reasons(report):
    return {item.name.removesuffix(".weight"): item.reason for item in report.kept}


def loaders_ignore(out, module):
    return group_of(out, module) is None


IN_FLOAT = {
    "model.embed_tokens": "embedding",
    "lm_head": "output head",
    "model.layers.61.shared_head.head": "output head",
    f"{LAYER}.mlp.gate": "router",
    f"{LAYER}.feed_forward.router": "router",
    f"{LAYER}.mlp.shared_expert_gate": "router",
    "visual.blocks.0.mlp.up_proj": "vision or audio tower",
    "vision_tower.vision_model.encoder.layers.0.self_attn.q_proj": "vision or audio tower",
    "audio_tower.layers.0.fc1": "vision or audio tower",
    "multi_modal_projector.linear_1": "its projector",
    "mtp.layers.0.mlp.up_proj": "multi-token prediction",
    "model.layers.61.eh_proj": "multi-token prediction",
    f"{LAYER}.self_attn.kv_b_proj": "loaders need it in float",
    f"{LAYER}.self_attn.indexer.wk": "loaders need it in float",
    f"{LAYER}.self_attn.indexer.weights_proj": "loaders need it in float",
    f"{LAYER}.mlp.novelty": "not a projection that lowcast knows",
    "pooler.dense": "not a projection that lowcast knows",
}
QUANTIZED = [
    Q_PROJ,
    f"{LAYER}.mlp.gate_proj",
    f"{LAYER}.mlp.shared_experts.up_proj",
    f"{EXPERTS}.0.down_proj",
    f"{LAYER}.self_attn.indexer.wq_b",
    f"{LAYER}.output.dense",
]


def test_every_tensor_is_quantized_or_has_a_reason_and_loaders_agree(convert, out):
    tensors = weights({f"{module}.weight": (8, 8) for module in (*IN_FLOAT, *QUANTIZED)})
    others = weights({f"{LAYER}.conv1d.weight": (8, 1, 4), f"{Q_PROJ}.bias": (8,)})
    others |= {"ids": np.arange(4), "scalar": np.array(2.5), "empty": np.zeros((0, 3), "f4")}
    report = convert(tensors | others)
    assert names(report) == set(QUANTIZED)
    assert {item.name for item in report.kept} == {*others, *(f"{m}.weight" for m in IN_FLOAT)}
    for module, reason in IN_FLOAT.items():
        assert reason in reasons(report)[module]
    # transformers loads `visual.*` as `model.visual.*`, and vLLM has prefixes of its own.
    for module in (*IN_FLOAT, *QUANTIZED):
        for name in (module, f"model.{module}", module.replace("model.", "model.language_model.")):
            assert loaders_ignore(out, name) == (module in IN_FLOAT), name


def test_a_tied_head_is_ignored_though_it_is_in_no_file(convert, out):
    convert(llama(), ignore="lm_head")
    assert loaders_ignore(out, "lm_head")
    assert loaders_ignore(out, "language_model.lm_head")


@pytest.mark.parametrize(
    ("patterns", "ignored"),
    [
        (["down_proj"], lambda name: "down_proj" in name),
        (["layers.1"], lambda name: ".layers.1." in name),
        (["layers.1?.mlp", "*.o_proj"], lambda name: ".10.mlp" in name or "o_proj" in name),
        ([f"{DOWN_PROJ}.weight"], lambda name: name == DOWN_PROJ),
        ([r"re:.*\.[02]\.mlp"], lambda name: ".0.mlp" in name or ".2.mlp" in name),
        (["k_proj"], lambda name: name[-7:] in (".q_proj", ".k_proj", ".v_proj")),
    ],
)
def test_ignore(convert, out, patterns, ignored):
    tensors = llama(layers=11, hidden=8, inner=8, keys=8)
    report = convert(tensors, ignore=patterns)
    assert names(report) == {name for name in projections(tensors) if not ignored(name)}
    for name in projections(tensors):
        assert loaders_ignore(out, name) == loaders_ignore(out, f"outer.{name}") == ignored(name)


@pytest.mark.parametrize(
    "partners",
    [
        ("q_proj", "k_proj", "v_proj"),
        ("gate_proj", "up_proj"),
        ("q_a_proj", "kv_a_proj_with_mqa"),
        ("in_proj_qkv", "in_proj_z"),
        ("in_proj_b", "in_proj_a"),
        ("experts.0.up_proj", "experts.0.down_proj", "experts.1.up_proj", "experts.1.down_proj"),
    ],
    ids=lambda partners: partners[0],
)
def test_a_misfit_stays_in_float_with_its_partners(convert, out, partners):
    first, second = ([f"model.layers.{n}.x.{name}" for name in partners] for n in (0, 1))
    shapes = {f"{name}.weight": (128, 128) for name in (*first, *second)}
    report = convert(weights(shapes | {f"{first[-1]}.weight": (192, 128)}), "fp8-block")
    assert names(report) == set(second)
    assert {item.remedy for item in report.kept} == {"--scheme fp8"}
    assert reasons(report)[first[-1]] == "192 rows are not a multiple of 128"
    assert reasons(report)[first[0]].startswith(f"fused with {partners[-1].split('.')[-1]}: 192")
    assert all(loaders_ignore(out, name) for name in first)
    assert not any(loaders_ignore(out, name) for name in second)


@pytest.mark.parametrize(
    ("hidden", "inner", "ignore", "group_size"),
    [(256, 384, [], 128), (576, 128, [], 64), (128, 96, [], 32), (128, 96, ["down_proj"], 128)],
)
def test_the_group_is_the_largest_that_fits_the_model(convert, hidden, inner, ignore, group_size):
    report = convert(llama(hidden=hidden, inner=inner), "w4a16", ignore=ignore)
    assert (report.group_size, len(report.layers)) == (group_size, 7 - len(ignore))


def test_a_layer_that_no_group_fits_does_not_shrink_the_others(convert):
    report = convert(llama(inner=40), "w4a16")
    assert (report.group_size, len(report.layers)) == (128, 6)


def test_a_low_share_is_the_first_note_and_has_its_causes(convert):
    tensors = llama() | weights({"lm_head.weight": (4096, 128), f"{LAYER}.A_log": (512, 16)})
    report = convert(tensors)
    assert report.quantized_share == 1
    assert not any("linear weights" in note for note in report.notes)
    tensors |= weights({f"{LAYER}.novelty.weight": (1280, 128)})
    report = convert(tensors, ignore="down_proj")
    assert report.quantized_share == 0.4
    assert report.notes[0] == (
        f"Only 40% of the linear weights are quantized. In float: 50%, such as {LAYER}.novelty "
        f"(not a projection that lowcast knows); 10%, such as {DOWN_PROJ} (ignored by down_proj)."
    )


def test_an_encoder_alone_is_no_tower(convert, out):
    layer = "vision_model.encoder.layers.0.mlp.fc1"
    assert names(convert(weights({f"{layer}.weight": (8, 8)}))) == {layer}
    assert not loaders_ignore(out, layer)


@pytest.mark.parametrize("module", ["score", "classifier.dense", "decoder", f"{LAYER}.adapter.up"])
def test_a_layer_that_a_loader_adds_stays_in_float(convert, out, module):
    convert(llama() | weights({f"{LAYER}.output.dense.weight": (8, 8)}))
    assert loaders_ignore(out, module)


def test_a_draft_head_in_a_file_of_its_own_stays_in_float(tmp_path, convert, out):
    heads = ["mtp.layers.0.self_attn.q_proj", "model.layers.1.self_attn.q_proj"]
    (tmp_path / "source").mkdir()
    safetensors.write(tmp_path / "source/mtp.safetensors", weights(dict.fromkeys(heads, (8, 8))))
    assert convert(llama(), config={"num_hidden_layers": 1}).copied_files == ("mtp.safetensors",)
    assert [loaders_ignore(out, module) for module in (*heads, Q_PROJ)] == [True, True, False]


def test_a_draft_block_needs_no_static_scales(tmp_path, convert):
    scales = write_calibration(tmp_path / "s", dict.fromkeys(projections(llama()), (-1, 1)))
    report = convert(llama(2), "w8a8-static", {"num_hidden_layers": 1}, calibration=scales)
    assert [layer.scheme for layer in report.layers] == ["w8a8-static"] * 7 + ["w8a8"] * 7
    assert not any("ruin" in note for note in report.notes)


STACKS = ["model.layers", "model.encoder.layers", "layers", "model.decoder.layers"]
TAILS = ["output.dense", "attention.output.dense", "dense", "1.mlp.fc2", "10.mlp.fc2"]
TAILS += ["mlp.shared_experts.down_proj", "mlp.experts.0.down_proj", "a+b.fc2"]
MODULES = st.builds("{}.{}.{}".format, *map(st.sampled_from, (STACKS, (0, 1, 10), TAILS)))


@settings(max_examples=40)
@given(ignored=st.dictionaries(MODULES, st.booleans(), min_size=1, max_size=24))
def test_the_config_names_exactly_what_is_quantized(convert, out, ignored):
    ignored[Q_PROJ] = False
    patterns = [f"re:{re.escape(module)}$" for module in ignored if ignored[module]]
    convert(weights({f"{module}.weight": (8, 8) for module in ignored}), ignore=patterns)
    assert {module: loaders_ignore(out, module) for module in ignored} == ignored


def test_the_way_out_of_a_misfit_works(convert):
    tensors = llama(hidden=576, inner=128)
    report = convert(tensors, "w4a16", group_size=128, dry_run=True)
    assert names(report) == {DOWN_PROJ}
    assert {item.remedy for item in report.kept} == {None, "--group-size 64"}
    assert names(convert(tensors, "w4a16", group_size=64)) == set(projections(tensors))


@pytest.mark.parametrize(
    ("tensors", "options", "cause"),
    [
        (llama(hidden=576), {"scheme": "fp8-block"}, "nothing can be .*576.*try --scheme fp8"),
        (llama(), {"ignore": ["layers"]}, "nothing can be quantized .*ignored by layers"),
        (weights({"a.0.b.weight": (8, 8)}), {}, "nothing .*a.0.b.weight: not a projection"),
        (llama(), {"ignore": ["dwon_proj"]}, "'dwon_proj' matches no module"),
        (llama(), {"ignore": ["re:("]}, "not a regular expression"),
        (llama(), {"ignore": ["re:a{99999999999999999999}"]}, "not a regular expression"),
        (llama(), {"ignore": ["re:" + "(" * 5000 + ")" * 5000]}, "not a regular expression"),
        (llama(), {"config": {"model_type": "gpt2"}}, "'gpt2' stores its weights transposed"),
        (weights({"h.0.attn.c_attn.weight": (8, 24)}), {}, "stores its weights transposed"),
        (llama(), {"scheme": "int8"}, "no scheme 'int8'; choose from w8a8"),
        (llama(), {"format": "gguf"}, "no format 'gguf'"),
        (llama(), {"scheme": "fp8", "format": "ascend"}, "ascend has w8a8, .*, not fp8"),
        (llama(), {"group_size": 64}, "a group size is for the scheme w4a16"),
        (llama(), {"scheme": "w4a16", "group_size": 12}, "multiple of 8, got 12"),
        (llama(), {"scheme": "w4a16", "group_size": 0}, "positive multiple of 8, got 0"),
        (llama(), {"scheme": "w8a8-static"}, "needs --calibration"),
        (llama(), {"calibration": "scales.json"}, "is for the scheme w8a8-static"),
    ],
)
def test_refusals_come_before_any_output(tmp_path, convert, tensors, options, cause):
    with pytest.raises(ValueError, match=cause):
        convert(tensors, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def fused_experts(hidden, inner, transposed=False, interleaved=False, biases=False):
    """Two experts one by one, and the same in one tensor."""
    shapes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
    single, fused = {}, {}
    for kind, suffix in [("weight", ""), ("bias", "_bias")][: 1 + biases]:
        keys = {key: [f"{EXPERTS}.{e}.{key}_proj.{kind}" for e in range(2)] for key in shapes}
        for key, shape in shapes.items():
            single |= weights(dict.fromkeys(keys[key], shape[:1] if suffix else shape))
        gate, up, down = (np.stack([single[name] for name in keys[key]]) for key in shapes)
        both = np.stack([gate, up], 2 if interleaved else 1).reshape(2, 2 * inner, *up.shape[2:])
        for key, x in [("gate_up_proj", both), ("down_proj", down)]:
            fused[f"{EXPERTS}.{key}{suffix}"] = x.swapaxes(1, -1) if transposed else x
    return single, fused


def moe_config(model_type, hidden):
    return {"model_type": model_type, "num_experts": 2, "hidden_size": hidden}


@pytest.mark.parametrize(("hidden", "inner"), [(48, 40), (48, 24), (48, 48)])
@pytest.mark.parametrize(
    ("model_type", "layout", "joined"),
    [
        ("qwen3_moe", {}, False),
        ("gemma4_text", {}, True),
        ("llama4_text", {"transposed": True}, True),
        ("gpt_oss", {"transposed": True, "interleaved": True, "biases": True}, True),
        ("qwen3_vl_moe", {}, None),
        ("qwen3_vl_moe", {"transposed": True}, None),
    ],
)
def test_fused_experts_are_quantized_one_by_one(
    tmp_path, convert, out, monkeypatch, model_type, layout, joined, hidden, inner
):
    monkeypatch.setattr(_streamed.tensors, "_PIECE_ELEMENTS", 700)
    for name in ("_TRANSPOSED_PIECE_ELEMENTS", "_TRANSPOSED_BAND_ELEMENTS"):
        monkeypatch.setattr(_streamed.stacks, name, 700)
    single, fused = fused_experts(hidden, inner, **layout)
    quantize(write_model(tmp_path / "single", single), tmp_path / "expected", "w8a8")
    assert names(convert(fused, config=moe_config(model_type, hidden))) == set(projections(single))
    np.testing.assert_equal(read_tensors(out), read_tensors(tmp_path / "expected"))

    if joined is not None:
        dequantize(out, tmp_path / "float")
        plain, expected = read_tensors(tmp_path / "float"), fused if joined else single
        assert plain.keys() == expected.keys()
        assert all(sqnr_db(expected[name], plain[name]) > 40 for name in expected)


@pytest.mark.parametrize(
    ("shapes", "model_type", "cause"),
    [
        ({"gate_up_proj": (2, 256, 128)}, "qwen3_moe", "the config has 2 experts"),
        ({"gate_up_proj": (2, 16, 128), "down_proj": (2, 128, 8)}, "novel", "'novel' is unknown"),
        ({"gate_up_proj": (2, 16, 128), "down_proj": (2, 8, 128)}, "qwen3_moe", "hidden size"),
        ({"gate_up_proj": (3, 16, 128), "down_proj": (3, 128, 8)}, "qwen3_moe", "has 2 experts"),
        ({"w1": (2, 8, 128), "w2": (2, 128, 8)}, "novel", "is unknown"),
        ({"w1": (16, 128)}, "dbrx", "is unknown"),
    ],
)
def test_unknown_experts_are_refused_by_name_or_left_on_request(convert, shapes, model_type, cause):
    experts = weights({f"{EXPERTS}.{key}": shape for key, shape in shapes.items()})
    tensors, config = experts | weights({f"{Q_PROJ}.weight": (8, 8)}), moe_config(model_type, 128)
    with pytest.raises(ValueError, match=f"{next(iter(experts))}.*{cause}.*--ignore experts"):
        convert(tensors, config=config)
    report = convert(tensors, config=config, ignore="experts")
    assert reasons(report) == dict.fromkeys(experts, "ignored by experts")


def test_fused_experts_that_do_not_fit_stay_as_they_are(convert, out):
    single, fused = fused_experts(128, 40)
    tensors = fused | weights({f"{Q_PROJ}.weight": (128, 128)})
    report = convert(tensors, "w4a16", moe_config("qwen3_moe", 128))
    assert {(item.name, item.remedy) for item in report.kept} == {
        (name, "--group-size 8") for name in fused
    }
    assert all(loaders_ignore(out, name) for name in projections(single))


@pytest.mark.parametrize(
    ("scheme", "options", "heads", "sizes"),
    [
        ("w8a8", {}, (16, 2), (1, 2, 4, 8, 16)),
        ("w8a8", {}, (12, 3), (1, 3, 6, 12)),
        ("w4a16", {}, (16, 2), (1, 2)),
        ("w4a16", {"group_size": 32}, (16, 2), (1, 2, 4, 8)),
        ("fp8-block", {}, (16, 2), (1,)),
        ("fp8-block", {}, (16, 1), (1, 2)),
    ],
)
def test_tensor_parallel_sizes(convert, scheme, options, heads, sizes):
    config = dict(zip(["num_attention_heads", "num_key_value_heads"], heads, strict=True))
    tensors = llama(hidden=768, inner=768, keys=384)
    report = convert(tensors, scheme, {"text_config": config}, dry_run=True, **options)
    assert report.tensor_parallel_sizes == sizes


def test_a_count_of_heads_that_is_missing_or_oddly_written(convert):
    assert "no count of heads" in convert(llama(), dry_run=True).notes[0]
    assert convert(llama(), config={"num_key_value_heads": 4}).tensor_parallel_sizes == (1, 2, 4)
    report = convert(llama(), config={"num_attention_heads": 2.0}, dry_run=True)
    assert (report.tensor_parallel_sizes, report.notes) == ((1, 2), ())
    with pytest.raises(ValueError, match=r"num_attention_heads in config\.json must be a number"):
        convert(llama(), config={"num_attention_heads": "2"})


def test_tensor_parallel_sizes_divide_a_towers_heads_and_each_part_of_a_fused_layer(convert):
    config = {"num_attention_heads": 12, "vision_config": {"num_heads": 16}}
    assert convert(llama(hidden=768), config=config).tensor_parallel_sizes == (1, 2, 4)
    fused = weights({f"{LAYER}.self_attn.qkv_proj.weight": (1024, 128)})
    config = {"num_attention_heads": 4, "num_key_value_heads": 2}
    assert convert(fused, "fp8-block", config).tensor_parallel_sizes == (1, 2, 4)
    config = {"num_attention_heads": 8, "num_key_value_heads": 4}
    assert convert(fused, "fp8-block", config).tensor_parallel_sizes == (1, 2)
