"""The layouts of quantized checkpoints, a file for each. None knows how codes are chosen."""

from lowcast.checkpoint._formats import compressed_tensors, fp8, modelslim
from lowcast.checkpoint._formats.format import WritableFormat

READABLE = (compressed_tensors.CompressedTensors(), modelslim.ModelSlim(), fp8.Fp8())

# Those that can be written too.
FORMATS = {format.name: format for format in READABLE if isinstance(format, WritableFormat)}
DEFAULT_FORMAT = next(iter(FORMATS))

SHARD_STEMS = tuple(dict.fromkeys(format.shard_stem for format in READABLE))
SETTINGS_FILES = {format.settings_file: format for format in READABLE if format.settings_file}
