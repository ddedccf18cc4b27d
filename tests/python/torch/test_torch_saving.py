"""What transformers loads from a model that quantize_model made, and what it must not be given."""

import copy
import pickle

import huggingface_hub
import pytest
import torch
import transformers
from torch import nn

import lowcast.checkpoint
import lowcast.torch as lt
from quantized_models import error_of

pytestmark = pytest.mark.filterwarnings("ignore:quantize_model")

TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 99}
TOKENS = torch.arange(3, 63).view(3, 20)


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def llama(**options):
    config = transformers.LlamaConfig(**TINY, intermediate_size=32, **options)
    return transformers.LlamaForCausalLM(config).eval()


def static(model, **options):
    return lt.quantize_model(model, [TOKENS], method="minmax", **options)


def assert_same_layers(loaded, saved):
    """The loaded model has been called, so its weights are decoded."""
    for name, layer in saved.named_modules():
        if isinstance(layer, nn.Linear):
            other = loaded.get_submodule(name)
            assert other.weight.equal(layer.weight)
            assert hasattr(other, "quantization_scheme") == isinstance(layer, lt.W8A8Linear)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_same_model_comes_back(dtype, tmp_path):
    model = llama(tie_word_embeddings=True, attention_bias=True).to(dtype)
    model.model.layers[0].mlp.up_proj.weight[0] = 0
    model.model.layers[0].mlp.up_proj.weight[1] *= 1e-2  # Its scale is subnormal in float16.
    saved = lt.quantize_model(model, exclude="layers.1.self_attn.o_proj")
    saved.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.model.layers[0].mlp.up_proj.weight.dtype == torch.int8
    assert error_of(loaded(TOKENS).logits, saved(TOKENS).logits) < 0.02
    assert_same_layers(loaded, saved)
    assert not hasattr(saved.config, "quantization_config")
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("with_offset", [False, True])
def test_static_scales_come_back_beside_per_token_ones(with_offset, tmp_path):
    model = llama()
    saved = lt.quantize_model(static(model, with_offset=with_offset, exclude="lm_head"))
    saved.save_pretrained(save_directory=tmp_path, max_shard_size="20kB")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error_of(loaded(TOKENS).logits, saved(TOKENS).logits) < 0.02
    assert loaded.lm_head.quantization_scheme.input_activations.dynamic
    exact, expected = model.model(TOKENS)[0], saved.model(TOKENS)[0]
    without_head = transformers.AutoModel.from_pretrained(tmp_path)
    assert error_of(without_head(TOKENS)[0], expected) < 0.1 * error_of(exact, expected)


def test_a_submodel_is_saved_and_loads_with_a_head(tmp_path):
    saved = lt.quantize_model(llama(tie_word_embeddings=True))
    saved.model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error_of(loaded(TOKENS).logits, saved(TOKENS).logits) < 0.02


def test_a_model_is_saved_however_its_layers_came_into_it(tmp_path):
    model = llama()
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight = mlp.gate_proj.weight
    lt.quantize_model(mlp, inplace=True)
    saved = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    saved.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded(TOKENS)
    assert_same_layers(loaded, saved)


def test_an_encoder_decoder_generates(tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=99, decoder_start_token_id=0)
    saved = lt.quantize_model(transformers.T5ForConditionalGeneration(config).eval())
    saved.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (each.generate(TOKENS, **options).logits[0] for each in (loaded, saved))
    assert error_of(actual, expected) < 0.03


def test_fused_experts_come_back_in_float(tmp_path):
    config = transformers.MixtralConfig(**TINY, intermediate_size=16, num_key_value_heads=2)
    saved = static(transformers.MixtralForCausalLM(config).eval())
    saved.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert error_of(loaded(TOKENS).logits, saved(TOKENS).logits) < 0.002


def test_a_trainer_saves_it(tmp_path):
    saved = lt.quantize_model(llama())
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    transformers.Trainer(saved, arguments).save_model()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded(TOKENS)
    assert_same_layers(loaded, saved)


def conv1d():
    return lt.quantize_model(transformers.GPT2Model(transformers.GPT2Config(**TINY)))


def minute_scales():
    model = llama()
    model.lm_head.weight *= 1e-3
    return lt.quantize_model(model).half()


def wide_offset():
    model = static(llama())
    model.lm_head.input_offset.fill_(-200)
    return model


def added_layer():
    model = llama()
    model.probe = nn.Linear(32, 2)
    return lt.quantize_model(model)


def resized_layer():
    model = llama()
    model.lm_head = nn.Linear(32, 7)
    return lt.quantize_model(model)


def of_another_library():
    class Model(nn.Module, huggingface_hub.PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

    return lt.quantize_model(Model())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (conv1d, "c_attn' is a Conv1D"),
        (minute_scales, "float16 cannot hold the scales of 'lm_head'"),
        (wide_offset, "-200, is not an int8"),
        (added_layer, "'probe' is absent"),
        (resized_layer, "transformers (cannot|does not) load"),
        (of_another_library, "PyTorchModelHubMixin cannot load"),
    ],
)
def test_what_would_not_come_back_is_refused_before_anything_is_written(
    make, cause, tmp_path, monkeypatch
):
    model = make()
    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", lambda *_, **__: pytest.fail("made"))
    for save in (
        lambda: model.save_pretrained(tmp_path / "new"),
        lambda: model.save_pretrained(tmp_path / "new", push_to_hub=True),
        lambda: model.push_to_hub("user/model"),
    ):
        with pytest.raises(ValueError, match=f"cannot be saved for from_pretrained: .*{cause}"):
            save()
    assert not list(tmp_path.iterdir())


def test_a_model_in_float_is_saved_as_ever(tmp_path):
    model = llama()
    lt.quantize_model(model)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert type(model).from_pretrained(tmp_path)(TOKENS).logits.equal(model(TOKENS).logits)


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
def test_a_model_from_a_quantized_checkpoint_is_refused(scheme, tmp_path):
    llama().save_pretrained(tmp_path / "float")
    options = {"group_size": 32} if scheme == "w4a16" else {}
    lowcast.checkpoint.quantize(tmp_path / "float", tmp_path / "small", scheme, **options)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "small")
    for model in (loaded, loaded.model.layers[0]):
        with pytest.raises(ValueError, match=r"^quantize_model: .* from a quantized checkpoint"):
            lt.quantize_model(model)
