"""The memory and the disk that a fit takes at its peak, from the shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowcast.checkpoint._fitting.gathering import SUMS_BUDGET
from lowcast.checkpoint._forward.layer import BlockLayer
from lowcast.checkpoint._forward.weights import EXPERT_BUDGET

# The two streams' activations stay in memory up to this, and the rest go to disk.
STORE_BUDGET = 128 << 20

_FLOAT = 4
# Python with torch and transformers, the tokenizer, and the pieces of the logits.
_BASE = 600 << 20
# What one layer's solver holds at once: K x K matrices, and N x K ones.
_SQUARES, _WEIGHT_COPIES = 2, 3
# A batch's activations at the widest layer, in both streams and between them.
_BATCH_COPIES = 8


@dataclass(frozen=True)
class Workload:
    blocks: Sequence[Sequence[BlockLayer]]
    hidden_size: int
    tokens: int
    batch_tokens: int
    output_bytes: int
    # Those of the output that are codes and scales.
    quantized_bytes: int

    @property
    def memory_bytes(self) -> int:
        largest = max(map(self._block_bytes, self.blocks))
        return _BASE + min(self._streams_bytes, STORE_BUDGET) + largest

    @property
    def disk_bytes(self) -> int:
        """The fitted codes stay to the end. The streams are gone before the output is written."""
        spilled = max(self._streams_bytes - STORE_BUDGET, 0)
        saved = min(len(self.blocks) - 1, 2) * self._streams_bytes
        return self.quantized_bytes + max(spilled + saved, self.output_bytes)

    @property
    def _streams_bytes(self) -> int:
        return 2 * self.tokens * self.hidden_size * _FLOAT

    def _block_bytes(self, layers: Sequence[BlockLayer]) -> int:
        dense = [layer.shape for layer in layers if not layer.is_expert]
        experts = [layer.shape for layer in layers if layer.is_expert]
        shapes = dense + experts
        # A dense layer is held as the source has it and as it is quantized.
        weights = 2 * _FLOAT * sum(n * k for n, k in dense)
        weights += min(_FLOAT * sum(n * k for n, k in experts), EXPERT_BUDGET)
        codes = self.quantized_bytes // len(self.blocks)
        sums = min(_FLOAT * sum(k * k for _, k in experts), SUMS_BUDGET)
        solver = max((_SQUARES * k * k + _WEIGHT_COPIES * n * k for n, k in shapes), default=0)
        batch = _BATCH_COPIES * self.batch_tokens * max(map(max, shapes), default=0)
        return weights + codes + sums + _FLOAT * (solver + batch)
