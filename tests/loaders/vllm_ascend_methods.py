"""Runs each of vllm-ascend's quantization methods on the stand-in NPU. Run with .venv/bin/python.

Its last line is JSON: for each method, its error against a float product, or its exception.
It is a process of its own, since the stand-in and the mocks cannot be taken back.
"""

import importlib.machinery
import inspect
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

import lowcast.npu
import vllm_settings
from vllm_ascend_method_weights import fill
from vllm_ascend_stand_ins import Absent

EXPERTS, CHOICES, WIDTH, TOKENS, DTYPE = 4, 2, 256, 9, torch.bfloat16
_MOE = "vllm_ascend.ops.fused_moe"
_MOCKED = (
    *("torchair", "acl", "torchvision", "vllm._C", "vllm._moe_C"),
    *(f"vllm_ascend.{name}" for name in ("ops", "distributed", "lora", "vllm_ascend_C")),
    *(f"vllm_ascend.device.{name}" for name in ("paged", "utils")),
)
_REAL = tuple(
    f"{_MOE}.{name}" for name in ("dataclass", "moe_mlp", "moe_utils", "token_dispatcher")
)
settings = SimpleNamespace(fuses_swiglu=True)


def packages_of(environment):
    return next((Path(__file__).parents[2] / "build" / environment).glob("lib/*/site-packages"))


class AbsentButForExperts(Absent):
    """The code that sends tokens through the experts is real, in a package that is not."""

    def find_spec(self, name, path=None, target=None):
        is_mocked = name.startswith(_MOCKED) and not name.startswith(_REAL)
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_mocked else None

    def create_module(self, spec):
        module = super().create_module(spec)
        module.__path__ = [str(packages_of("vllm-ascend").joinpath(*spec.name.split(".")))]
        module.__spec__ = spec
        return module


def import_methods():
    """As on one Ascend 950 without Triton. Returns the classes by their type and kind of layer."""
    sys.path = [str(packages_of("vllm-ascend")), *sys.path, str(packages_of("vllm"))]
    sys.meta_path.insert(0, AbsentButForExperts())
    importlib.import_module("vllm_ascend._build_info").__device_type__ = "A5"
    config, ascend_config = MagicMock(kv_transfer_config=None), MagicMock(weight_nz_mode=1)
    config.quant_config.configure_mock(get_name=lambda: "ascend", quant_description={})
    config.parallel_config.configure_mock(enable_eplb=False, enable_expert_parallel=False)
    config.model_config.dtype, config.model_config.hf_config.o_lora_rank = DTYPE, 64
    config.model_config.hf_text_config.text_config = None
    ascend_config.configure_mock(enable_fused_mc2=0, multistream_overlap_shared_expert=False)
    importlib.import_module("vllm.config").get_current_vllm_config = lambda: config
    importlib.import_module("vllm_ascend.ascend_config").get_ascend_config = lambda: ascend_config
    for name in ("vllm_ascend.quantization.methods", *_REAL):
        importlib.import_module(name)
    _stand_in_for_a_server()
    return sys.modules["vllm_ascend.quantization.methods.registry"]._SCHEME_REGISTRY


def _stand_in_for_a_server():
    one_device = SimpleNamespace(fused_experts=_through_experts)
    stand_ins = {
        "_EXTRA_CTX": SimpleNamespace(
            moe_comm_method=one_device, moe_comm_type=None, use_mega_moe=False
        ),
        "HAS_TRITON": False,
        "get_mc2_group": lambda: None,
        "get_tensor_model_parallel_world_size": lambda: 1,
        "get_dynamic_mx_quant_scale_alg": lambda *_, **__: 0,
        "enable_fusion_gmmswigluquant": lambda: settings.fuses_swiglu,
    }
    for name in ("use_cann_megamoe", "draft_megamoe_requires_mxfp", "has_lora"):
        stand_ins[name] = lambda *_: False
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm_ascend") and inspect.ismodule(module):
            vars(module).update({key: stand_ins[key] for key in stand_ins if key in vars(module)})
    # One of the mocked modules registers this wrapper.
    torch.ops.vllm.quantize = lambda x, _scale, factor, offset: torch.ops.npu.npu_quantize(
        x, factor, offset, torch.qint8, -1, False
    )


