"""Fixtures for the tests of quantized models."""

import pytest
import torch

import lowcast.torch as lt

MODES = {
    "pertoken": {},
    "smoothed": {"method": "pertoken", "smooth": True},
    "static": {"method": "ifmr"},
    "static-symmetric": {"method": "minmax", "with_offset": False},
    "static-smoothed": {"method": "percentile", "smooth": 0.6},
}


@pytest.fixture
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=MODES)
def quantize(request):
    """Makes W8A8 layers in each of the ways that there are, from a model and a batch."""
    options = MODES[request.param]
    return lambda model, batch, **more: lt.quantize_model(
        model, [batch] if options else None, **options, **more
    )
