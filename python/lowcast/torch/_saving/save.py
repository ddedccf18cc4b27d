"""Writes a checkpoint in the first form that is found to load rightly.

Families rename, split and tie their tensors as they load, so only a trial can tell.
"""

import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from . import trial
from .config import only_for_lowcast
from .draft import Draft
from .refusals import RefusalError, refusing


@dataclass(frozen=True)
class _Form:
    # Fused and split tensors may load only as they lie in memory.
    in_original_format: bool
    # transformers is to decode the weights as it loads them, and not at the first call.
    unpacks_at_load: bool = False
    is_only_ours: bool = False


def check(model: Any) -> None:
    """Raises what saving would, and keeps nothing."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "save_pretrained: ")
        model.save_pretrained(folder)


def save(
    write: Callable[..., Any],
    model: Any,
    modules: Mapping[str, nn.Module],
    /,
    save_directory: Any,
    state_dict: Mapping[str, Tensor] | None = None,
    save_original_format: bool | None = None,
    **options: Any,
) -> Any:
    """`write` is transformers' own `save_pretrained`, and the arguments after `modules` are its."""
    if not options.get("is_main_process", True):
        return write(model, save_directory, state_dict={}, **options)
    if importlib.util.find_spec("compressed_tensors") is None:
        raise ImportError("saving a quantized model needs: pip install 'lowcast[transformers]'")
    draft = Draft(model, modules, model.state_dict() if state_dict is None else state_dict)
    formats = (True, False) if save_original_format is None else (save_original_format,)
    with trial.quietly():
        form, cause = _first_that_loads(write, draft, Path(save_directory), formats)
    if form.is_only_ours:
        warnings.warn(
            f"save_pretrained: only lowcast.torch.from_pretrained can load this checkpoint, and "
            f"other loaders will raise an error, since {cause}",
            stacklevel=3,
        )
    return _write(write, draft, form, save_directory, **options)


def _first_that_loads(
    write: Callable[..., Any], draft: Draft, destination: Path, formats: tuple[bool, ...]
) -> tuple[_Form, str | None]:
    """And why it is not the usual one."""
    # The destination's disk has room for a model.
    nearest = next(each for each in (destination, *destination.absolute().parents) if each.is_dir())
    failures = []
    for form in _forms(draft, formats):
        load = trial.try_lowcast if form.is_only_ours else trial.try_transformers
        try:
            with tempfile.TemporaryDirectory(prefix=".lowcast-", dir=nearest) as folder:
                with refusing("transformers cannot write it"):
                    _write(write, draft, form, folder)
                load(type(draft.skeleton), folder, draft.contents)
        except RefusalError as failure:
            failures.append(failure)
        else:
            return form, draft.what_only_lowcast_runs() or (
                failures[0].args[0] if failures else None
            )
    raise failures[0]


def _forms(draft: Draft, formats: tuple[bool, ...]) -> Iterator[_Form]:
    model = draft.skeleton
    # A hook decodes the weights when the whole model is first called. These are run in parts.
    is_run_in_parts = model.base_model is model or model.config.is_encoder_decoder
    if not draft.what_only_lowcast_runs():
        for unpacks in (True,) if is_run_in_parts else (False, True):
            yield from (_Form(original, unpacks_at_load=unpacks) for original in formats)
    if draft.contents.layers:  # The mark is on their groups.
        yield from (_Form(original, is_only_ours=True) for original in formats)


def _write(
    write: Callable[..., Any], draft: Draft, form: _Form, folder: Any, **options: Any
) -> Any:
    tensors, settings = draft.files(in_original_format=form.in_original_format)
    if settings is not None:
        settings |= {"dequantize": True} if form.unpacks_at_load else {}
        marked = only_for_lowcast(settings) if form.is_only_ours else settings
        draft.skeleton.config.quantization_config = marked
    return write(draft.skeleton, folder, state_dict=tensors, save_original_format=False, **options)
