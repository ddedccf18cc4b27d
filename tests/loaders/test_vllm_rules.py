"""What a plan says of vLLM from a model's shapes, which the trials of one size do not vary."""

import pytest

import tiny_models
from lowcast.checkpoint import dequantize, quantize
from servers import Server
from text_models import save_tokenizer, write_text
from variants import save_as_published

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def vllm():
    server = Server("vllm")
    yield server
    server.close()


@pytest.fixture
def convert(tmp_path, vllm):
    def run(model_type, scheme, changes=None, **options):
        """The plan, and a function from a number of devices to what vLLM does."""
        source, out, decoded = (tmp_path / name for name in ("source", "out", "float"))
        save_as_published(tiny_models.build(model_type, **changes or {})[0], source)
        if "data" in options:
            save_tokenizer(source)
        report = quantize(source, out, scheme, loader="vllm", **options)
        dequantize(out, decoded)
        return report, lambda devices=1: vllm.judge(out, decoded, devices).outcome

    return run


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16", "fp8-block", "mxfp4"])
@pytest.mark.parametrize("model_type", ["qwen3", "phi3", "qwen3_moe", "qwen2_5_vl"])
def test_each_tensor_parallel_size_that_is_listed(convert, model_type, scheme):
    report, outcome = convert(model_type, scheme)
    sizes = report.tensor_parallel_sizes
    assert 1 in sizes
    assert {size: outcome(size) for size in sizes} == dict.fromkeys(sizes, "right")


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "nvfp4a16"},
        {"scheme": "w4a16", "asymmetric": True},
        {"scheme": "w8a16"},
        {"scheme": "fp8", "layers": "experts=nvfp4a16"},
        {"scheme": "w4a8-fp8"},
    ],
    ids=str,
)
def test_global_scales_zero_points_and_mixes_on_several_devices(convert, options):
    report, outcome = convert("qwen3_moe", changes={"moe_intermediate_size": 512}, **options)
    sizes = report.tensor_parallel_sizes
    assert report.loaders[1].loads is not False
    assert 2 in sizes
    assert {size: outcome(size) for size in sizes} == dict.fromkeys(sizes, "right")


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8-static", "nvfp4"])
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_an_output_that_was_fitted_to_data(convert, tmp_path, model_type, scheme):
    data = write_text(tmp_path / "text.txt", 3000)
    report, outcome = convert(model_type, scheme, data=data, tokens=2048, length=64)
    assert any(layer.fitted and layer.scheme == scheme for layer in report.layers)
    assert (report.loaders[1].loads, outcome()) == (True, "right")


def test_a_last_block_of_fewer_rows_in_the_fp8_format(convert):
    report, outcome = convert("deepseek_v3", "fp8-block", format="fp8")
    assert any(layer.shape[0] % 128 for layer in report.layers)
    assert outcome() == "right"


def test_a_towers_heads_limit_the_sizes(convert):
    tower = tiny_models.build("llava")[0].config.vision_config.to_dict() | {
        "num_attention_heads": 2
    }
    report, outcome = convert("llava", "w8a8", {"vision_config": tower})
    assert (report.tensor_parallel_sizes, outcome(2)) == ((1, 2), "right")


def test_a_fused_layer_whose_parts_are_not_whole_blocks(convert):
    report, outcome = convert("gpt_bigcode", "fp8-block")
    assert (report.loaders[1].loads, report.tensor_parallel_sizes, outcome()) == (
        False,
        (),
        "raises",
    )


@pytest.mark.parametrize(
    ("model_type", "ignore"),
    [("lfm2", "conv"), ("lfm2", "layers.0"), ("bert", "layer.0"), ("falcon_h1", "layers.0")],
)
def test_layers_left_in_float_never_give_a_wrong_model(convert, model_type, ignore):
    report, outcome = convert(model_type, "w8a8", ignore=ignore)
    assert outcome() in (["right"] if report.loaders[1].loads else ["right", "raises"])


def test_the_fp8_format_with_deepseeks_partial_block(convert):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
    report, outcome = convert("deepseek_v3", "fp8-block", sizes, format="fp8")
    assert any(layer.shape[0] == 576 for layer in report.layers)
    assert outcome() == "right"
