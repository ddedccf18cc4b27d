"""What a tensor is for, as far as its name tells."""

import fnmatch
import re
from collections.abc import Callable
from typing import NamedTuple

WEIGHT = ".weight"


class Rule(NamedTuple):
    """Modules that stay in float. `pattern` also goes into the config, for loaders to match."""

    reason: str
    pattern: re.Pattern[str]


def _rule(reason: str, names: str, *, with_children: bool = False) -> Rule:
    # Loaders rename modules, mostly at their start, so no pattern depends on that.
    return Rule(reason, re.compile(rf"(.*\.)?({names})" + (r"(\..*)?$" if with_children else "$")))


# A tied head is in no file, but loaders build it as a Linear all the same.
HEAD = _rule(
    "output head",
    r"lm_head|lm_head\.\w+|shared_head\.head|embed_out|proj_out|output_projection"
    r"|vocab_projector|predictions\.decoder",
)
TOWER = _rule(
    "vision or audio tower, or its projector",
    r"visual\w*|vision\w*|\w+_vision|vit|vpm|apm|image_\w+|video_\w+|audio\w*|\w+_audio|sound_\w+"
    r"|speech_\w+|\w*projector|connector|merger|resampler|aligner|qformer|mlp1|talker|token2wav"
    r"|code2wav",
    with_children=True,
)
PREDICTOR = _rule("multi-token prediction", r"mtp|mtp_layers|eh_proj", with_children=True)
RULES = (
    HEAD,
    TOWER,
    PREDICTOR,
    _rule("router", r"gate|gate\.wg|router|router\.\w+|shared_expert_gate"),
    _rule("loaders need it in float", r"kv_b_proj|indexer\.wk|indexer\.weights_proj"),
)
_EMBEDDING = re.compile(r"embed|(^|\.)(wte|wpe|shared|relative_attention_bias)$")

# The projections that loaders fuse into one matrix.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv"),
    ("q_lin", "k_lin", "v_lin"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST_PARTNER = {name: partners[0] for partners in _FUSED for name in partners}

# How tensor parallelism divides each projection. Those in neither set are whole on every device.
SPLIT_BY_COLUMNS = frozenset(
    {"o_proj", "out_proj", "down_proj", "w2", "fc2", "dense", "dense_4h_to_h", "c_proj"}
    | {"o", "wo", "Wo", "out_lin", "lin2", "fc_out"}
)
_NOT_SPLIT = frozenset({"q_a_proj", "kv_a_proj_with_mqa", "wq_b"})
SPLIT_BY_ROWS = frozenset(
    (_FIRST_PARTNER.keys() - _NOT_SPLIT)
    | {"qkv_proj", "query_key_value", "wqkv", "Wqkv", "W_pack", "c_attn", "q_b_proj"}
    | {"gate_up_proj", "in_proj_qkvz", "in_proj_ba"}
    | {"fc1", "c_fc", "dense_h_to_4h", "wi", "Wi", "lin1", "fc_in"}
)
_PROJECTIONS = SPLIT_BY_COLUMNS | SPLIT_BY_ROWS | _NOT_SPLIT

_IN_NUMBERED_BLOCK = re.compile(r"(^|\.)\d+\.")
ROUTED_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)$")


def last_part(module: str) -> str:
    return module.rpartition(".")[2]


def rule_for(module: str) -> Rule | None:
    return next((rule for rule in RULES if rule.pattern.match(module)), None)


def is_projection(module: str) -> bool:
    # Outside the blocks, a `dense` or an `out_proj` belongs to a pooler or a classifier.
    return last_part(module) in _PROJECTIONS and bool(_IN_NUMBERED_BLOCK.search(module))


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.search(module))


def fusion_key(module: str) -> str:
    """The same for all modules that a loader turns into one, and which so need one scheme."""
    if expert := ROUTED_EXPERT.match(module):
        return expert[1]
    parent, _, name = module.rpartition(".")
    return f"{parent}.{_FIRST_PARTNER.get(name, name)}"


def compile_ignore(pattern: str) -> Callable[[str], object]:
    """A test of module names: `re:` and a regular expression, or else parts with wildcards."""
    if pattern.startswith("re:"):
        try:
            return re.compile(pattern.removeprefix("re:")).match
        except re.error as error:
            raise ValueError(f"ignore {pattern!r}: not a regular expression: {error}") from None
    parts = pattern.removesuffix(WEIGHT).strip(".")
    glob = re.compile(fnmatch.translate(f"*.{parts}.*"))
    return lambda module: glob.match(f".{module}.")


def natural_order(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
