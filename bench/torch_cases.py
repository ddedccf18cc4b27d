"""Operators through lowcast.torch, beside the same through NumPy. Both allocate their outputs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import lowcast
import lowcast.torch
from data import MEMORY_SHAPE, activations, as_tensor, check_same_bytes, label
from limit import Limits
from timing import Contender, Result, race

_E4M3 = "float8_e4m3fn"
_ARGUMENTS = {
    "cast": (_E4M3,),
    "quantize": ("int8", 0.03, 3),
    "dynamic_quant": (),
    "quant_max": (64, _E4M3),
    "block_quant": (_E4M3,),
    "mx_quant": (_E4M3,),
}


def through_torch(_: Limits) -> Iterator[Result]:
    x = activations(MEMORY_SHAPE, "float32")
    for name, arguments in _ARGUMENTS.items():
        ours = partial(getattr(lowcast.torch, name), as_tensor(x), *arguments)
        theirs = partial(getattr(lowcast, name), x, *arguments)
        yield _race(f"{name}, {label(x)}", ours, theirs)

    q = lowcast.quantize(x, "int8", 0.03, 3)
    ours = partial(lowcast.torch.dequantize, as_tensor(q.codes), "int8", 0.03, 3)
    yield _race(f"dequantize, {label(x)}", ours, q.dequantize)

    row = x[:1]
    ours = partial(lowcast.torch.dynamic_quant, as_tensor(row))
    yield _race(f"dynamic_quant, {label(row)}", ours, partial(lowcast.dynamic_quant, row))


def _race(work: str, ours: Contender, theirs: Contender) -> Result:
    check_same_bytes(_first_array(theirs()), _first_array(ours()))
    return race(f"lowcast.torch.{work}", ours, "lowcast on NumPy", theirs)


def _first_array(result: Any) -> Any:
    if isinstance(result, lowcast.QuantizedTensor):
        return result.codes
    return result[0] if isinstance(result, tuple) else result
