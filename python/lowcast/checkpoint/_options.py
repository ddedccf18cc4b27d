"""What the user asks of `quantize`, checked before any file is read."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from lowcast._files import activation_scales
from lowcast._files.activation_scales import ActivationScales
from lowcast.checkpoint._formats import compressed_tensors, modelslim
from lowcast.checkpoint._schemes import Scheme, find_scheme

FORMATS = (compressed_tensors.NAME, modelslim.NAME)
LOADERS = ("transformers", "vllm", "vllm-ascend", "lowcast")


@dataclass(frozen=True)
class Options:
    scheme: Scheme
    format: str = compressed_tensors.NAME
    ignore: tuple[str, ...] = ()
    loader: str | None = None
    calibration_file: str = ""
    calibration: ActivationScales | None = None


def read_options(
    scheme: str,
    format: str,
    group_size: int | None,
    ignore: str | Iterable[str],
    loader: str | None,
    calibration: str | os.PathLike[str] | None,
) -> Options:
    scheme, format = scheme.lower(), format.lower()
    found = find_scheme(scheme, group_size)
    if format not in FORMATS:
        raise ValueError(f"there is no format {format!r}; choose from {', '.join(FORMATS)}")
    if format == modelslim.NAME and scheme not in modelslim.LABELS:
        raise ValueError(f"the format {format} has {' and '.join(modelslim.LABELS)}, not {scheme}")
    if found.activations == "static" and calibration is None:
        raise ValueError(f"{scheme} needs --calibration: the file that `lowcast calibrate` writes")
    if found.activations != "static" and calibration is not None:
        raise ValueError(f"a calibration file is for the scheme w8a8-static, not {scheme}")
    patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore)
    options = Options(found, format, patterns, loader)
    if calibration is None:
        return options
    scales = activation_scales.read(calibration)
    return replace(options, calibration_file=os.fspath(calibration), calibration=scales)
