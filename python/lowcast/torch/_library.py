"""The loaded operators, for the modules that call them or add to them."""

import torch

from lowcast._torch_base import extensions

extensions.load("ops")

ops = torch.ops.lowcast
# Registrations last as long as this object does.
library = torch.library.Library("lowcast", "FRAGMENT")
