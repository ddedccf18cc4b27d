"""What the general rules get wrong in shrinking a config, by model type."""

# Drops a setting, so that the config works it out again from the others.
DERIVED = object()

# Stands in for the backbones that need timm.
TINY_RESNET = {
    "model_type": "resnet",
    "embedding_size": 16,
    "hidden_sizes": [32, 32, 64, 64],
    "depths": [1, 1, 1, 1],
}

_LINEAR, _FULL, _SLIDING = "linear_attention", "full_attention", "sliding_attention"
_SHARED_EXPERT = {"shared_intermediate_size": 384}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": 255, "<|extra_200|>": 254}}
# The last two layers read the keys and values of the first two.
_SHARED_CACHE = {
    "num_hidden_layers": 4,
    "layer_types": [_SLIDING, _FULL] * 2,
    "num_kv_shared_layers": 2,
}
_TWO_KINDS = {"layer_types": [_LINEAR, _FULL]}

# Arguments of the config before it shrinks: parts that published models have and defaults lack.
ARGUMENTS = {
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "autoformer": {"prediction_length": 4},
    "informer": {"prediction_length": 4},
    "time_series_transformer": {"prediction_length": 4},
}

# Settings of the config after it has shrunk. They also apply where it is part of another.
OVERRIDES = {
    "align": {"projection_dim": 64},
    "align_vision_model": {"width_coefficient": 0.2, "depth_coefficient": 1.0},
    "apertus1p5": {
        "image_token_offset": 256,
        "audio_token_offset": 512,
        "text_config": {"vocab_size": 768, "output_vocab_size": 256},
    },
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": 255},
    "blt": {"use_cache": False},
    "canine": {"num_hash_buckets": 1024},
    "chameleon": _IMAGE_TOKENS,
    "chameleon_vqgan": {"latent_channels": 32, "embed_dim": 32},
    "chmv2": {"post_process_channels": [128] * 4},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 0, "word_boundary_layer": 1},
    "cohere_compass_text": {
        "rope_parameters": {
            _FULL: {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [12, 10, 10]}
        }
    },
    "cosmos3_edge_text": {"rope_parameters": {"mrope_section": [12, 10, 10]}},
    "cvt": {"depth": [1, 2, 3], "embed_dim": [32, 64, 128]},
    "dac": {"encoder_hidden_size": 8, "decoder_hidden_size": 128, "hidden_size": DERIVED},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "num_key_value_heads": 2,
    },
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [128, 256]},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v4": {
        "head_dim": 512,
        "o_groups": 2,
        "compress_rates": {"heavily_compressed_attention": 128},
    },
    "depth_pro": {"scaled_images_feature_dims": [128] * 3, "intermediate_feature_dims": [128] * 2},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "num_hidden_layers": 6,
        "layer_types": [_SLIDING, "mlp", _FULL, "mlp", _SLIDING, "mlp"],
    },
    "dpt": {"num_hidden_layers": 4, "backbone_out_indices": [0, 1, 2, 3]},
    "efficientnet": {"width_coefficient": 0.2, "depth_coefficient": 1.0, "hidden_dim": 256},
    "emu3": _IMAGE_TOKENS,
    "emu3_vqgan": {"hidden_size": 32, "num_attention_heads": 1},
    "falcon_h1": {"mamba_d_ssm": 512, "mamba_rms_norm": True},
    "fast_vlm": {"vision_config": TINY_RESNET | {"hidden_size": 64}},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 64}},
    "gemma3n_text": _SHARED_CACHE
    | {"intermediate_size": 512, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_CACHE
    | {
        "enable_moe_block": True,
        "attention_k_eq_v": True,
        "per_layer_config": DERIVED,
        "global_head_dim": 128,
        "num_global_key_value_heads": 2,
    },
    "gemma4_vision": {"pooling_kernel_size": 2},
    "glpn": {"decoder_hidden_size": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite4_vision": {
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [0, 0, 1, 1],
        "downsample_rate": "1/2",
    },
    "falcon": {"ffn_hidden_size": 1024},
    "granitemoehybrid": _TWO_KINDS,
    "granitemoeshared": _SHARED_EXPERT,
    "hgnet_v2": {"stem_channels": [3, 16, 128]},
    "hrm_text": {"num_hidden_layers": 2, "H_cycles": 1, "L_cycles": 1},
    "inkling_vision": {"patch_size": 2, "n_layers": 3},
    "instructblip": {"image_token_index": 255},
    "instructblipvideo": {"video_token_index": 255},
    "kolibri1_1": {
        "num_hidden_layers": 3,
        "layer_types": [_SLIDING, *["indexed_attention"] * 2],
        "index_layers": [1],
        "kv_source_layers": [0, 1, 1],
        "mlp_only_layers": [0],
        "index_num_heads": 2,
    },
    "kosmos-2": {"latent_query_num": 4},
    "lfm2": {"layer_types": ["conv", _FULL], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", _FULL]},
    "llama4_text": {"moe_layers": [1], "interleave_moe_layer_step": 2},
    "llama4_vision_model": {
        "intermediate_size": 1024,
        "projector_input_dim": 256,
        "projector_output_dim": 256,
    },
    "longcat_flash": {"zero_expert_num": 2, "moe_topk": 6},
    "mamba2": {"num_heads": 8, "n_groups": 2, "chunk_size": 16},
    "maskformer": {"fpn_feature_size": 32, "mask_feature_size": 32},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "nemo_speechlm": {"text_config": {"layers_block_type": [_LINEAR, "moe", _FULL]}},
    "nemotron_h": {"moe_latent_size": 128, "n_groups": 2, "chunk_size": 16},
    "opt": {"word_embed_proj_dim": 128},
    "pegasus_x": {"block_size": 8, "num_global_tokens": 4},
    "perceiver": {"num_latents": 16, "d_latents": 256, "num_self_attends_per_block": 2},
    "perception_lm": {"vision_config": TINY_RESNET | {"model_args": {"embed_dim": 256}}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 240},
    "qwen3_omni_moe": {
        "talker_config": {"spatial_merge_size": 2},
        "code2wav_config": {"decoder_dim": 128, "codebook_size": 16, "upsampling_ratios": [2]},
    },
    "qwen3_omni_moe_audio_encoder": {"downsample_hidden_size": 32},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 384},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 240},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
        "hc_lowrank": 128,
        "ple_layer_ids": [1],
        "ple_embed_dim": 256,
        "ngram_vocab_size_base": 256,
        "split_ngram_parts": 2,
        "eos_token_id": 2,
        "number_of_conv_states": DERIVED,
    },
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 256},
    "sam2_hiera_det_model": {
        "blocks_per_stage": [1, 1, 2, 1],
        "global_attention_blocks": [3],
        "hidden_size": 96,
    },
    "squeezebert": {"embedding_size": 256},
    "step3p5": {"sliding_window": 16, "share_expert_dim": 384},
    "superpoint": {"encoder_hidden_sizes": [8] * 4, "decoder_hidden_size": 32},
    "t5gemma2_encoder": {"text_config": {"dropout_rate": 0.0}},
    "upernet": {"hidden_size": 32},
    "vibevoice_acoustic_tokenizer": {"num_filters": 2},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
    "vitpose_backbone": {"num_experts": 1},
    "xlstm": {"embedding_dim": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": [_LINEAR, "hybrid", "hybrid"],
        "attention_hidden_size": DERIVED,
        "attention_head_dim": DERIVED,
    },
    "zamba2": {
        "num_hidden_layers": 3,
        "layers_block_type": [_LINEAR, "hybrid", "hybrid"],
        "use_shared_attention_adapter": True,
        "chunk_size": 16,
        **dict.fromkeys(("attention_hidden_size", "attention_head_dim"), DERIVED),
        **dict.fromkeys(("hybrid_layer_ids", "num_query_groups"), DERIVED),
    },
    "zaya": {"num_experts_per_tok": 1},
    "zoedepth": {"bottleneck_features": 32},
}
