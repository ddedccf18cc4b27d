"""The embeddings that ``embeddings="int8"`` rounds, with the heads that are tied to them."""

from collections import defaultdict
from collections.abc import Iterator

from torch import nn

from lowcast._torch_base.linear import has_own_forward

from .matrix import PackedLayer


def token_embeddings(model: nn.Module) -> list[list[nn.Module]]:
    """The modules of each list share one weight. A weight that any other module holds is left out.

    Of a transformers model, only the tokens' embeddings count. Those of positions are small.
    """
    holders = defaultdict(list)
    for module in model.modules():
        for name, parameter in module._parameters.items():
            holders[id(parameter)].append(module if name == "weight" else None)
    weights = dict.fromkeys(id(each._parameters["weight"]) for each in _embeddings(model))
    return [holders[weight] for weight in weights if all(map(_can_share, holders[weight]))]


def forget_packed_ties(model: nn.Module) -> None:
    """Packed modules stay tied by themselves, and ``tie_weights`` would look for a Parameter."""
    for owner in model.modules():
        for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
            if isinstance(ties := getattr(owner, attribute, None), dict):
                packed = {
                    f"{name}.weight"
                    for name, module in owner.named_modules(remove_duplicate=False)
                    if isinstance(module, PackedLayer)
                }
                # Some classes have a property, with no setter.
                vars(owner)[attribute] = {k: v for k, v in ties.items() if k not in packed}


def _embeddings(model: nn.Module) -> Iterator[nn.Module]:
    owners = [each for each in model.modules() if hasattr(type(each), "get_input_embeddings")]
    for module in map(_input_embeddings, owners) if owners else model.modules():
        if isinstance(module, nn.Embedding) and "weight" in module._parameters:
            yield module


def _input_embeddings(owner: nn.Module) -> nn.Module | None:
    try:
        return owner.get_input_embeddings()
    except (AttributeError, NotImplementedError):  # It takes no tokens.
        return None


def _can_share(module: nn.Module | None) -> bool:
    if isinstance(module, nn.Embedding):
        return module.max_norm is None and "forward" not in vars(module)
    if not isinstance(module, nn.Linear):
        return False
    return not (has_own_forward(module) or module._forward_hooks or module._forward_pre_hooks)
