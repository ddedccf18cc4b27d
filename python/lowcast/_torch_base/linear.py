"""The layers that multiply their input by a matrix, whichever way round they store it."""

from torch import Tensor, nn

from lowcast._models.conv1d import is_conv1d


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def has_own_forward(layer: nn.Module) -> bool:
    """Whether it may compute anything but the product."""
    is_usual = is_conv1d(layer) or type(layer).forward is nn.Linear.forward
    return "forward" in vars(layer) or not is_usual


def is_plain_product(layer: nn.Module) -> bool:
    """Falcon's layers have a forward of their own, which is the usual product."""
    is_falcons = type(layer).__name__ == "FalconLinear" and "forward" not in vars(layer)
    return is_falcons or not has_own_forward(layer)


def weight_of(layer: nn.Module) -> Tensor:
    """As ``[out, in]``."""
    return layer.weight.detach().T if is_conv1d(layer) else layer.weight.detach()
