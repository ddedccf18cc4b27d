"""What the user asks of `quantize`, checked before any file is read."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from lowcast._files import activation_scales
from lowcast._files.activation_scales import ActivationScales
from lowcast.checkpoint._activations import InputRounding
from lowcast.checkpoint._arguments import AnyPath, choice, one_or_many
from lowcast.checkpoint._formats import DEFAULT_FORMAT, FORMATS
from lowcast.checkpoint._formats.format import WritableFormat
from lowcast.checkpoint._layer_rules import LayerRule, LayersLike, read_rules
from lowcast.checkpoint._schemes import STATIC_SCHEMES, Scheme, find_schemes
from lowcast.checkpoint._sizes import read_size

# lowcast reads every format, so no limit of another loader applies.
OWN_LOADER = "lowcast"
LOADERS = ("transformers", "vllm", "vllm-ascend", OWN_LOADER)
KV_CACHES = ("fp8",)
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
    # For the layers that neither `assigned` nor `layers` names.
    scheme: Scheme
    format: str
    ignore: tuple[str, ...] = ()
    loader: str | None = None
    calibration_file: str = ""
    calibration: ActivationScales | None = None
    data: DataOptions | None = None
    # The first that matches a module gives its scheme.
    layers: tuple[LayerRule, ...] = ()
    # By module, ahead of the rules. These schemes are taken as they are.
    assigned: Mapping[str, Scheme] | None = None
    # If not, a family that has a layout of its own may get that.
    is_format_named: bool = True
    # The model is in memory and of no known family, so its names say nothing of a layer's role.
    takes_every_matrix: bool = False
    # The most bytes that the files of the weights may take.
    size: int | None = None
    kv_cache: str | None = None
    # If not, a source that is quantized already has the say.
    is_group_size_named: bool = True
    is_symmetry_named: bool = True
    # What such a source has in float stays so, unless a rule names it.
    keeps_source_floats: bool = False
    # In place of data: how it rounds each input, by the name of the tensor of codes.
    source_inputs: Mapping[str, InputRounding] | None = None

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        """Those that the user named, each once."""
        return tuple(dict.fromkeys((self.scheme, *(rule.scheme for rule in self.layers))))

    @property
    def writer(self) -> WritableFormat:
        return FORMATS[self.format]

    @property
    def loaders_that_count(self) -> tuple[str, ...]:
        return (self.loader,) if self.loader else self.writer.default_loaders


def read_options(
    scheme: str,
    format: str | None,
    group_size: int | None,
    ignore: str | Iterable[str],
    loader: str | None,
    calibration: AnyPath | None,
    data: DataOptions | None = None,
    *,
    asymmetric: bool | None = None,
    layers: LayersLike = (),
    size: int | str | None = None,
    kv_cache: str | None = None,
) -> Options:
    named = read_rules(layers)
    found = find_schemes([scheme, *(name for _, name in named)], group_size, bool(asymmetric))
    writer = FORMATS[choice("format", DEFAULT_FORMAT if format is None else format, FORMATS)]
    found = [_held(writer, each, group_size) for each in found]
    _check_input_scales(found, has_file=calibration is not None, has_data=data is not None)
    if loader is not None:
        loader = choice("loader", loader, LOADERS)
        if loader not in (*writer.loaders, OWN_LOADER):
            raise ValueError(f"{loader} does not read the format {writer.name}")
    rules = tuple(LayerRule(rule[0], each) for rule, each in zip(named, found[1:], strict=True))
    options = Options(found[0], writer.name, one_or_many(ignore), loader, data=data, layers=rules)
    options = replace(
        options,
        is_format_named=format is not None,
        is_group_size_named=group_size is not None,
        is_symmetry_named=asymmetric is not None,
    )
    options = _with_size_and_cache(options, size, kv_cache)
    if calibration is None:
        return options
    scales = activation_scales.read(calibration)
    return replace(options, calibration_file=os.fspath(calibration), calibration=scales)


def _with_size_and_cache(options: Options, size: int | str | None, kv_cache: str | None) -> Options:
    if size is not None:
        options = replace(options, size=read_size(size))
        if options.scheme.bits >= 8:
            raise ValueError(
                f"--size gives 8 bits to some layers of a 4-bit scheme, and {options.scheme.name} "
                "has 8 already"
            )
        if options.data is None:
            raise ValueError("--size needs --data, on which it finds the layers that suffer most")
    if kv_cache is not None:
        options = replace(options, kv_cache=choice("kv_cache", kv_cache, KV_CACHES))
    return options


def _held(writer: WritableFormat, scheme: Scheme, group_size: int | None) -> Scheme:
    stored = writer.as_stored(scheme)
    if not writer.holds(stored):
        asked = scheme.description if group_size else scheme.label
        raise ValueError(f"the format {writer.name} has {writer.held_schemes}, not {asked}")
    if group_size and stored.group_size != scheme.group_size:
        raise ValueError(f"the format {writer.name} has no groups in {scheme.name}")
    return stored


def lack_of_data(scheme: Scheme) -> ValueError:
    """For a scheme whose inputs have stored scales. Only a quantized source may bring its own."""
    if scheme.activations == "static":
        return ValueError(
            f"{scheme.name} needs --calibration, the file that `lowcast calibrate` writes, "
            "or --data"
        )
    return ValueError(
        f"{scheme.name} needs --data for the scales of its activations; "
        f"{scheme.weights_only().name} has the same weights and needs none"
    )


def _check_input_scales(schemes: Sequence[Scheme], *, has_file: bool, has_data: bool) -> None:
    if has_file and not any(scheme.activations == "static" for scheme in schemes):
        raise ValueError(
            f"a calibration file is for the scheme {STATIC_SCHEMES}, not {schemes[0].name}"
        )
    if has_file and has_data:
        raise ValueError("--data finds the activation scales itself; leave out --calibration")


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
