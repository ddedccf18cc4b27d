"""Shrinks the default config of any model type, keeping each kind of layer that it has."""

import copy
import re

from tiny_overrides import DERIVED, OVERRIDES, TINY_RESNET

HIDDEN, HEADS, VOCABULARY, EXPERTS = 256, 4, 256, 4
_MOST_LAYERS = 6

_DEPTH = re.compile(
    r"(\w+_)?(num_hidden_layers|num_layers|n_layers?)|depth|layers|num_blocks"
    r"|(\w+_)?(encoder|decoder)_layers"
)
_TOKEN = re.compile(r"(?!moe_|semantic_)\w*(token_id|_index|token_ids)")
_EXPERT_COUNTS = (
    r"(n|num|moe_num)_(local_|routed_)?experts"
    # Every token goes to every expert, so that no small error can change a route.
    r"|num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|num_selected_experts"
)
# Upper limits, for what can shrink while the widths stay as they are.
_LIMITS = {
    r"attn_layer_offset|expert_layer_offset|moe_layer_start_index": 1,
    r"attn_layer_period|expert_layer_period|full_attention_interval": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(moe|expert)_(\w+_)?(intermediate|hidden)_size|shared_\w*intermediate_size": 384,
    r"(\w+_)?(intermediate_size(_mlp)?|ffn_dim|ffn_hidden_size|linear_units)": 512,
    r"d_ff|d_inner|n_inner|mlp_dim|dim_feedforward|(\w+_)?feedforward_dim|dff|dim_ff": 512,
    r"max_position_embeddings|n_positions|max_seq_len": 1024,
    r"(\w+_)?vocab_size(_\w+)?": VOCABULARY,
    r"embedding_size|conv_dim|nemo_conv_channels|ext_pw_out_channel": 128,
    r"subsampling_conv_channels|upsample_initial_channel": 128,
    r"num_conv_pos_embeddings|num_position_embeddings|position_embedding_size": 16,
    r"num_queries|canvas_length": 16,
    r"codebook_size|num_embeddings|encoder_hash_byte_group_vocab": VOCABULARY,
    r"base_channels|max_source_positions|fusion_hidden_size|auxiliary_channels": 32,
    r"num_filters|attention_window|num_quantizers": 8,
    r"num_res_blocks|channel_multiplier": 1,
    r"frames_per_clip|num_frames": 2,
    r"mm_tokens_per_image|num_query_tokens": 4,
    r"num_timestamp_prediction_layers|num_layers_per_stack": 1,
    r"max_length|seq_len|crop_size": 64,
    r"depths|num_block_repeats|stage_numb_of_layers|stage_num_blocks": 1,
}
# Counts that some default configs leave open.
_COUNTS = {
    _EXPERT_COUNTS: EXPERTS,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"n_shared_experts": 1,
    r"moe_intermediate_size": 384,
    r"vocab_size": VOCABULARY,
}
_WIDTHS = {
    r"hidden_size|hidden_dim|d_model|n_embe?d|emb_dim|embed_dim|dim": HIDDEN,
    r"(out|output|text|backbone|encoder|decoder|pooler|attention|audio)_hidden_size": HIDDEN,
    r"(projector|downsample|reassemble|patch_embed)_hidden_size|pooler_output_size": HIDDEN,
    r"hidden_size_global|cross_hidden_size|codebook_dim|upsample_groups": HIDDEN,
    r"adapter_(in_dim|out_dim|input_size)": HIDDEN,
    r"projection_dim|vision_output_dim|output_dim|word_embed_proj_dim": HIDDEN,
    r"(\w+_)?(num_attention_heads|attention_heads)|num_heads|n_heads?": HEADS,
    r"(linear|mamba)_(num|n)_(key_|value_)?heads|index(er)?_n_heads|n_mamba_heads": HEADS,
    r"(\w+_)?(num_key_value_heads|num_kv_heads)": 2,
    r"mamba_(d_head|head_?dim)": 2 * HIDDEN // HEADS,
    r"(?!qk_|v_|index)(\w+_)?head_dim|d_kv|d_head|dim_head|kv_channels": HIDDEN // HEADS,
    r"q_lora_rank|kv_lora_rank|o_lora_rank|mamba_dt_rank|time_step_rank|laurel_rank": 128,
    r"hidden_size_per_layer_input|hidden_sizes|neck_hidden_sizes": 128,
    r"stage_(in|mid|out)_channels|encoder_in_channels": 128,
    r"mamba_d_state|ssm_state_size|state_size|mamba_chunk_size": 16,
}


def tiny_settings(defaults):
    """Settings to try, the smallest first."""
    for widths in (_WIDTHS, {}):
        settings = copy.deepcopy(defaults)
        _shrink(settings, widths, {})
        yield settings


