"""Reads a checkpoint's tensors into torch, a piece at a time."""

import numpy as np
import torch
from torch import Tensor

from lowcast.checkpoint._streamed import StreamedTensor

# Rows that lie this near to each other are read in one go.
_GAP_ELEMENTS = 1 << 13


def read_rows(stored: StreamedTensor, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    # torch's own memory has one alignment, on which the last bits of a product may depend.
    result = torch.empty(stop - start, stored.columns, dtype=dtype)
    step = max(stored.piece_elements // max(stored.columns, 1), 1)
    for first in range(start, stop, step):
        last = min(first + step, stop)
        piece = np.ascontiguousarray(stored.read(first, last, stored.dtype))
        values = torch.from_numpy(piece.view(np.uint8)).view(getattr(torch, stored.dtype.name))
        result[first - start : last - start] = values
    return result


def read_whole(stored: StreamedTensor, dtype: torch.dtype) -> Tensor:
    return read_rows(stored, 0, stored.rows, dtype).view(stored.shape)


def gather_rows(stored: StreamedTensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """`matrix[rows]`, for a matrix that is too large to be read whole."""
    wanted, places = np.unique(rows.cpu().numpy().ravel(), return_inverse=True)
    if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < stored.rows:
        row = wanted[0] if wanted[0] < 0 else wanted[-1]
        raise stored.refusal(f"has {stored.rows:,} rows, and the text needs row {row:,}")
    found = torch.empty(len(wanted), stored.columns, dtype=dtype)
    is_far = np.diff(wanted) * stored.columns > _GAP_ELEMENTS
    done = 0
    for run in np.split(wanted, np.flatnonzero(is_far) + 1) if len(wanted) else ():
        first = int(run[0])
        band = read_rows(stored, first, int(run[-1]) + 1, dtype)
        found[done : done + len(run)] = band[torch.from_numpy(run - first)]
        done += len(run)
    return found[torch.from_numpy(places)].view(*rows.shape, stored.columns)
