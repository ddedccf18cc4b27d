"""Adapters are trained on top of frozen quantized layers."""

import pytest
import torch
from torch import nn

import lowcast.torch as lt
from quantized_models import TOKENS, error_of, output_of, tiny


class Adapted(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.down = nn.Linear(layer.in_features, 4, bias=False)
        self.up = nn.Linear(4, layer.out_features, bias=False)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


def adapted(model):
    """Its one adapter comes first, so its gradient passes through all the other layers."""
    torch.manual_seed(1)
    attention = model.requires_grad_(False).model.layers[0].self_attn
    attention.v_proj = Adapted(attention.v_proj)
    return model, attention.v_proj.up.weight


def losses_of(model, steps=8):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=0.01)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"calibration": [TOKENS], "method": "minmax", "exclude": "layers.0"}),
        ("llama", {"scheme": "w8a16", "embeddings": "int8"}),
        ("gpt_oss", {"scheme": "w8a16"}),
    ],
)
def test_an_adapter_gets_the_float_models_gradient_and_learns(family, options):
    (exact, theirs), (model, ours) = map(
        adapted, (tiny(family), lt.quantize_model(tiny(family), **options))
    )
    for each in (exact, model):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert error_of(ours.grad, theirs.grad) < 0.3
    first, *_, last = losses_of(model)
    assert last < first - 0.005


def test_layers_with_no_scheme_count_as_linear_and_keep_their_values_in_init_weights():
    """Libraries of adapters wrap nothing else."""
    model = lt.quantize_model(tiny("llama"))
    layer = model.model.layers[0].mlp.up_proj
    expected = layer.weight.clone()
    assert isinstance(layer, lt.W8A8Linear) and isinstance(layer, nn.Linear)
    model.init_weights()
    assert layer.weight.equal(expected)


@pytest.mark.parametrize("scheme", [None, "w4a16", "w8a8-static"])
def test_pefts_lora_trains_and_its_adapter_loads_again(scheme, tmp_path):
    peft = pytest.importorskip("peft", reason="it is not among the tests' requirements")

    def base():
        calibration = [TOKENS] if scheme == "w8a8-static" else None
        return lt.quantize_model(tiny("llama"), calibration, scheme=scheme, embeddings="int8")

    model = peft.get_peft_model(base(), peft.LoraConfig(target_modules="all-linear"))
    first, *_, last = losses_of(model)
    assert last < first - 0.1
    model.save_pretrained(tmp_path)
    assert output_of(peft.PeftModel.from_pretrained(base(), tmp_path)).equal(output_of(model))
    with pytest.raises(RuntimeError, match="cannot be changed"):
        model.merge_and_unload()
