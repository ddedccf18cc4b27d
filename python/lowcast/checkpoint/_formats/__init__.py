"""The layouts of quantized checkpoints, a file for each. None knows how codes are chosen."""

from lowcast.checkpoint._formats.compressed_tensors import CompressedTensors
from lowcast.checkpoint._formats.modelslim import ModelSlim

# Those that can be written. The first is the default.
FORMATS = {format.name: format for format in (CompressedTensors(), ModelSlim())}
