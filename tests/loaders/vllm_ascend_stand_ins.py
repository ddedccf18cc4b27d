"""Registers vllm-ascend's quantization with vLLM, with stand-ins for the NPU's libraries.

Its configs and the parameters that they make are its own. The models and layers are vLLM's: those
that vllm-ascend puts in their place need an NPU.
"""

import importlib.machinery
import sys
from unittest.mock import MagicMock

import torch

_NPU_PACKAGES = ("torch_npu", "torchair", "acl", "vllm_ascend.vllm_ascend_C")
# Its layers and kernels, of which the quantization code needs only the names.
_NPU_PARTS = ("vllm_ascend.ops", "vllm_ascend.device.device_op", "vllm_ascend.distributed")


class Absent:
    """An importer that makes up the modules above."""

    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{root}.") for root in (*_NPU_PACKAGES, *_NPU_PARTS)):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(name=spec.name)

    def exec_module(self, module):
        pass


def allow_float_codes(allowed):
    """The package is built for an Ascend 910B, and refuses the formats that only a 950 has."""
    from vllm_ascend.device.hardware_profile import HardwareProfile

    own = vars(HardwareProfile).get("_own_answer", HardwareProfile.supports_weight_format)
    HardwareProfile._own_answer = own
    HardwareProfile.supports_weight_format = (lambda *_: True) if allowed else own


def install():
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    sys.meta_path.insert(0, Absent())
    torch.npu = MagicMock()
    import vllm_ascend.distributed.parallel_state as groups
    import vllm_ascend.ops.fused_moe.routed_experts as experts
    import vllm_ascend.ops.linear as linear

    groups.get_mc2_group = lambda: None
    linear.AscendUnquantizedLinearMethod = UnquantizedLinearMethod
    experts.AscendUnquantizedFusedMoEMethod = UnquantizedFusedMoEMethod
    import vllm_ascend.quantization.configs.compressed_tensors_config
    import vllm_ascend.quantization.configs.fp8_config
    import vllm_ascend.quantization.configs.modelslim_config
    import vllm_ascend.quantization.method_adapters
    import vllm_ascend.quantization.methods  # noqa: F401
