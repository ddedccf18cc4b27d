"""The share of a fit that more nodes cannot shorten, and from it an estimate for DeepSeek-V3.

One block has all 256 experts, a quarter of each width and a quarter of the tokens. So each of its
products has 1/64 of the real one's work, and each message has 1/16 of its bytes.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers

import checkpoint_data
import processes
from lowcast import _cli
from lowcast._models.roles import ROUTED_EXPERT
from lowcast.checkpoint._fitting import block
from lowcast.checkpoint._methods import calibrated
from lowcast.checkpoint._with_data import blocks, fitter, results, state
from report import Row

TOKENS = 32_768 // 4
_WORK, _BYTES = 4**3, 4**2
_HIDDEN, _INNER, _QUERY, _LATENT, _HEADS = 7168 // 4, 2048 // 4, 1536 // 4, 512 // 4, 128 // 4
_EXPERTS = 256
_ON_ONE_THREAD = f"""
import os, sys
os.environ.update(LOWCAST_NUM_THREADS="1", OMP_NUM_THREADS="1")
sys.path.insert(0, {str(Path(__file__).parent)!r})
import cluster_scaling
cluster_scaling.main()
"""

# What the estimate takes as given. Its three dense blocks count as if they had experts.
_BLOCKS, _SOURCE_BYTES, _OUTPUT_BYTES = 61, 689e9, 370e9
_CORES_PER_NODE = 32
_BYTES_PER_SECOND = 2e9
_HELD_OUT_BATCHES = 3


class Times(NamedTuple):
    """CPU seconds of one thread."""

    block: float
    serial: float
    held_out: float
    plain: float
    fitted_share: float


def write_quarter_block(folder: Path, tokenizer: Path) -> Path:
    words = transformers.AutoTokenizer.from_pretrained(tokenizer)
    config = transformers.DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"],
        num_hidden_layers=1,
        first_k_dense_replace=0,
        vocab_size=len(words),
        hidden_size=_HIDDEN,
        moe_intermediate_size=_INNER,
        q_lora_rank=_QUERY,
        kv_lora_rank=_LATENT,
        num_attention_heads=_HEADS,
        num_key_value_heads=_HEADS,
        n_routed_experts=_EXPERTS,
    )
    own: checkpoint_data.Shapes = {
        "input_layernorm.weight": (_HIDDEN,),
        "post_attention_layernorm.weight": (_HIDDEN,),
        "self_attn.q_a_proj.weight": (_QUERY, _HIDDEN),
        "self_attn.q_a_layernorm.weight": (_QUERY,),
        "self_attn.q_b_proj.weight": (192 * _HEADS, _QUERY),
        "self_attn.kv_a_proj_with_mqa.weight": (_LATENT + 64, _HIDDEN),
        "self_attn.kv_a_layernorm.weight": (_LATENT,),
        "self_attn.kv_b_proj.weight": (256 * _HEADS, _LATENT),
        "self_attn.o_proj.weight": (_HIDDEN, 128 * _HEADS),
        "mlp.gate.weight": (_EXPERTS, _HIDDEN),
        "mlp.gate.e_score_correction_bias": (_EXPERTS,),
    }
    for expert in ("shared_experts", *(f"experts.{number}" for number in range(_EXPERTS))):
        own |= {f"mlp.{expert}.{kind}_proj.weight": (_INNER, _HIDDEN) for kind in ("gate", "up")}
        own[f"mlp.{expert}.down_proj.weight"] = _HIDDEN, _INNER
    shapes = {f"model.layers.0.{name}": shape for name, shape in own.items()}
    shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), (len(words), _HIDDEN))
    shapes["model.norm.weight"] = (_HIDDEN,)
    checkpoint_data.write(folder, [shapes], json.loads(config.to_json_string()))
    words.save_pretrained(folder)
    return folder


def time_parts(*arguments: object) -> Times:
    """Of `lowcast quantize` with these, in a process of one thread."""
    found, _, seconds = processes.python(_ON_ONE_THREAD, *arguments).printed.rpartition("\n")
    layers = json.loads(found)["layers"]
    fitted = sum(layer["fitted"] for layer in layers) / len(layers)
    return Times(**json.loads(seconds), fitted_share=fitted)


def measured(times: Times, sent_bytes: int) -> Iterator[Row]:
    yield "One block", "Measured"
    yield "Layers that had enough tokens to be fitted", f"{times.fitted_share:.0%}"
    yield "Fitting, CPU s", f"{times.block:.0f}"
    yield "The serial share of that", f"{times.serial / times.block:.1%}"
    yield "Measuring on held-out text, with the head, CPU s", f"{times.held_out:.0f}"
    yield "Converting without data, CPU s", f"{times.plain:.1f}"
    yield "Sent between two workers, MB", f"{sent_bytes / 1e6:.0f}"


def estimate(times: Times, sent_bytes: int) -> Iterator[Row]:
    yield "Nodes", "Without data, minutes (estimate)", "With data, hours (estimate)"
    for nodes in (1, 8, 32):
        files = (_SOURCE_BYTES + _OUTPUT_BYTES) / _BYTES_PER_SECOND
        plain = (_BLOCKS * _BYTES * times.plain / _CORES_PER_NODE + files) / nodes
        work = times.serial + (times.block - times.serial) / nodes
        work += times.held_out / min(nodes, _HELD_OUT_BATCHES)
        # Each node reads the source to fit it and to measure it, and then the fitted codes.
        moved = 2 * _SOURCE_BYTES + 2 * _OUTPUT_BYTES + (nodes > 1) * _BLOCKS * _BYTES * sent_bytes
        fit = _BLOCKS * _WORK * work / _CORES_PER_NODE + moved / _BYTES_PER_SECOND
        yield str(nodes), f"{plain / 60:.1f}", f"{(fit + 2 * plain) / 3600:.1f}"


def main() -> None:
    """Serial is what each worker repeats, and what one does while the others wait."""
    seconds: dict[str, float] = defaultdict(float)

    def watch(
        owner: Any, name: str, part: str, counts: Callable[..., object] | None = None
    ) -> None:
        def timed(*arguments: Any, **options: Any) -> Any:
            start = time.process_time()
            result = plain(*arguments, **options)
            if counts is None or counts(*arguments):
                seconds[part] += time.process_time() - start
            return result

        plain = getattr(owner, name)
        setattr(owner, name, timed)

    watch(blocks, "_fit_share", "block")
    watch(results.FittedModel, "held_out", "held_out")
    watch(fitter, "rehearse", "plain")
    for name in ("Probe", "find_stages", "find_feeders", "rescale_stage"):
        watch(block, name, "serial")
    watch(state.State, "finish_block", "serial")
    watch(calibrated, "factor_inputs", "serial", lambda x, *_: not ROUTED_EXPERT.match(x.module))
    watch(calibrated, "calibrated", "serial", lambda *arguments: arguments[-1] is not None)
    assert _cli.main(["quantize", *sys.argv[1:], "--json"]) == 0
    print(json.dumps(seconds))
