"""The calibrated method: its sums, its solver's aim, and the rescaling of columns."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from checkpoint_files import read_tensors
from fitted_runs import narrow_tokens, write_narrow_text
from lowcast.checkpoint import dequantize, quantize
from lowcast.checkpoint._fitting import stages
from lowcast.checkpoint._fitting.sums import Sums
from lowcast.checkpoint._methods import calibrated
from lowcast.checkpoint._methods.column_factors import InputSizes, column_factors
from lowcast.checkpoint._methods.nearest import nearest
from lowcast.checkpoint._schemes import find_scheme
from lowcast.checkpoint._with_data import blocks
from text_models import save_model

FLOAT32 = np.dtype("float32")
INT4 = SimpleNamespace(
    scheme=find_scheme("w4a16", 32), dtype=FLOAT32, module="a layer", global_scale=None
)
OTHER_TOKENS = torch.from_numpy(narrow_tokens((8, 64), seed=1)).index_fill(1, torch.tensor(0), 1)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def correlated(seed, tokens, columns):
    mixing = normal(0, columns, columns) / np.arange(1, columns + 1, dtype=np.float32)[:, None]
    return normal(seed, tokens, columns) @ mixing


def fitted(weight, x, z, coupling=None):
    ones = np.ones(weight.shape[1], np.float32)
    inputs = calibrated.factor_inputs(INT4, z.T @ z, len(z), ones)
    cross = weight @ (x - z).T @ z
    return calibrated.calibrated(INT4, weight, ones, inputs, cross, coupling).dequantize()


def energy(values):
    return float(np.square(values).sum())


@pytest.mark.parametrize("aims_at_outputs", [False, True])
def test_the_sums_in_pieces_are_those_of_the_whole(aims_at_outputs):
    weight, x, shares = normal(1, 48, 500), normal(2, 90, 500), np.abs(normal(3, 90, 1))
    z = x + 0.1 * normal(4, 90, 500)
    layer = SimpleNamespace(shape=weight.shape, device="cpu", weight=torch.from_numpy(weight))
    sums, aim = (
        Sums([layer], aims_at_outputs=aims_at_outputs),
        x @ weight.T if aims_at_outputs else x,
    )
    for rows in (slice(50), slice(50, None)):
        sums.add(*(torch.tensor(each[rows]) for each in (z, aim, shares)))
    hessian, (cross,) = sums.take_totals()
    weighted = (z * shares).astype(float)
    assert energy(hessian - weighted.T @ weighted) < 1e-10 * energy(hessian)
    assert energy(cross - weight @ ((x - z) * shares).T @ weighted) < 1e-7 * energy(cross)


def test_a_layer_makes_up_for_the_errors_before_it():
    weight, distortion = normal(1, 32, 64), np.eye(64, dtype=np.float32) + 0.05 * normal(2, 64, 64)
    x, other = normal(3, 4096, 64), normal(4, 512, 64)
    aware, unaware = (fitted(weight, seen, x @ distortion) for seen in (x, x @ distortion))
    errors = [energy(other @ distortion @ each.T - other @ weight.T) for each in (aware, unaware)]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("tokens", [calibrated.LEAST_TOKENS, 256])
@pytest.mark.parametrize("inputs", [normal, correlated])
def test_few_tokens_are_no_worse_than_nearest_on_others(inputs, tokens):
    weight, x, other = normal(1, 64, 256), inputs(2, tokens, 256), inputs(3, 2048, 256)
    ours = fitted(weight, x, x * (1 + 0.05 * normal(4, tokens, 256)))
    plain = nearest(weight, INT4.scheme, FLOAT32).dequantize()
    assert energy(other @ (ours - weight).T) < energy(other @ (plain - weight).T)


def test_coupled_rows_make_up_for_each_other():
    weight, x, reader = normal(1, 256, 64), normal(2, 1024, 64), normal(3, 16, 256)
    alone, coupled = (fitted(weight, x, x, each) for each in (None, reader.T @ reader))
    assert energy(reader @ (coupled - weight)) < 0.6 * energy(reader @ (alone - weight))


def test_inputs_that_are_not_finite_are_named():
    with pytest.raises(ValueError, match="gives a layer inputs that are NaN or Inf"):
        fitted(normal(1, 32, 64), *2 * [np.full((64, 64), np.nan, np.float32)])


def test_no_factor_makes_a_huge_input_larger():
    weight, peaks = normal(1, 64, 8), np.float32([3e4, 1, 1, 1, 1, 1, 1, 1])
    weight[:, :2] *= 20
    factors = column_factors(INT4.scheme, [weight], InputSizes(np.ones(8), peaks))
    assert factors[0] == 1
    assert factors[1] < 0.5


@torch.no_grad()
def save_uneven(family, folder, **config):
    """With norms and biases that do something, and columns of many sizes."""
    model, generator = save_model(family, folder, **config), torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape[-1:], generator=generator)
        if weight.ndim == 1:
            weight += 0.1 * noise
        elif weight.ndim == 2 and "embed" not in name:
            weight *= (0.7 * noise).exp()
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def error_of(model, folder):
    dequantize(folder, folder.with_suffix(".float"), "float32")
    loaded = type(model).from_pretrained(folder.with_suffix(".float"))
    labels = {"labels": OTHER_TOKENS} if model.config.is_encoder_decoder else {}
    exact, near = (each(input_ids=OTHER_TOKENS, **labels) for each in (model, loaded))
    key = "logits" if "logits" in exact else "last_hidden_state"
    return ((exact[key] - near[key]).norm() / exact[key].norm()).item()


@pytest.fixture
def fit(tmp_path):
    def run(name, scheme="w4a16", **options):
        data = write_narrow_text(tmp_path / "text.txt", 800)
        options |= {"data": data, "tokens": 512, "length": 64, "loader": "lowcast"}
        return quantize(tmp_path / "source", tmp_path / name, scheme, **options)

    return run


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("llama", torch.float16),
        ("gemma3", torch.bfloat16),
        *(
            (name, torch.float32)
            for name in ("gemma3n", "gpt_neox", "opt", "qwen3_next", "bert", "t5")
        ),
    ],
)
def test_rescaling_leaves_the_float_model_as_it_was(tmp_path, fit, family, dtype):
    """In int8, a factor that nothing made up for would be many times the error of rounding."""
    model = save_uneven(family, tmp_path / "source", dtype=dtype).float()
    assert fit("fitted", "w8a8").fitting.is_rescaled
    quantize(tmp_path / "source", tmp_path / "plain", "w8a8", loader="lowcast")
    assert error_of(model, tmp_path / "fitted") < 2 * error_of(model, tmp_path / "plain")


def test_rescaling_helps_and_can_be_turned_off(tmp_path, fit):
    model = save_uneven("llama", tmp_path / "source", attention_bias=True, mlp_bias=True)
    reports = {name: fit(name, rescale=name == "on") for name in ("on", "off")}
    assert error_of(model, tmp_path / "on") < 0.9 * error_of(model, tmp_path / "off")
    source = read_tensors(tmp_path / "source")
    for name, report in reports.items():
        written = read_tensors(tmp_path / name)
        kept = [np.array_equal(written[each.name], source[each.name]) for each in report.kept]
        card = (tmp_path / name / "README.md").read_text()
        is_on = name == "on"
        assert (all(kept), "adapter (LoRA)" in card) == (not is_on, is_on)


def test_a_model_that_brings_an_adapter_is_not_rescaled(tmp_path, fit):
    save_model("llama", tmp_path / "source", num_hidden_layers=1)
    (tmp_path / "source/speech").mkdir()
    (tmp_path / "source/speech/adapter_config.json").write_text("{}")
    report = fit("out")
    assert "speech/adapter_config.json" in report.copied_files
    assert not report.fitting.is_rescaled


def test_a_branch_that_is_skipped_gives_what_it_would_have(tmp_path, fit, monkeypatch):
    save_uneven("gpt_neox", tmp_path / "source")
    skipping = fit("skipping").held_out.kl
    monkeypatch.setattr(stages, "_branch", lambda *_: None)
    assert fit("running").held_out.kl == pytest.approx(skipping, rel=0.3)
    first, second = (read_tensors(tmp_path / name) for name in ("skipping", "running"))
    # The next block is fitted to what the branches gave.
    name = "gpt_neox.layers.1.attention.query_key_value.weight_packed"
    assert (first[name] == second[name]).mean() > 0.5


def test_no_result_depends_on_the_budget(tmp_path, fit, monkeypatch):
    save_uneven("deepseek_v3", tmp_path / "source", num_hidden_layers=2)
    fit("roomy")
    monkeypatch.setattr(blocks, "STORE_BUDGET", 0)
    fit("tight")
    roomy, tight = (tmp_path / name / "model.safetensors" for name in ("roomy", "tight"))
    assert roomy.read_bytes() == tight.read_bytes()


def test_an_expert_gets_the_same_tokens_in_both_streams(tmp_path, fit, monkeypatch):
    save_model("qwen3_moe", tmp_path / "source", num_hidden_layers=2)
    similarities, add = [], Sums.add

    def note(sums, z, aim, weights):
        if sums.parts[0].layer.is_expert:
            similarities.append(torch.cosine_similarity(z, aim).min().item())
        add(sums, z, aim, weights)

    monkeypatch.setattr(Sums, "add", note)
    fit("out")
    # Another token's row would be far off, and a copy of the one stream's would be exact.
    assert 0.7 < min(similarities) <= max(similarities) < 0.99999
