"""The layouts of quantized checkpoints, a file for each. None knows how codes are chosen."""

from lowcast.checkpoint._formats import (
    awq,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    modelopt,
    modelslim,
)
from lowcast.checkpoint._formats.format import WritableFormat

READABLE = (
    compressed_tensors.CompressedTensors(),
    modelslim.ModelSlim(),
    fp8.Fp8(),
    gpt_oss.GptOss(),
    gptq.Gptq(),
    awq.Awq(),
    modelopt.ModelOpt(),
)

# Those that can be written too.
FORMATS = {format.name: format for format in READABLE if isinstance(format, WritableFormat)}
DEFAULT_FORMAT = next(iter(FORMATS))

SHARD_STEMS = tuple(dict.fromkeys(format.shard_stem for format in READABLE))
SETTINGS_FILES = {format.settings_file: format for format in READABLE if format.settings_file}
