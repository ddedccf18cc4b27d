"""What quantize_model makes of calibration batches: smoothing and static scales."""

import pytest
import torch
from torch import nn

import lowcast
import lowcast.torch as lt
from quantized_models import error_of, mlp

pytestmark = [pytest.mark.filterwarnings("error:quantize_model"), pytest.mark.usefixtures("seeded")]


@pytest.mark.parametrize("method", ["ifmr", "minmax", "percentile"])
def test_static_scales_are_the_calibrators(method):
    model, batches = mlp(), [torch.randn(3000, 48) for _ in range(3)]
    quantized = lt.quantize_model(model, iter(batches), method=method)
    scale, offset = lowcast.Calibrator(method).update(torch.cat(batches)).result()
    assert (quantized[0].input_scale.item(), quantized[0].input_offset.item()) == (scale, offset)
    assert quantized[2].input_offset < -64  # GELU's outputs are nearly one-sided.


@pytest.mark.parametrize("method", ["pertoken", "ifmr"])
def test_smoothing_tames_outlier_channels(method):
    linear, x = nn.Linear(64, 64), torch.randn(600, 64)
    x[:, :2] *= 100
    x[:, 2] = 0
    linear.weight.data[:, :2] /= 100
    linear.weight.data[:, 3] = 0
    plain = lt.quantize_model(linear)
    smoothed = lt.quantize_model(linear, iter(x[:500].split(100)), method=method, smooth=True)
    exact = linear(x[500:])
    assert error_of(smoothed(x[500:]), exact) < 0.03 < 0.2 < error_of(plain(x[500:]), exact)


def test_a_layer_without_a_range_scales_per_token():
    model = mlp()
    model[1].spare = nn.Linear(3, 3)
    with pytest.warns(UserWarning, match=r"scale per token, .*: '0', '1.spare'$"):
        quantized = lt.quantize_model(model, [torch.zeros(5, 48)], method="ifmr", smooth=True)
    assert quantized[2].input_scale is not None
    x = torch.randn(5, 48)
    assert error_of(quantized[0](x), model[0](x)) < 0.02


def test_minute_inputs_get_a_static_scale_that_fits():
    linear, x = nn.Linear(48, 9, bias=False), 1e-9 * torch.randn(200, 48)
    layer = lt.quantize_model(linear, [x[:100]], method="IFMR")
    assert layer.input_scale < 1e-10
    assert error_of(layer(x[100:]), linear(x[100:])) < 0.03


@pytest.mark.parametrize("method", ["ifmr", "MinMax", "PERCENTILE"])
def test_a_layer_that_one_scale_would_ruin_scales_per_token_and_is_named(method):
    model = nn.Sequential(nn.Linear(48, 40), nn.Tanh(), nn.Linear(40, 9))
    seen, unseen = torch.randn(2, 4000, 48)
    seen[0, 0] = unseen[0, 0] = 3000
    with pytest.warns(UserWarning, match=r"1 of 2 layers scale per token, .* ruin .*: '0'$"):
        quantized = lt.quantize_model(model, [seen], method=method)
    assert quantized[0].input_scale is None and quantized[2].input_scale is not None
    assert error_of(quantized(unseen), model(unseen)) < 0.02


def test_a_percentile_that_was_asked_for_is_kept():
    layer = lt.quantize_model(
        nn.Linear(48, 9), [torch.randn(500, 48)], method="percentile", percentile=0.9
    )
    assert layer.input_scale.item() == pytest.approx(2 * 1.2816 / 255, rel=0.03)


def test_calibration_alone_smooths_and_scales_per_token():
    linear, x = nn.Linear(64, 64), torch.randn(600, 64)
    x[:, :2] *= 100
    linear.weight.data[:, :2] /= 100
    layer, exact = lt.quantize_model(linear, [x[:500]]), linear(x[500:])
    assert layer.input_scale is None
    assert 5 * error_of(layer(x[500:]), exact) < error_of(lt.quantize_model(linear)(x[500:]), exact)
    assert lt.quantize_model(linear, [x], smooth=True).input_scale is None
    assert (
        lt.quantize_model(linear, [x[:, 2:3].expand(-1, 64)], method="ifmr").smooth_scales is None
    )


@pytest.mark.parametrize("case", ["one row", "zeros", "silent channels", "uneven weights"])
def test_calibration_alone_makes_no_layer_worse(case):
    linear, seen, unseen = nn.Linear(64, 64), torch.randn(200, 64), torch.randn(500, 64)
    if case == "uneven weights":  # Smoothing would move their range into inputs that have none.
        linear.weight.data = linear.weight.sign() * torch.rand(64, 1)
        linear.weight.data[0, :2] *= 1000
        linear.weight.data[0, 2:] = 0
        linear.weight.data[0] /= 30
    seen = {
        "one row": seen[:1],
        "zeros": 0 * seen,
        "silent channels": seen * (torch.arange(64) > 7),
    }.get(case, seen)
    calibrated, plain = lt.quantize_model(linear, [seen]), lt.quantize_model(linear)
    exact = linear(unseen)
    assert error_of(calibrated(unseen), exact) < 1.05 * error_of(plain(unseen), exact)


@pytest.mark.parametrize("options", [{"smooth": False}, {"percentile": 0.999}])
def test_an_argument_that_only_static_scales_would_use_is_named(options):
    with pytest.warns(UserWarning, match="is not used, since .*method is not static"):
        assert lt.quantize_model(mlp(), [torch.randn(9, 48)], **options)[0].input_scale is None
