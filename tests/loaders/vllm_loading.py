"""Builds vLLM's model of a checkpoint and runs its weight loader, as one rank would."""

import copy
from contextlib import contextmanager

import torch
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import get_model_cls, initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

import vllm_published_settings
import vllm_stand_ins


def configure(folder, dtype, ranks, **options):
    return EngineArgs(
        model=str(folder),
        dtype=dtype,
        tensor_parallel_size=ranks,
        distributed_executor_backend="mp",
        hf_overrides=vllm_published_settings.fill_in,
        skip_tokenizer_init=True,
        enforce_eager=True,
        use_tqdm_on_load=False,
        **options,
    ).create_engine_config()


@torch.no_grad()
def load(config, rank):
    """The loaded model. What the loader did not write holds NaN, or else bytes of all ones."""
    vllm_stand_ins.become_rank(rank, config.parallel_config.tensor_parallel_size)
    with (
        set_default_torch_dtype(config.model_config.dtype),
        set_current_vllm_config(config),
        _fused_names_restored(get_model_cls(config.model_config)),
    ):
        model = initialize_model(config)
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)
            else:
                tensor.fill_(-1 if tensor.is_signed() else 255)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model


@contextmanager
def _fused_names_restored(model_class):
    """Building a model can add to its class's table, which a fresh process would not find."""
    table = getattr(model_class, "packed_modules_mapping", {})
    before = copy.deepcopy(table)
    try:
        yield
    finally:
        table.clear()
        table.update(before)
