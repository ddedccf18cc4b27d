"""The loaded operators, for the modules that call them or add to them."""

from lowcast._torch_base import extensions  # First, since it explains a missing or old torch.

# isort: split
import torch

extensions.load("ops")

ops = torch.ops.lowcast
# Registrations last as long as this object does.
library = torch.library.Library("lowcast", "FRAGMENT")
