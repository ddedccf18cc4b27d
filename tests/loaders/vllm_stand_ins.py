"""Stand-ins for what vLLM needs a GPU or other processes for: kernels and parallel groups.

Configs, model classes, the quantization methods' parameters and the weight loaders stay vLLM's own.
"""

import importlib
import sys
from types import SimpleNamespace

import torch
from vllm.distributed import parallel_state
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

_LINEAR_KERNELS = "vllm.model_executor.kernels.linear"
_EXPERT_KERNELS = "vllm.model_executor.layers.fused_moe.oracle"
# For each function that picks a kernel for experts: its module, and a choice that pads no weight.
_EXPERT_CHOICES = {
    "select_unquantized_moe_backend": ("unquantized", "UnquantizedMoeBackend", "TRITON"),
    "select_int8_moe_backend": ("int8", "Int8MoeBackend", "TRITON"),
    "select_fp8_moe_backend": ("fp8", "Fp8MoeBackend", "TRITON"),
    "select_mxfp8_moe_backend": ("mxfp8", "Fp8MoeBackend", "MARLIN"),
    "select_wna16_moe_backend": ("int_wna16", "WNA16MoEBackend", "TRITON"),
    "select_mxfp4_moe_backend": ("mxfp4", "Mxfp4MoeBackend", "EMULATION"),
    "select_nvfp4_moe_backend": ("nvfp4", "NvFp4MoeBackend", "EMULATION"),
    "select_w4a8_moe_backend": ("w4a8", "W4A8MoeBackend", "CUTLASS"),
    "select_deepseek_v4_mxfp4_moe_backend": ("mxfp4", "Mxfp4MoeBackend", "EMULATION"),
}
# Layers look these up when they are built, and call them only in a forward pass.
_ACTIVATIONS = (
    *("gelu_and_mul", "gelu_fast", "gelu_new", "gelu_quick", "gelu_tanh", "gelu_tanh_and_mul"),
    *("silu_and_mul", "silu_and_mul_with_clamp", "mul_and_silu", "situ_and_mul"),
    *("fatrelu_and_mul", "relu2_no_mul", "relu_squared", "activation_lut_bf16"),
)


class _Kernel:
    def __init__(self, *args, **kwargs):
        pass

    def input_quant_key(self):
        return None


class _SparseLatentAttention(AttentionBackendEnum.CPU_MLA.get_class()):
    @staticmethod
    def get_impl_cls():
        dense = AttentionBackendEnum.CPU_MLA.get_class().get_impl_cls()
        return type("Sparse", (dense,), {"is_sparse": True})


class _Group:
    """One rank's view of a group whose other ranks do not exist."""

    device_communicator = None
    local_rank = first_rank = 0

    def __init__(self, rank=0, size=1):
        self.rank = self.rank_in_group = rank
        self.world_size = size
        self.cpu_group = self.device_group = SimpleNamespace(rank=lambda: rank, size=lambda: size)
        self.ranks = list(range(size))
        self.is_first_rank, self.is_last_rank = rank == 0, rank == size - 1


def install():
    CpuPlatform.check_and_update_config = classmethod(lambda cls, config: None)
    CpuPlatform.get_attn_backend_cls = classmethod(_attention_backend)
    registry._run_in_subprocess = lambda inspect: inspect()
    for name in _ACTIVATIONS:
        setattr(torch.ops._C, name, _Kernel())
    for name in vars(importlib.import_module(_LINEAR_KERNELS)).copy():
        if name.startswith("init_") and name.endswith("_linear_kernel"):
            _replace(_LINEAR_KERNELS, name, _Kernel)
    _replace(_LINEAR_KERNELS, "choose_mp_linear_kernel", lambda *args, **kwargs: _Kernel)
    for name, (module, backends, choice) in _EXPERT_CHOICES.items():
        module = f"{_EXPERT_KERNELS}.{module}"
        backend = getattr(importlib.import_module(module), backends)[choice]
        _replace(module, name, lambda *args, backend=backend, **kwargs: (backend, None))


def pretend_to_be_hopper():
    """Only there does vLLM take int4 with FP8 inputs, and only Marlin experts with no groups."""
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

    config = compressed_tensors.CompressedTensorsConfig
    config._is_fp8_w4a8_sm90 = staticmethod(config._is_fp8_w4a8)
    home = f"{_EXPERT_KERNELS}.int_wna16"
    backends = importlib.import_module(home).WNA16MoEBackend

    def choose(quant_config, **others):
        return backends["MARLIN" if quant_config.strategy == "channel" else "TRITON"], None

    _replace(home, "select_wna16_moe_backend", choose)


def become_rank(rank, size):
    for name in ("_WORLD", "_TP", "_ETP", "_EP"):
        setattr(parallel_state, name, _Group(rank, size))
    for name in ("_PP", "_DP", "_DCP", "_PCP"):
        setattr(parallel_state, name, _Group())


def _attention_backend(cls, selected_backend, attn_selector_config, num_heads=None):
    if attn_selector_config.use_mla and attn_selector_config.use_sparse:
        return f"{__name__}._SparseLatentAttention"
    name = "CPU_MLA" if attn_selector_config.use_mla else "CPU_ATTN"
    return AttentionBackendEnum[name].get_path()


def _replace(home, name, stand_in):
    """In its own module, and in each that has already imported it by name."""
    original = getattr(importlib.import_module(home), name)
    for key, module in list(sys.modules.items()):
        if key.startswith("vllm") and vars(module).get(name) is original:
            setattr(module, name, stand_in)
