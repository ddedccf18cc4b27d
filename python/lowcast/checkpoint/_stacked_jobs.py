"""The jobs of a format that stores all of a layer's experts in the same few tensors."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from lowcast._files.safetensors import Spec
from lowcast.checkpoint import _experts
from lowcast.checkpoint._jobs import Copy, Job, Piece, Quantize
from lowcast.checkpoint._source import Source
from lowcast.checkpoint._streamed import JoinedStack


def with_stacked_experts(source: Source, jobs: Sequence[Job]) -> list[Job]:
    """In place of the jobs of each expert's tensors, one for each stack."""
    own = {job.tensor.name: job for job in jobs}
    others, stacks = _experts.gather(source, [job.tensor for job in jobs])
    result = [own[tensor.name] for tensor in others]
    for stack in stacks:
        members = [[own[part.name] for part in parts] for parts in stack.parts]
        first = members[0][0]
        if first.quantizing:
            result.append(_QuantizeStack(stack.name, [_quantizing(row) for row in members]))
        else:
            result.append(Copy(stack.joined, first.outputs()[first.tensor.name].dtype))
    return result


def _quantizing(jobs: Sequence[Job]) -> list[Quantize]:
    return [each for job in jobs for each in job.quantizing]


class _QuantizeStack(Job):
    """Each expert is one layer, or several whose rows alternate."""

    __slots__ = ("_experts",)

    def __init__(self, name: str, experts: Sequence[Sequence[Quantize]]) -> None:
        weights = [[job.tensor for job in jobs] for jobs in experts]
        super().__init__(JoinedStack(name, weights, 0, interleaved=False))
        self._experts = experts

    @property
    def quantizing(self) -> Sequence[Quantize]:
        return [job for jobs in self._experts for job in jobs]

    @property
    def piece_rows(self) -> int:
        """Of one layer, since a piece holds the floats of only one at a time."""
        return self._experts[0][0].piece_rows

    def spans(self) -> Iterator[tuple[int, int]]:
        height, sides = self.tensor.shape[1], len(self._experts[0])
        for first in range(0, self.tensor.rows, height):
            for start, stop in self._experts[0][0].spans():
                yield first + sides * start, first + sides * stop

    def outputs(self) -> dict[str, Spec]:
        specs = self._experts[0][0].outputs().items()
        return {
            self._stacked(name): Spec(spec.dtype, (*self.tensor.shape[:2], *spec.shape[1:]))
            for name, spec in specs
        }

    def run(self, start: int, stop: int) -> Piece:
        expert, row = divmod(start, self.tensor.shape[1])
        jobs = self._experts[expert]
        first, count = row // len(jobs), (stop - start) // len(jobs)
        pieces = [job.run(first, first + count) for job in jobs]
        parts = {}
        for name, spec in self.outputs().items():
            sides = [
                elements.reshape(count, -1)
                for piece in pieces
                for own, (_, elements) in piece.parts.items()
                if self._stacked(own) == name
            ]
            parts[name] = start * math.prod(spec.shape[2:]), np.stack(sides, axis=1)
        return Piece(parts, {key: sums for piece in pieces for key, sums in piece.errors.items()})

    def _stacked(self, name: str) -> str:
        """From `experts.3.up_proj.blocks` to `experts.gate_up_proj_blocks`."""
        return f"{self.tensor.name}_{name.rpartition('.')[2]}"
