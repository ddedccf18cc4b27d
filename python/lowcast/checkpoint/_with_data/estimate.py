"""The memory and the disk that a fit takes at its peak, from the shapes alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowcast.checkpoint._forward.layer import BlockLayer
from lowcast.checkpoint._forward.model import BlockModel
from lowcast.checkpoint._forward.weights import EXPERT_BUDGET
from lowcast.checkpoint._forward.windows import batches
from lowcast.checkpoint._report import Report
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import Array
from lowcast.checkpoint._with_data.split import Split, count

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
# Autograd keeps about this many copies of each layer's input and output.
_TRACED_COPIES = 2
_EXPERT_LAYERS = 3
# The logits, the signals that are sent back from them, and a full store.
_TRACED_BYTES = 320 << 20
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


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
    # The most that go through the whole model at once, for `--size`.
    traced_tokens: int = 0

    @property
    def memory_bytes(self) -> int:
        largest = max(map(self._block_bytes, self.blocks))
        fitting = min(self._activation_bytes, STORE_BUDGET) + largest
        return _BASE + max(fitting, _TRACED_BYTES if self.traced_tokens else 0)

    @property
    def disk_bytes(self) -> int:
        """The fitted codes stay to the end. The streams are gone before the output is written."""
        spilled = max(self._activation_bytes - STORE_BUDGET, 0)
        saved = min(len(self.blocks) - 1, 2) * 2 * _FLOAT * self.tokens * self.hidden_size
        traced = _FLOAT * self.traced_tokens * sum(map(self._traced_width, self.blocks))
        return max(self.quantized_bytes + max(spilled + saved, self.output_bytes), traced)

    def _traced_width(self, layers: Sequence[BlockLayer]) -> int:
        """The numbers that autograd keeps of one token in a block."""
        dense = sum(sum(layer.shape) for layer in layers if not layer.is_expert)
        expert = max((sum(layer.shape) for layer in layers if layer.is_expert), default=0)
        widths = dense + _EXPERT_LAYERS * self.experts_per_token * expert + self.scores_per_token
        return _TRACED_COPIES * widths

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


def workload_of(
    model: BlockModel, source: Source, report: Report, text: Split, traced: Sequence[Array]
) -> Workload:
    """`traced` are the batches that go through the whole model."""
    layers = model.layers
    return Workload(
        blocks=[
            [layers[name] for name in model.layer_names(index)]
            for index in range(model.block_count)
        ],
        hidden_size=model.hidden_size,
        tokens=count(text.fitted),
        experts_per_token=source.setting(*_EXPERTS_PER_TOKEN) or 1,
        scores_per_token=model.heads_with_scores * max(map(len, text.fitted)),
        batch_tokens=max(batch.size for batch in batches(text.fitted)),
        output_bytes=report.output_bytes,
        quantized_bytes=report.output_bytes - sum(kept.bytes for kept in report.kept),
        traced_tokens=max((batch.size for batch in traced), default=0),
    )
