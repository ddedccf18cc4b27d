"""The ways to choose a weight's codes and scales, a file for each. None knows a file layout."""

from collections.abc import Callable

import lowcast
from lowcast.checkpoint._methods.nearest import nearest
from lowcast.checkpoint._schemes import Scheme
from lowcast.checkpoint._streamed import Array, DType

# From whole blocks of rows to codes, with scales that are exact in the given type, since loaders
# cast them to it.
Method = Callable[[Array, Scheme, DType], lowcast.QuantizedTensor]

METHODS: dict[str, Method] = {"nearest": nearest}
