"""Inputs to try on a tiny model, guessed from the arguments of its forward method."""

import inspect
import itertools

import torch

_TOKENS = 8
_PARTS = ("vision_config", "audio_config", "encoder_config", "encoder", "backbone_config")


def candidate_inputs(model):
    """Text alone, then each other kind of input with or without text."""
    accepted = inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(4, 24, (1, _TOKENS), generator=generator)

    def taken(inputs):
        return {key: x for key, x in inputs.items() if key in accepted}

    text = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "bbox": torch.zeros((1, _TOKENS, 4), dtype=torch.long),
        "qformer_input_ids": ids,
    }
    texts = [taken(text)] if "input_ids" in accepted else []
    decoder = taken({"decoder_input_ids": ids})
    yield from (text | decoder for text in texts)
    if codebooks := getattr(getattr(model.config, "decoder", None), "num_codebooks", None):
        yield from (text | {"decoder_input_ids": ids.repeat(codebooks, 1)} for text in texts)
    for (key, shape), text in itertools.product(_other_shapes(model), [*texts, {}]):
        if key in accepted:
            values = torch.randn(shape, generator=generator).to(torch.bfloat16)
            if key == "flattened_patches":
                values[..., :2] = 1  # The row and the column of each patch.
            yield {key: values} | text | decoder
            if companions := taken(_companions(shape)):
                yield companions | {key: values} | text | decoder


def _other_shapes(model):
    config = model.config
    linears = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    width = next((linear.in_features for linear in linears), 1)

    def setting(*keys, default):
        configs = [config, *(getattr(config, part, None) for part in _PARTS)]
        values = (getattr(each, key, None) for each in configs for key in keys)
        return next((value for value in values if value), default)

    size = setting("crop_size", "image_size", default=64)
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    image = (setting("num_channels", default=3), *size)
    video = (1, setting("frames_per_clip", "num_frames", default=2), *image)
    side = setting("patch_size", default=1)
    patch = 3 * side**2 if isinstance(side, int) else 1
    patches = (16, patch * setting("temporal_patch_size", default=1))
    bins = setting("num_mel_bins", "input_feat_per_channel", "feature_size", default=160)
    steps = setting("context_length", default=64)
    return [
        ("pixel_values", (1, *image)),
        ("pixel_values", video),
        ("pixel_values", (1, 16, patch)),
        ("pixel_values", patches),
        ("hidden_states", patches),
        ("pixel_values_videos", video),
        ("input_features", (1, 64, bins)),
        ("input_features", (1, bins, 2 * setting("max_source_positions", default=32))),
        ("input_features", (1, 64, 128)),
        ("input_features", (1, 64, width)),
        ("input_values", (1, 2000)),
        ("input_values", (1, 1, 2000)),
        ("input_values", (1, setting("max_length", default=64), bins)),
        ("flattened_patches", (1, 16, 2 + setting("patch_embed_hidden_size", default=0))),
        ("past_values", (1, steps, 1)),
        ("past_values", (1, steps)),
        ("inputs_embeds", (1, _TOKENS, setting("hidden_size", default=1))),
    ]


def _companions(shape):
    """What some models need to be told about an image or a sound."""
    return {
        "grid_thw": torch.tensor([[1, 4, 4]]),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "merge_sizes": torch.tensor([1]),
        "spatial_shapes": torch.tensor([[4, 4]]),
        "pixel_attention_mask": torch.ones((1, 16), dtype=torch.long),
        "pixel_position_ids": torch.cartesian_prod(*[torch.arange(4)] * 2)[None],
        "input_features_mask": torch.ones((1, 64), dtype=torch.long),
        "attention_mask": torch.ones(shape[:2], dtype=torch.long),
        "image_embeds_position_mask": (torch.arange(_TOKENS) < 4).long()[None],
        "image_attention_mask": torch.ones((1, _TOKENS, shape[1]), dtype=torch.long),
    }
