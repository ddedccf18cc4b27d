"""Settings that vLLM reads, and published configs hold, but a config made from defaults lacks.

None of them bears on quantization. Without them, vLLM would refuse these families even in float.
"""

from transformers import PreTrainedConfig


def _head_dim(config):
    return {"head_dim": config.hidden_size // config.num_attention_heads}


def _biased_routing(config):
    return {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def _dense_layers(config):
    return {"first_k_dense_replace": config.mlp_layer_types.count("dense")}


def _lfm2(config):
    size = config.hidden_size
    return {"block_dim": size, "conv_dim": size, "block_ff_dim": config.intermediate_size}


_SETTINGS = {
    "afmoe": lambda c: {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _biased_routing,
    "deepseek_v32": _biased_routing,
    "glm4_moe": _head_dim,
    "glm4_moe_lite": lambda c: _dense_layers(c) | _biased_routing(c),
    "glm4v_moe_text": lambda c: _head_dim(c) | {"use_qk_norm": False},
    "glm_moe_dsa": _biased_routing,
    "hy_v3": lambda c: (
        _dense_layers(c)
        | {"expert_hidden_dim": c.moe_intermediate_size, "route_norm": True, "qk_norm": True}
    ),
    "lfm2": _lfm2,
    "lfm2_moe": _lfm2,
    "qwen3_vl_moe_text": lambda c: {"norm_topk_prob": True},
    "sarvam_mla": _biased_routing,
    "minimax_m2": lambda c: (
        {"rotary_dim": c.head_dim, "scoring_func": "sigmoid", "use_routing_bias": True}
    ),
}


def fill_in(config):
    # vLLM also passes a stand-in that holds only the model type.
    if hasattr(config, "hidden_size") and config.model_type in _SETTINGS:
        for key, value in _SETTINGS[config.model_type](config).items():
            if not hasattr(config, key):
                setattr(config, key, value)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            fill_in(part)
    return config
