"""What the user asks of `quantize`, checked before any file is read."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from lowcast._files import activation_scales
from lowcast._files.activation_scales import ActivationScales
from lowcast.checkpoint._arguments import AnyPath, choice, one_or_many
from lowcast.checkpoint._formats import FORMATS
from lowcast.checkpoint._formats.format import WritableFormat
from lowcast.checkpoint._schemes import STATIC_SCHEMES, Scheme, find_scheme

# lowcast reads every format, so no limit of another loader applies.
OWN_LOADER = "lowcast"
LOADERS = ("transformers", "vllm", "vllm-ascend", OWN_LOADER)
# The most tokens that weights are fitted on, unless the user says otherwise.
DEFAULT_TOKENS = 32_768
# The tokens in one input, for every command that reads data.
DEFAULT_LENGTH = 512


@dataclass(frozen=True)
class DataOptions:
    data: str
    field: str | None = None
    subset: str | None = None
    split: str | None = None
    tokens: int = DEFAULT_TOKENS
    length: int | None = None
    device: str = "cpu"
    rescale: bool = True


@dataclass(frozen=True)
class Options:
    scheme: Scheme
    format: str
    ignore: tuple[str, ...] = ()
    loader: str | None = None
    calibration_file: str = ""
    calibration: ActivationScales | None = None
    data: DataOptions | None = None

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
    data: DataOptions | None = None,
) -> Options:
    found = find_scheme(scheme, group_size)
    writer = FORMATS[choice("format", format, FORMATS)]
    if not writer.holds(found):
        raise ValueError(f"the format {writer.name} has {writer.held_schemes}, not {found.name}")
    if found.activations == "static" and calibration is None and data is None:
        raise ValueError(
            f"{found.name} needs --calibration, the file that `lowcast calibrate` writes, or --data"
        )
    if found.activations != "static" and calibration is not None:
        raise ValueError(f"a calibration file is for the scheme {STATIC_SCHEMES}, not {found.name}")
    if calibration is not None and data is not None:
        raise ValueError("--data finds the activation scales itself; leave out --calibration")
    if loader is not None:
        loader = choice("loader", loader, LOADERS)
        if loader not in (*writer.loaders, OWN_LOADER):
            raise ValueError(f"{loader} does not read the format {writer.name}")
    options = Options(found, writer.name, one_or_many(ignore), loader, data=data)
    if calibration is None:
        return options
    scales = activation_scales.read(calibration)
    return replace(options, calibration_file=os.fspath(calibration), calibration=scales)


def read_data_options(data: AnyPath | None, **settings: Any) -> DataOptions | None:
    """A setting that is None was not given."""
    given = {name: value for name, value in settings.items() if value is not None}
    if data is None:
        if given:
            option = next(iter(given)).replace("rescale", "no-rescale")
            raise ValueError(f"--{option} has no use without --data")
        return None
    for name in ("tokens", "length"):
        if name in given:
            if not isinstance(given[name], Integral) or given[name] < 1:
                raise ValueError(f"--{name} must be a positive whole number, not {given[name]!r}")
            given[name] = int(given[name])
    if "device" in given:
        given["device"] = str(given["device"]).lower()
    return DataOptions(os.fspath(data), **given)
