"""A checkpoint's tensors, and parts and stacks of them, read a few rows at a time.

Whatever its rank, a tensor is read as a matrix whose rows run along its last axis.
"""

from lowcast.checkpoint._streamed.decoded import DecodedTensor
from lowcast.checkpoint._streamed.row_major import RowMajorTensor
from lowcast.checkpoint._streamed.stacks import JoinedStack, PartOfRow, PartOfStack, TransposedStack
from lowcast.checkpoint._streamed.tensors import (
    FLOAT32,
    FLOAT_DTYPES,
    MAX_COLUMNS,
    MODEL_DTYPES,
    Array,
    ChangedTensor,
    Coding,
    DType,
    PlainTensor,
    StreamedTensor,
    SubByteTensor,
)

__all__ = [
    "FLOAT32",
    "FLOAT_DTYPES",
    "MAX_COLUMNS",
    "MODEL_DTYPES",
    "Array",
    "ChangedTensor",
    "Coding",
    "DType",
    "DecodedTensor",
    "JoinedStack",
    "PartOfRow",
    "PartOfStack",
    "PlainTensor",
    "RowMajorTensor",
    "StreamedTensor",
    "SubByteTensor",
    "TransposedStack",
]
