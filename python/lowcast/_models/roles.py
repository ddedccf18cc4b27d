"""What a tensor is for, as far as its name tells."""

import re
from collections.abc import Iterable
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
    r"|vocab_projector|predictions\.decoder|^head|^classifier|^score",
)
TOWER = _rule(
    "vision or audio tower, or its projector",
    r"visual\w*|vision\w*|\w+_vision|vit|vpm|apm|image_\w+|video_\w+|audio\w*|\w+_audio|sound_\w+"
    r"|speech_\w+|\w*projector|connector|merger|resampler|aligner|qformer|mlp1|talker|token2wav"
    r"|code2wav",
    with_children=True,
)
PREDICTOR = _rule("multi-token prediction", r"mtp|mtp_layers|eh_proj", with_children=True)
ROUTER = _rule("router", r"gate|router|shared_expert_gate", with_children=True)
NEEDED_IN_FLOAT = _rule(
    "loaders need it in float", r"kv_b_proj|wkv_b|dt_proj|indexer\.wk|indexer\.weights_proj"
)
RULES = (HEAD, TOWER, PREDICTOR, ROUTER, NEEDED_IN_FLOAT)
_EMBEDDING = re.compile(r"embed|(^|\.)(wte|wpe|tok_emb|shared|relative_attention_bias)$")

# The projections that loaders fuse into one matrix, and the names that they give it.
_FUSED = {
    "q_proj k_proj v_proj": "qkv_proj kv_proj",
    "query key value": "qkv_proj",
    "q k v": "qkv_proj",
    "wq wk wv": "wqkv",
    "q_lin k_lin v_lin": "qkv_proj",
    "linear_q linear_k linear_v": "",
    "query_proj key_proj value_proj": "",
    "to_q to_k to_v": "qkv_proj",
    "Wq Wk Wv": "",
    "wq_du wk_dv wv_dv wr_du": "",
    "fc11 fc12": "gate_up_proj",
    "gate_proj up_proj": "gate_up_proj",
    "w1 w3": "w13 gate_up_proj",
    "c_fc_0 c_fc_1": "gate_up_proj",
    "wi_0 wi_1": "",
    "q_a_proj kv_a_proj_with_mqa": "fused_qkv_a_proj",
    "wq_a wkv wkv_a_with_mqa": "fused_wqa_wkv",
    "in_proj_qkv in_proj_z": "in_proj_qkvz",
    "in_proj_b in_proj_a": "in_proj_ba",
}
_FIRST_PARTNER = {name: names.split()[0] for names in _FUSED for name in names.split()}
_FUSED_NAMES = {name: fused.split() for names, fused in _FUSED.items() for name in names.split()}


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Projections that a file holds already fused.
QUERY_KEY_VALUE = _names("qkv_proj qkv query_key_value wqkv Wqkv W_pack c_attn att_proj w_qkv")
GATE_UP = _names("gate_up_proj up_gate_proj ff_proj")
KEY_OR_VALUE = _names("k_proj v_proj wk wv")

# How tensor parallelism divides each projection. Those in neither set are whole on every device.
SPLIT_BY_COLUMNS = _names(
    "o_proj out_proj down_proj w2 fc2 dense dense_4h_to_h c_proj o wo Wo wo_b out_lin lin2 fc_out "
    "proj linear2 linear_2 linear_fc2 linear_out output output_dense output_proj ffn_output "
    "dense2 layer_2 ff1 ff_out attn_out to_out wo_ud proj_down x_proj pwconv2 pointwise_conv2 "
    "pointwise_lin2 ffw_layer_2 linear_end"
)
_NOT_SPLIT = _names(
    "q_a_proj kv_a_proj_with_mqa wq_a wq_b wkv wkv_a_with_mqa f_a_proj g_a_proj reduction "
    "relative_k_proj linear_pos"
)
SPLIT_BY_ROWS = (
    (_FIRST_PARTNER.keys() - _NOT_SPLIT)
    | QUERY_KEY_VALUE
    | GATE_UP
    | _names(
        "q_b_proj in_proj in_proj_qkvz in_proj_ba fc1 c_fc dense_h_to_4h wi Wi lin1 fc_in "
        "linear1 linear_1 linear_fc1 intermediate intermediate_dense ffn dense1 layer_1 ff0 "
        "kv_proj to_kv wo_a f_b_proj g_b_proj linear_x linear_y receptance proj_up proj_up_gate "
        "query_global key_global value_global pwconv1 pointwise_conv1 pointwise_lin1 ffw_layer_1 "
        "linear_start"
    )
)
_PROJECTIONS = SPLIT_BY_COLUMNS | SPLIT_BY_ROWS | _NOT_SPLIT

_MOST_DRAFT_BLOCKS = 4
_IN_NUMBERED_BLOCK = re.compile(r"(^|\.)\d+\.")
ROUTED_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)$")


def draft_blocks(depth: int | None) -> Rule:
    """The numbered blocks past the model's last, which some families use to predict further."""
    numbers = "|".join(str(depth + more) for more in range(_MOST_DRAFT_BLOCKS)) if depth else "(?!)"
    return _rule(PREDICTOR.reason, rf"layers\.({numbers})", with_children=True)


def last_part(module: str) -> str:
    return module.rpartition(".")[2]


def rule_for(module: str, rules: Iterable[Rule] = RULES) -> Rule | None:
    return next((rule for rule in rules if rule.pattern.match(module)), None)


def is_projection(module: str, more_endings: Iterable[str] = ()) -> bool:
    # Outside the blocks, a `dense` or an `out_proj` belongs to a pooler or a classifier.
    is_known = last_part(module) in _PROJECTIONS or ends_with(module, more_endings)
    return is_known and bool(_IN_NUMBERED_BLOCK.search(module))


def ends_with(module: str, endings: Iterable[str]) -> bool:
    return any(module.endswith(f".{ending}") for ending in endings)


def fused_names(module: str) -> list[str]:
    """What loaders may call the matrix that they fuse this one into."""
    parent, _, name = module.rpartition(".")
    return [f"{parent}.{fused}" for fused in _FUSED_NAMES.get(name, ())]


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.search(module))


def fusion_key(module: str) -> str:
    """The same for all modules that a loader turns into one, and which so need one scheme."""
    if expert := ROUTED_EXPERT.match(module):
        return expert[1]
    return scale_key(module)


def scale_key(module: str) -> str:
    """The same for all modules that a loader gives one global scale: as fused, within an expert."""
    parent, _, name = module.rpartition(".")
    return f"{parent}.{_FIRST_PARTNER.get(name, name)}"


def natural_order(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)
