"""A padded batch must calibrate as its sequences do alone."""

import pytest
import torch
import transformers
from torch import nn

import lowcast.torch as lt
from lowcast._torch_base.observe import observe_inputs

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
LENGTHS = (9, 4)
WIDTH = 12


class Routed(nn.Module):
    """Its layer sees only some of the tokens, as an expert does."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(32, 32)

    def forward(self, x):
        chosen = x[..., 0] > x[..., 1]
        return x.index_put((chosen,), self.expert(x[chosen]))


def opt():
    return transformers.OPTForCausalLM(transformers.OPTConfig(**TINY, ffn_dim=48))


def mixture_of_experts():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, intermediate_size=48))
    model.model.layers[0].mlp = Routed()
    return model


def gpt2():
    return transformers.GPT2Model(transformers.GPT2Config(**TINY, n_positions=WIDTH))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=99, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sequences(lengths=LENGTHS):
    return [torch.randint(2, 99, (1, length)) for length in lengths]


def padded(rows, side="right", value=0):
    gaps = [WIDTH - row.shape[1] for row in rows]
    sides = [(gap, 0) if side == "left" else (0, gap) for gap in gaps]
    return torch.cat(
        [nn.functional.pad(*each, value=value) for each in zip(rows, sides, strict=True)]
    )


def inputs_of(model, batches):
    layers = {
        name: x for name, x in model.named_modules() if hasattr(x, "bias") and x.weight.ndim == 2
    }
    seen = {name: [] for name in layers}
    observe_inputs(model, layers, batches, lambda name, rows: seen[name].append(rows))
    return {name: torch.cat(parts) for name, parts in seen.items()}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("make", [opt, mixture_of_experts, gpt2])
def test_a_language_model_sees_no_padding(make, side):
    model, rows = make(), sequences()
    tokens = padded(rows, side)
    expected = inputs_of(model, rows)
    for mask in (tokens.sign(), tokens.bool(), tokens.sign().float()):
        batch = transformers.BatchEncoding({"input_ids": tokens, "attention_mask": mask})
        torch.testing.assert_close(inputs_of(model, [batch]), expected)


def test_the_scales_are_those_without_padding():
    model, rows = opt(), sequences()
    tokens = padded(rows)
    options = {"method": "percentile", "percentile": 0.9, "smooth": True}
    without = lt.quantize_model(model, rows, **options).state_dict()
    assert any(name.endswith("fc1.input_scale") for name in without)
    with_labels = {"input_ids": tokens, "attention_mask": tokens.sign(), "labels": tokens}
    for batch in (with_labels, (tokens, tokens.sign())):
        actual = lt.quantize_model(model, [batch], **options).state_dict()
        torch.testing.assert_close(actual, without, rtol=0, atol=0)


@pytest.mark.parametrize("target", ["labels", "decoder_input_ids"])
def test_neither_half_of_an_encoder_decoder_sees_padding(target):
    model, sources, targets = t5(), sequences(), sequences((3, 7))
    alone = [{"input_ids": x, target: y} for x, y in zip(sources, targets, strict=True)]
    batch = {"input_ids": padded(sources), "attention_mask": padded(sources).sign()}
    if target == "labels":
        batch[target] = padded(targets, value=-100)
    else:
        batch |= {target: padded(targets), "decoder_attention_mask": padded(targets).sign()}
    torch.testing.assert_close(inputs_of(model, [batch]), inputs_of(model, alone))


def test_any_other_model_gets_the_batch_whole_and_its_padding_is_left_out():
    class Flat(nn.Module):
        def __init__(self):
            super().__init__()
            self.whole, self.flat = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x, attention_mask):
            return self.whole(x), self.flat(x.view(2 * WIDTH, 4))

    x, mask = torch.randn(2, WIDTH, 4), padded(sequences()).bool()
    torch.testing.assert_close(inputs_of(Flat(), [(x, mask)]), {"whole": x[mask], "flat": x[mask]})
