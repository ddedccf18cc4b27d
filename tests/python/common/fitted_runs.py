"""What the tests of `quantize --data` share."""

import numpy as np

from text_models import WORDS

# So few that every layer's inputs lie near a small subspace, and fitting gains much.
FEW_WORDS = 12


def write_narrow_text(path, tokens, seed=0):
    path.write_text(" ".join(WORDS[token] for token in narrow_tokens(tokens, seed)))
    return path


def narrow_tokens(shape, seed):
    return np.random.default_rng(seed).integers(4, 4 + FEW_WORDS, shape)
