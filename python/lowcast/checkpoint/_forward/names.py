"""What a checkpoint's files call the modules that transformers renames as it loads them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from lowcast._models.roles import WEIGHT


def stored_names(
    model: Any, modules: Collection[str], tensor_names: Iterable[str]
) -> dict[str, str]:
    """From the name of a module in the files to that of the one of `modules` that gets its input.

    One that is loaded from no tensor, as a tied head, keeps its name. Of the parts that a stored
    module is split into, which all have one input, the first stands for it.
    """
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    prefix, loaded = model.base_model_prefix, model.state_dict()

    sources = defaultdict(list)
    for name in tensor_names:
        if name.endswith(WEIGHT):
            target, _ = rename_source_key(name, renamings, converters, prefix, loaded)
            if target not in loaded and name in loaded:
                target = name
            sources[target.removesuffix(WEIGHT)].append(name.removesuffix(WEIGHT))
    taken = {name for module in modules for name in sources.get(module, ())}
    return {
        name: module
        for module in modules
        for name in sources.get(module) or ([] if module in taken else [module])
    }
