"""Generated bfloat16 checkpoints, written a few megabytes at a time."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from lowcast._files.safetensors import DTYPES, Spec, write_in_pieces

Shapes = dict[str, tuple[int, ...]]

_HIDDEN, _INNER, _KEYS = 4096, 14336, 1024  # Llama 3 8B's.
_ATTENTION = {"hidden_size": _HIDDEN, "num_attention_heads": 32, "num_key_value_heads": 8}
_PIECE = 1 << 21


def llama(folder: Path, layers: int, vocabulary: int, layers_per_shard: int = 3) -> None:
    """Each layer has 416 MiB."""
    shards: list[Shapes] = [{} for _ in range(0, layers, layers_per_shard)]
    shards[0]["model.embed_tokens.weight"] = (vocabulary, _HIDDEN)
    shards[-1] |= {"model.norm.weight": (_HIDDEN,), "lm_head.weight": (vocabulary, _HIDDEN)}
    shapes = {
        "input_layernorm": (_HIDDEN,),
        "self_attn.q_proj": (_HIDDEN, _HIDDEN),
        "self_attn.k_proj": (_KEYS, _HIDDEN),
        "self_attn.v_proj": (_KEYS, _HIDDEN),
        "self_attn.o_proj": (_HIDDEN, _HIDDEN),
        "post_attention_layernorm": (_HIDDEN,),
        "mlp.gate_proj": (_INNER, _HIDDEN),
        "mlp.up_proj": (_INNER, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _INNER),
    }
    for layer in range(layers):
        for name, shape in shapes.items():
            shards[layer // layers_per_shard][f"model.layers.{layer}.{name}.weight"] = shape
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "intermediate_size": _INNER,
        "vocab_size": vocabulary,
    }
    write(folder, shards, config | _ATTENTION)


def transposed_experts(folder: Path, experts: int) -> None:
    """One layer of Llama 4's layout, whose first tensor has 224 MiB for each expert."""
    shard: Shapes = {
        "model.layers.0.feed_forward.experts.gate_up_proj": (experts, _HIDDEN, 2 * _INNER),
        "model.layers.0.feed_forward.experts.down_proj": (experts, _INNER, _HIDDEN),
    }
    write(folder, [shard], {"model_type": "llama4_text", "num_local_experts": experts} | _ATTENTION)


def write(folder: Path, shards: list[Shapes], config: Mapping[str, object]) -> None:
    folder.mkdir(parents=True)
    # Pieces are cut from one pool at random places, which is far quicker than drawing them.
    random = np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(2 * _PIECE, np.float32)).astype(DTYPES["BF16"])
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        specs = {name: Spec(pool.dtype, shape) for name, shape in shapes.items()}
        with write_in_pieces(folder / file, specs, {"format": "pt"}) as writer:
            for name, shape in shapes.items():
                for start in range(0, math.prod(shape), _PIECE):
                    count = min(_PIECE, math.prod(shape) - start)
                    piece = pool[random.integers(_PIECE) :][:count]
                    # A norm's gains are near 1, or the model's activations would vanish.
                    writer.write(name, start, piece + 1 if "norm" in name else piece)
        weight_map |= dict.fromkeys(shapes, file)
    (folder / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16"}))
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
