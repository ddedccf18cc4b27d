"""What the user asks of `quantize`, checked before any file is read."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace

from lowcast._files import activation_scales
from lowcast._files.activation_scales import ActivationScales
from lowcast.checkpoint._arguments import AnyPath, choice, one_or_many
from lowcast.checkpoint._formats import FORMATS
from lowcast.checkpoint._formats.format import WritableFormat
from lowcast.checkpoint._schemes import STATIC_SCHEMES, Scheme, find_scheme

# lowcast reads every format, so no limit of another loader applies.
OWN_LOADER = "lowcast"
LOADERS = ("transformers", "vllm", "vllm-ascend", OWN_LOADER)


@dataclass(frozen=True)
class Options:
    scheme: Scheme
    format: str
    ignore: tuple[str, ...] = ()
    loader: str | None = None
    calibration_file: str = ""
    calibration: ActivationScales | None = None
    method: str = "nearest"

    @property
    def writer(self) -> WritableFormat:
        return FORMATS[self.format]

    @property
    def loaders_that_count(self) -> tuple[str, ...]:
        return (self.loader,) if self.loader else self.writer.default_loaders


def read_options(
    scheme: str,
    format: str,
    group_size: int | None,
    ignore: str | Iterable[str],
    loader: str | None,
    calibration: AnyPath | None,
) -> Options:
    found = find_scheme(scheme, group_size)
    writer = FORMATS[choice("format", format, FORMATS)]
    if not writer.holds(found):
        raise ValueError(f"the format {writer.name} has {writer.held_schemes}, not {found.name}")
    if found.activations == "static" and calibration is None:
        raise ValueError(
            f"{found.name} needs --calibration: the file that `lowcast calibrate` writes"
        )
    if found.activations != "static" and calibration is not None:
        raise ValueError(f"a calibration file is for the scheme {STATIC_SCHEMES}, not {found.name}")
    if loader is not None:
        loader = choice("loader", loader, LOADERS)
        if loader not in (*writer.loaders, OWN_LOADER):
            raise ValueError(f"{loader} does not read the format {writer.name}")
    options = Options(found, writer.name, one_or_many(ignore), loader)
    if calibration is None:
        return options
    scales = activation_scales.read(calibration)
    return replace(options, calibration_file=os.fspath(calibration), calibration=scales)
