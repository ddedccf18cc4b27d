"""Tiny models of real architectures, built and saved by transformers."""

import torch
import transformers as tf

VOCABULARY, IMAGE_TOKEN, VISION_START = 96, 90, 91
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
# Every token goes to every expert, so that no small error can change a route.
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LOCAL_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 64}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
_QWEN_IMAGES = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": VISION_START}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "patch_size": 4, "temporal_patch_size": 1}

_MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(
        tf.LlamaConfig(**_TEXT, tie_word_embeddings=True, attention_bias=True)
    ),
    "qwen2_moe": lambda: tf.Qwen2MoeForCausalLM(
        tf.Qwen2MoeConfig(**_TEXT, **_EXPERTS, num_experts=2, shared_expert_intermediate_size=128)
    ),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**_TEXT, **_LOCAL_EXPERTS)),
    "llama4": lambda: tf.Llama4ForCausalLM(
        tf.Llama4TextConfig(**_TEXT, **_LOCAL_EXPERTS, intermediate_size_mlp=128)
    ),
    "gpt_oss": lambda: tf.GptOssForCausalLM(tf.GptOssConfig(**_TEXT, **_LOCAL_EXPERTS)),
    "deepseek_v3": lambda: tf.DeepseekV3ForCausalLM(
        tf.DeepseekV3Config(
            **_TEXT | {"num_key_value_heads": 4},
            **_EXPERTS,
            n_routed_experts=2,
            n_group=1,
            topk_group=1,
            first_k_dense_replace=1,
            q_lora_rank=128,
            kv_lora_rank=160,
            qk_rope_head_dim=32,
            qk_nope_head_dim=32,
            v_head_dim=32,
        )
    ),
    "llava": lambda: tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(
            text_config=tf.LlamaConfig(**_TEXT),
            vision_config=tf.CLIPVisionConfig(
                hidden_size=128,
                intermediate_size=128,
                num_hidden_layers=2,
                num_attention_heads=2,
                image_size=8,
                patch_size=4,
            ),
            image_token_index=IMAGE_TOKEN,
        )
    ),
    "qwen2_5_vl": lambda: tf.Qwen2_5_VLForConditionalGeneration(
        tf.Qwen2_5_VLConfig(
            text_config=_TEXT | {"rope_parameters": dict(_MROPE)},
            vision_config=_QWEN_VISION
            | {"hidden_size": 128, "intermediate_size": 128, "out_hidden_size": 256}
            | {"window_size": 16, "fullatt_block_indexes": [0]},
            **_QWEN_IMAGES,
        )
    ),
    "qwen3_vl_moe": lambda: tf.Qwen3VLMoeForConditionalGeneration(
        tf.Qwen3VLMoeConfig(
            text_config=_TEXT
            | _EXPERTS
            | {"moe_intermediate_size": 384, "num_experts": 2, "head_dim": 64}
            | {"rope_parameters": dict(_MROPE)},
            vision_config=_QWEN_VISION
            | {"hidden_size": 128, "intermediate_size": 128, "out_hidden_size": 256}
            | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
            **_QWEN_IMAGES,
        )
    ),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(
            vocab_size=VOCABULARY,
            d_model=128,
            d_ff=256,
            num_layers=1,
            num_heads=2,
            feed_forward_proj="gated-gelu",
        )
    ),
    "bert": lambda: tf.BertForMaskedLM(
        tf.BertConfig(
            vocab_size=VOCABULARY,
            hidden_size=128,
            intermediate_size=256,
            num_hidden_layers=1,
            num_attention_heads=2,
        )
    ),
}


def build(name, dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = _MODELS[name]().eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("bias") or not parameter.any():
                parameter.normal_(std=0.02)
    return model.to(dtype)


def load(folder, model_class, dtype=torch.bfloat16):
    """The model, and the weights that transformers missed, did not expect or could not fit."""
    model, info = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    return model, [key for keys in info.values() for key in keys]


@torch.no_grad()
def logits(name, model):
    """On some text and, for a model that takes one, an image."""
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, IMAGE_TOKEN, (1, 16), generator=generator)
    inputs = {"input_ids": ids}
    if name == "t5":
        inputs["decoder_input_ids"] = ids
    if name == "llava" or "_vl" in name:
        ids[0, 1], ids[0, 2:6] = VISION_START, IMAGE_TOKEN
        shape = (1, 3, 8, 8) if name == "llava" else (16, 3 * 4 * 4)
        inputs["pixel_values"] = torch.randn(shape, generator=generator).to(torch.bfloat16)
    if "_vl" in name:
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
        inputs["mm_token_type_ids"] = (ids == IMAGE_TOKEN).int()
    return model(**inputs).logits.float()


def input_ranges(name, model):
    """The least and greatest input of each Linear, by its name in the loaded model."""
    ranges, hooks = {}, []
    for key, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):

            def record(_, inputs, key=key):
                ranges[key] = (inputs[0].min().item(), inputs[0].max().item())

            hooks.append(module.register_forward_pre_hook(record))
    logits(name, model)
    for hook in hooks:
        hook.remove()
    return ranges
