"""Tiny saved models of popular families, each with a tokenizer, and text for them."""

import copy

import numpy as np
import tokenizers
import torch
import transformers as tf

WORDS = ["<pad>", "<s>", "</s>", "?", *(f"w{number}" for number in range(84))]

_TEXT = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = _TEXT | {"num_key_value_heads": 2, "head_dim": 16}
_SLIDING = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_MAMBA2 = {"n_groups": 1, "chunk_size": 8}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": 5,
    "layer_types": 2 * ["sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 96,
    "hidden_size_per_layer_input": 8,
}
_SEQ2SEQ = {"vocab_size": 96, "d_model": 64, "decoder_start_token_id": 0, "pad_token_id": 0}
_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}

FAMILIES = {
    "llama": ("LlamaForCausalLM", _GROUPED | {"tie_word_embeddings": True}),
    "qwen2": ("Qwen2ForCausalLM", _GROUPED),
    "qwen3": ("Qwen3ForCausalLM", _GROUPED),
    "mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 5}),
    "gemma2": ("Gemma2ForCausalLM", _GROUPED | _SLIDING | {"final_logit_softcapping": 0.5}),
    "gemma3": ("Gemma3ForCausalLM", _GROUPED | _SLIDING),
    "gemma3n": (
        "Gemma3nForCausalLM",
        _GROUPED
        | _SHARED_KV
        | {"laurel_rank": 8, "activation_sparsity_pattern": [0.5] + 3 * [0.0]},
    ),
    "gemma4": (
        "Gemma4ForCausalLM",
        _GROUPED
        | _SHARED_KV
        | {"global_head_dim": 32, "enable_moe_block": True, "num_experts": 4}
        | {"top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "phi3": ("Phi3ForCausalLM", _TEXT),
    "gpt2": ("GPT2LMHeadModel", _TEXT),
    "gpt_neox": ("GPTNeoXForCausalLM", _TEXT),
    "falcon": ("FalconForCausalLM", _TEXT | {"bias": True}),
    "opt": ("OPTForCausalLM", _TEXT | {"ffn_dim": 128, "word_embed_proj_dim": 32}),
    "granite": ("GraniteForCausalLM", _GROUPED | {"residual_multiplier": 0.3, "logits_scaling": 4}),
    "cohere": ("CohereForCausalLM", _TEXT),
    "mixtral": ("MixtralForCausalLM", _GROUPED | _LOCAL_EXPERTS),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _GROUPED | _EXPERTS),
    "granitemoe": ("GraniteMoeForCausalLM", _GROUPED | _LOCAL_EXPERTS),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        _TEXT
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        | {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
        | {"q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
    ),
    "gpt_oss": ("GptOssForCausalLM", _GROUPED | _LOCAL_EXPERTS | _SLIDING),
    "llama4": (
        "Llama4ForCausalLM",
        _GROUPED
        | _LOCAL_EXPERTS
        | {"intermediate_size_mlp": 128, "attention_chunk_size": 5, "no_rope_layers": [1, 0, 1]},
    ),
    "qwen3_next": (
        "Qwen3NextForCausalLM",
        _GROUPED
        | _EXPERTS
        | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        | {"shared_expert_intermediate_size": 64, "linear_num_key_heads": 2}
        | {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    ),
    "jamba": (
        "JambaForCausalLM",
        _GROUPED | _EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1},
    ),
    "mamba2": (
        "Mamba2ForCausalLM",
        _TEXT | _MAMBA2 | {"num_heads": 8, "head_dim": 16, "state_size": 8},
    ),
    "nemotron_h": (
        "NemotronHForCausalLM",
        {key: size for key, size in _GROUPED.items() if key != "num_hidden_layers"}
        | _MAMBA2
        | {"hybrid_override_pattern": "M*E", "mamba_num_heads": 8, "mamba_head_dim": 16}
        | {"ssm_state_size": 8, "n_routed_experts": 4, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64},
    ),
    "zamba2": (
        "Zamba2ForCausalLM",
        _TEXT
        | {"layers_block_type": ["hybrid", "mamba", "hybrid"], "adapter_rank": 8}
        | {"mamba_d_state": 8, "chunk_size": 8},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": _GROUPED | {"model_type": "llama"},
            "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
            "image_token_index": 90,
        },
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": _GROUPED | {"rope_parameters": _MROPE},
            "vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
        },
    ),
    "bert": ("BertModel", _TEXT),
    "bert_masked": ("BertForMaskedLM", _TEXT),
    "modernbert": ("ModernBertModel", _TEXT | {"local_attention": 4}),
    "albert": ("AlbertModel", _TEXT | {"embedding_size": 32}),
    "t5": (
        "T5ForConditionalGeneration",
        _SEQ2SEQ | {"d_ff": 128, "d_kv": 16, "num_heads": 4, "num_layers": 2},
    ),
    "bart": (
        "BartForConditionalGeneration",
        _SEQ2SEQ
        | {"encoder_layers": 2, "encoder_ffn_dim": 128, "encoder_attention_heads": 4}
        | {"decoder_layers": 2, "decoder_ffn_dim": 128, "decoder_attention_heads": 4},
    ),
}


def save_model(family, folder, dtype=torch.float32, **changes):
    """Saves a model with random weights and its tokenizer, and returns the model."""
    name, settings = FAMILIES[family]
    model_class = getattr(tf, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(settings | changes))).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            # A constant would hide a tensor that is read in the place of another.
            if (parameter == parameter.flatten()[0]).all():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    model.to(dtype).save_pretrained(folder)
    save_tokenizer(folder)
    return model


def save_tokenizer(folder):
    """Each of `WORDS` is one token, and each input starts with `<s>`."""
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def write_text(path, tokens, seed=0):
    """Writes so many random words, and returns the path."""
    path.write_text(" ".join(np.random.default_rng(seed).choice(WORDS[4:], tokens)))
    return path


def random_batches(*shapes, seed=0):
    """Arrays of tokens, as `batches` makes them of windows."""
    generator = np.random.default_rng(seed)
    return [generator.integers(4, len(WORDS), shape, dtype=np.int32) for shape in shapes]