def _through_experts(fused_experts_input, quant_method):
    from vllm_ascend.ops.fused_moe.dataclass.moe_mlp import build_mlp_compute_input
    from vllm_ascend.ops.fused_moe.dataclass.token_dispatcher import build_token_dispatch_input
    from vllm_ascend.ops.fused_moe.moe_mlp import apply_moe_mlp
    from vllm_ascend.ops.fused_moe.token_dispatcher import TokenDispatcherWithAllGather

    router = TokenDispatcherWithAllGather(
        top_k=CHOICES, num_experts=EXPERTS, num_local_experts=EXPERTS
    )
    given = {"fused_experts_input": fused_experts_input}
    routed = router.token_dispatch(build_token_dispatch_input(**given))
    work = build_mlp_compute_input(
        **given, token_dispatch_output=routed, use_fusion_ops=settings.fuses_swiglu
    )
    return router.token_combine(apply_moe_mlp(work, quant_method)[0], routed.combine_metadata)


def _loaded(method, parts, **attributes):
    layer = torch.nn.Module()
    for name, part in parts.items():
        if torch.is_tensor(part):
            layer.register_parameter(name, torch.nn.Parameter(part.npu(), requires_grad=False))
    vars(layer).update(attributes, params_dtype=DTYPE, prefix="layer")
    method.process_weights_after_loading(layer)
    return layer


def run_dense(method, x):
    sizes = (WIDTH, 2 * WIDTH, DTYPE)
    parts = method.get_weight(*sizes) | method.get_pertensor_param(DTYPE)
    parts |= method.get_perchannel_param(*sizes[1:]) | method.get_pergroup_param(*sizes)
    weight = fill(parts, (2 * WIDTH, WIDTH))
    return method.apply(_loaded(method, parts), x.npu()), x.float() @ weight.T


def run_experts(method, x):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    sizes = (EXPERTS, WIDTH, WIDTH, DTYPE)
    parts = method.get_weight(*sizes) | method.get_dynamic_quant_param(*sizes)
    gate_up = fill(parts, (EXPERTS, 2 * WIDTH, WIDTH), "w13_")
    down = fill(parts, (EXPERTS, WIDTH, WIDTH), "w2_")
    layer = _loaded(
        method,
        parts,
        activation=MoEActivation.SILU,
        global_redundant_expert_num=0,
        apply_router_weight_on_input=False,
        **dict.fromkeys(["ascend_expert_map", "ascend_mc2_mask", "ascend_pertoken_scale"]),
    )
    shares, chosen = torch.randn(TOKENS, EXPERTS).softmax(-1).to(DTYPE).topk(CHOICES)
    y = method.apply(layer, x.npu(), shares.npu(), chosen.int().npu(), None, None)
    gate, up = torch.einsum("tknh,th->tkn", gate_up[chosen], x.float()).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up
    return y, torch.einsum("tkhi,tki,tk->th", down[chosen], inner, shares.float())


def outcome(method_class, run):
    known = {"weight_block_size": (128, 128), "moe_config": MagicMock()}
    parameters = inspect.signature(method_class).parameters.values()
    needed = [each.name for each in parameters if each.default is each.empty]
    method = method_class(**{name: known[name] for name in needed if name in known})
    torch.manual_seed(0)
    try:
        y, expected = run(method, torch.randn(TOKENS, WIDTH).to(DTYPE))
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return float((y.float().cpu() - expected).norm() / expected.norm())


def main():
    vllm_settings.apply()
    lowcast.npu.install()
    found = {}
    for (name, kind), method_class in import_methods().items():
        if kind == "attention":
            continue
        is_mixture = "moe" in kind
        for settings.fuses_swiglu in (True, False) if is_mixture else (True,):
            case = f"{name} {kind}" + ("" if settings.fuses_swiglu else " unfused")
            found[case] = outcome(method_class, run_experts if is_mixture else run_dense)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
