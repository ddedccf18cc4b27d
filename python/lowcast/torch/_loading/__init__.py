"""The steps of ``from_pretrained``. Only these need transformers."""

from .model import load
from .opening import OpenedModel, open_model
from .options import LoadOptions, read_options

__all__ = ["LoadOptions", "OpenedModel", "load", "open_model", "read_options"]