def _shrink(settings, widths, tokens):
    before = dict(settings)
    _keep_each_kind_of_layer(settings)
    for key, value in list(settings.items()):
        if isinstance(value, dict) and value.get("model_type") == "timm_backbone":
            settings[key] = TINY_RESNET | {"out_indices": value["out_indices"]}
        elif key == "per_layer_config":
            for layer in value.values():
                _shrink(layer, widths, tokens)
        elif isinstance(value, dict) and ("model_type" in value or key.endswith("config")):
            _shrink(value, widths, tokens)
        elif _TOKEN.fullmatch(key):
            settings[key] = _within_vocabulary(value, tokens)
        else:
            settings[key] = _smaller(key, value, widths)
    heads = before.get("num_attention_heads")
    if heads and before.get("num_key_value_heads", 0) in (heads, None):
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = before["head_dim"]  # It follows from sizes that stay.
    if widths:
        if settings.get("head_dim", 0) is None:
            settings["head_dim"] = HIDDEN // HEADS
        _fit_rotary_sections(settings)
    _shrink_images(settings)
    _override(settings, OVERRIDES.get(settings.get("model_type"), {}))


def _smaller(key, value, widths):
    def rule(rules):
        return next((size for names, size in rules.items() if re.fullmatch(names, key)), None)

    if isinstance(value, list | tuple):
        return type(value)(_smaller(key, each, widths) for each in value)
    if (value is None or type(value) is int) and (count := rule(_COUNTS)):
        return count
    if type(value) is not int:
        return value
    if value > 1 and (width := rule(widths)):
        return width
    limit = rule(_LIMITS)
    return value if limit is None else min(value, limit)


def _override(settings, changes):
    for key, value in changes.items():
        if value is DERIVED:
            settings.pop(key, None)
        elif isinstance(value, dict) and "model_type" not in value and settings.get(key):
            _override(settings[key], value)
        else:
            settings[key] = copy.deepcopy(value)


def _keep_each_kind_of_layer(settings):
    if "depths" in settings:
        return  # Its number of layers is a number of stages.
    for key, depth in list(settings.items()):
        if not (_DEPTH.fullmatch(key) and type(depth) is int and depth > 2):
            continue
        lists = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == depth}
        kinds = [v for v in lists.values() if len(set(map(str, v))) <= 3]
        firsts = {}
        for layer in range(depth):
            firsts.setdefault(tuple(str(values[layer]) for values in kinds), layer)
        kept = list(firsts.values())[:_MOST_LAYERS]
        features = len(settings.get("out_features") or ())
        if len(kept) < max(2, features):
            kept = list(range(max(2, features)))
        settings[key] = len(kept)
        for name, value in settings.items():
            if name in lists and value != list(range(depth)):
                settings[name] = [value[layer] for layer in kept]
            elif _lists_layers(name, value):
                settings[name] = sorted({min(layer, len(kept) - 1) for layer in value})
        if own := settings.get("per_layer_config"):
            places = {old: new for new, old in enumerate(kept)}
            own = {places[int(old)]: own[old] for old in own if int(old) in places}
            settings["per_layer_config"] = own
        if features:
            last = range(len(kept) - features + 1, len(kept) + 1)
            settings |= {"out_features": None, "out_indices": list(last)}
            settings.pop("stage_names", None)


def _lists_layers(name, value):
    is_numbers = type(value) is list and all(type(layer) is int for layer in value)
    return is_numbers and re.search(r"_(indexes|idxs|layers|layer_ids?)$", name)


def _within_vocabulary(token, tokens):
    """Special tokens move to the end of the small vocabulary, and stay apart."""
    if isinstance(token, list):
        return [_within_vocabulary(each, tokens) for each in token]
    if type(token) is int and token >= VOCABULARY:
        return tokens.setdefault(token, VOCABULARY - 1 - len(tokens))
    return token


def _fit_rotary_sections(settings):
    """Multimodal rotary embeddings share each head among time, height and width."""
    rope, name = settings.get("rope_parameters"), settings.get("model_type", "")
    if not isinstance(rope, dict) or "vision" in name:
        return
    if "mrope_section" in rope or re.search("vl|omni|glm4v|ocr|qwen3_5|image", name):
        pairs = int(HIDDEN // HEADS * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs * 3 // 8, pairs * 3 // 8, pairs // 4]


def _shrink_images(settings):
    size, patch = settings.get("image_size"), settings.get("patch_size")
    side = 4 * patch if type(patch) is int and patch > 8 else 64
    if type(size) is int:
        settings["image_size"] = min(size, side)
    elif isinstance(size, list) and len(size) == 2:
        settings["image_size"] = [min(each, side) for each in size]
    if "image_embedding_size" in settings and type(patch) is int:
        settings["image_embedding_size"] = settings["image_size"] // patch
    if "depths" in settings and type(settings.get("embed_dim")) is int:
        # Each stage doubles the width and halves the image.
        settings["embed_dim"] = 32
        if "hidden_size" in settings:
            settings["hidden_size"] = 32 * 2 ** (len(settings["depths"]) - 1)
        if "window_size" in settings:
            settings["window_size"] = 2
