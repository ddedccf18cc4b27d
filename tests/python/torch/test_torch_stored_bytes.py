"""A saved ``torch.export`` program holds packed bytes, so every release must read each layout.

The file was written once, by the release that had layout 1. For each kind of weight it has the
bytes, and the values of the tensor that was packed.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import lowcast.torch as lt

with np.load(Path(__file__).parents[1] / "stored/packed-bytes-1.npz") as file:
    STORED = {name: torch.from_numpy(array) for name, array in file.items()}
KINDS = [name.removesuffix(": bytes") for name in STORED if name.endswith(": bytes")]


def test_the_file_has_every_format():
    formats = {lt.PackedWeight.from_data(STORED[f"{kind}: bytes"]).format for kind in KINDS}
    assert formats == {"int8", "int4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"}


@pytest.mark.parametrize("kind", KINDS)
def test_layout_1_gives_its_values_through_the_operators_of_a_program(kind):
    packed, values = STORED[f"{kind}: bytes"], STORED[f"{kind}: values"]
    (rows, columns), ops = values.shape, torch.ops.lowcast
    assert ops.weight_rows(packed, columns, torch.arange(rows), torch.float32).equal(values)
    assert np.array_equal(lt.PackedWeight.from_data(packed).unpack().dequantize(), values)
    for mode in (None, "int8", "int8-blocks"):  # No mode rounds this x.
        product = ops.linear(127 * torch.eye(columns), packed, rows, None, mode)
        torch.testing.assert_close(product, 127 * values.T, rtol=1e-5, atol=1e-4)
