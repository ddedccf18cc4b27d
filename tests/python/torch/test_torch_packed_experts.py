"""PackedExperts against transformers' own modules, in each of their layouts."""

import copy
import importlib
import pickle

import pytest
import torch
import transformers
from torch import nn

import lowcast
import lowcast.torch as lt
from lowcast.torch._packed.expert_layouts import layout_of
from quantized_models import error_of, output_of

pytestmark = pytest.mark.usefixtures("seeded")

EXPERTS, WIDTH = 5, 64
SIZES = {
    "hidden_size": WIDTH,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"), 32),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), EXPERTS),
    "moe_num_experts": EXPERTS,
}
# The folder of each, and its config.
CLASSES = {
    "MixtralExperts": ("mixtral", "MixtralConfig"),
    "AriaExperts": ("aria", "AriaTextConfig"),  # Transposed.
    "GptOssExperts": ("gpt_oss", "GptOssConfig"),  # Interleaved, with biases and its own gate.
    "OpenAIPrivacyFilterExperts": ("openai_privacy_filter", "OpenAIPrivacyFilterConfig"),
    "NemotronHExperts": ("nemotron_h", "NemotronHConfig"),  # With no gate.
    "ErgoExperts": ("ergo", "ErgoConfig"),  # With a norm after each expert.
    "LongcatFlashExperts": ("longcat_flash", "LongcatFlashConfig"),
    "Llama4TextExperts": ("llama4", "Llama4TextConfig"),  # It takes a copy for each expert.
}


def both(name="MixtralExperts"):
    """A packed module, and transformers' own with the values of its codes."""
    folder, config_class = CLASSES[name]
    config = getattr(transformers, config_class)()
    vars(config).update(SIZES)
    config._experts_implementation = "eager"
    module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    original = getattr(module, name)(config).requires_grad_(False)
    for parameter in original.parameters():
        parameter.normal_(std=0.3)
    model = nn.ModuleDict({"experts": original})
    packed = lt.quantize_model(model, scheme="w4a16", group_size=32, activations="float").experts
    layout = layout_of(original)
    for number in range(EXPERTS):
        for member in layout.members:
            layout.part(original, number, member)[0].copy_(packed[number][member].weight)
    return packed, original


def routed(tokens=7):
    """No token reaches the last expert."""
    shares, numbers = torch.rand(tokens, EXPERTS - 1).topk(2)
    return torch.randn(tokens, WIDTH), numbers, shares


def arguments_for(name):
    x, numbers, shares = routed()
    if name != "Llama4TextExperts":
        return x, numbers, shares
    scores = torch.zeros(len(x), EXPERTS).scatter(1, numbers, shares)
    return (x.repeat(EXPERTS, 1) * scores.T.reshape(-1, 1),)


@pytest.mark.parametrize("name", CLASSES)
def test_results_and_gradients_are_the_originals(name):
    packed, original = both(name)
    assert isinstance(packed, lt.PackedExperts)
    assert not any(parameter.ndim == 3 for parameter in packed.parameters())
    arguments = [x.requires_grad_(x.is_floating_point()) for x in arguments_for(name)]
    inputs = [x for x in arguments if x.requires_grad]
    actual, expected = packed(*arguments), original(*arguments)
    assert error_of(actual, expected) < 1e-5
    gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (actual, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert error_of(ours, theirs) < 1e-4
    assert pickle.loads(pickle.dumps(packed))(*arguments).equal(actual)


@pytest.mark.parametrize("name", ["MixtralExperts", "Llama4TextExperts"])
def test_only_the_experts_that_tokens_reach_are_multiplied(name):
    (packed, _), arguments, rows = both(name), arguments_for(name), {}
    expected = packed(*arguments)
    for number in range(EXPERTS):
        packed[number].down_proj.register_forward_pre_hook(
            lambda _, inputs, number=number: rows.update({number: len(inputs[0])})
        )
    assert packed(*arguments).equal(expected)
    assert EXPERTS - 1 not in rows and sum(rows.values()) == 2 * 7


@pytest.mark.parametrize(
    "quantize",
    [
        lambda weight: lowcast.block_quant(weight, "int4", 32, symmetric=False),
        lambda weight: lowcast.mx_quant(weight, "float4_e2m1fn"),
    ],
    ids=["zero points", "format"],
)
def test_one_expert_may_have_another_kind_of_weight(quantize):
    (packed, original), arguments = both(), routed(40)
    packed[1]["down_proj"] = layer = lt.PackedLinear(quantize(original.down_proj[1]))
    original.down_proj[1] = layer.weight
    assert error_of(packed(*arguments), original(*arguments)) < 1e-5


def test_a_place_may_take_no_expert_and_a_batch_may_be_empty():
    (packed, original), (x, numbers, shares) = both("LongcatFlashExperts"), routed()
    numbers[::2, 1] = numbers[0, 0] = EXPERTS
    assert error_of(packed(x, numbers, shares), original(x, numbers, shares)) < 1e-5
    assert not packed(x[:1], numbers[:1], shares[:1]).any()
    assert packed(x[:0], numbers[:0], shares[:0]).shape == (0, WIDTH)


def test_it_follows_a_dtype_and_a_state():
    (packed, _), (other, _), (x, numbers, shares) = (
        both("ErgoExperts"),
        both("ErgoExperts"),
        routed(),
    )
    expected = packed(x, numbers, shares)
    other.load_state_dict(packed.state_dict())
    assert other(x, numbers, shares).equal(expected)
    narrow = copy.deepcopy(packed).bfloat16()(x.bfloat16(), numbers, shares)
    assert narrow.dtype == torch.bfloat16 and error_of(narrow, expected) < 0.05


@pytest.mark.parametrize("name", ["GptOssExperts", "Llama4TextExperts"])
def test_one_graph_serves_any_routing(name):
    packed, _ = both(name)
    torch.compiler.reset()
    compiled = torch.compile(packed, backend="eager", fullgraph=True)
    exported = torch.export.export(packed, arguments_for(name)).module()
    arguments = arguments_for(name)
    for traced in (compiled, exported):
        assert traced(*arguments).equal(packed(*arguments))


@pytest.mark.parametrize("family", ["Dbrx", "JetMoe"])
def test_layouts_that_no_checkpoint_holds_run_and_are_not_saved(family, tmp_path):
    attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}
    sizes = {
        "Dbrx": {
            "d_model": WIDTH,
            "n_heads": 2,
            "attn_config": attention,
            "ffn_config": {"ffn_hidden_size": 32},
        },
        "JetMoe": {
            "hidden_size": WIDTH,
            "intermediate_size": 32,
            "num_key_value_heads": 2,
            "kv_channels": 16,
        },
    }
    config = getattr(transformers, f"{family}Config")(
        vocab_size=96, num_hidden_layers=1, **sizes[family]
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # Large enough that a misplaced expert would show.
        nn.init.normal_(parameter, std=0.2)
    quantized = lt.quantize_model(model, scheme="w8a16")
    assert any(isinstance(module, lt.PackedExperts) for module in quantized.modules())
    actual, expected = output_of(quantized), output_of(model)
    # The median, since rounding sends a few tokens to another expert.
    assert 0 < ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03
    with pytest.raises(ValueError, match="no loader takes experts such as"):
        quantized.save_pretrained(tmp_path)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="Linear holds no known experts"):
        lt.PackedExperts(nn.Linear(2, 2), [])
    with pytest.raises(ValueError, match="needs 5 experts, each with gate_proj, up_proj, down"):
        lt.PackedExperts(both()[1], [{"up_proj": nn.Identity()}] * EXPERTS)
