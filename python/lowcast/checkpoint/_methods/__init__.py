"""The ways to choose a weight's codes and scales, a file for each. None knows a file layout."""

from collections.abc import Callable

import lowcast
from lowcast.checkpoint._layers import PlannedLayer
from lowcast.checkpoint._streamed import Array

# From whole blocks of a layer's rows, and the number of the first, to their codes. The scales are
# exact in the layer's type, since loaders cast them to it.
Method = Callable[[PlannedLayer, int, Array], lowcast.QuantizedTensor]
