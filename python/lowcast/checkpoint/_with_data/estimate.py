"""The memory and the disk that a fit takes at its peak, from the shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowcast.checkpoint._forward.layer import BlockLayer
from lowcast.checkpoint._forward.weights import EXPERT_BUDGET

# Activations stay in memory up to this, and the rest go to disk.
STORE_BUDGET = 96 << 20

_FLOAT = 4
# Python with torch and transformers, the tokenizer, and the pieces of the logits.
_BASE = 850 << 20
# What one layer's solver holds at once: K x K matrices, and N x K ones.
_SQUARES, _WEIGHT_COPIES = 2, 3
# Hidden states of each token: the two streams, and what a block's stages aim at.
_STATES = 6
# A batch's activations at the widest layer, in both streams and between them.
_BATCH_COPIES = 8
# Of an attention's scores, on the way forward and back.
_SCORE_COPIES = 4


@dataclass(frozen=True)
class Workload:
    blocks: Sequence[Sequence[BlockLayer]]
    hidden_size: int
    tokens: int
    experts_per_token: int
    scores_per_token: int
    batch_tokens: int
    output_bytes: int
    # Those of the output that are codes and scales.
    quantized_bytes: int

    @property
    def memory_bytes(self) -> int:
        largest = max(map(self._block_bytes, self.blocks))
        return _BASE + min(self._activation_bytes, STORE_BUDGET) + largest

    @property
    def disk_bytes(self) -> int:
        """The fitted codes stay to the end. The streams are gone before the output is written."""
        spilled = max(self._activation_bytes - STORE_BUDGET, 0)
        saved = min(len(self.blocks) - 1, 2) * 2 * _FLOAT * self.tokens * self.hidden_size
        return self.quantized_bytes + max(spilled + saved, self.output_bytes)

    @property
    def _activation_bytes(self) -> int:
        dense = (layer for layers in self.blocks for layer in layers if not layer.is_expert)
        widest = max((layer.shape[1] for layer in dense), default=0)
        # Each token's input to each of its experts, in both streams.
        experts = (layer for layers in self.blocks for layer in layers if layer.is_expert)
        routed = 2 * self.experts_per_token * max((layer.shape[1] for layer in experts), default=0)
        states = max(_STATES * self.hidden_size, 4 * self.hidden_size + widest)
        return _FLOAT * self.tokens * (states + routed)

    def _block_bytes(self, layers: Sequence[BlockLayer]) -> int:
        dense = [layer.shape for layer in layers if not layer.is_expert]
        experts = [layer.shape for layer in layers if layer.is_expert]
        shapes = dense + experts
        weights = _FLOAT * sum(n * k for n, k in dense)
        sums = _FLOAT * max((k * k for _, k in shapes), default=0)
        batch = _FLOAT * _BATCH_COPIES * self.batch_tokens * max(map(max, shapes), default=0)
        batch += _FLOAT * _SCORE_COPIES * self.batch_tokens * self.scores_per_token
        solver = max((_SQUARES * k * k + _WEIGHT_COPIES * n * k for n, k in shapes), default=0)
        of_experts = min(_FLOAT * sum(n * k for n, k in experts), EXPERT_BUDGET)
        codes = self.quantized_bytes // len(self.blocks)
        return codes + of_experts + max(weights + sums + batch, _FLOAT * solver)
