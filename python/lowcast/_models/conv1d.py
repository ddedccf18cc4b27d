"""GPT-2's Conv1D: a Linear layer whose weight is `[in, out]`, in memory and in files."""

import re
from collections.abc import Sequence

# Other models use the same names for Linear layers.
WEIGHT_NAMES = re.compile(r"(^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$")


def is_conv1d(module: object) -> bool:
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def reveals_conv1d(name: str, shape: Sequence[int]) -> bool:
    """Whether this tensor shows that its model stores `WEIGHT_NAMES` transposed."""
    # c_attn makes q, k and v at once, so it has more outputs than inputs.
    return name.endswith("c_attn.weight") and len(shape) == 2 and shape[0] < shape[1]
