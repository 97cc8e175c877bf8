"""Shrink any default config, by the names of its fields, to one whose model runs in milliseconds."""

import copy
import re
import sys
from functools import cache
from pathlib import Path

from transformers import PreTrainedConfig

from tests.architectures.overrides import OPTIONAL_PARTS, OVERRIDES

# Every width becomes the same number, so sizes that must agree between a tower and its parent still do.
WIDTH = 64
HEADS = 4
HEAD_DIM = WIDTH // HEADS
VOCAB_SIZE = 256
# Text is drawn from these ids, and special tokens are moved above them.
ORDINARY_TOKENS = range(10, 100)
WINDOW = 6
PATCH_SIZE = 4
IMAGE_SIZE = 16

LAYER_COUNT = r"(.*_)?(num|n)_(\w+_)?layers?|(\w+coder_)?layers|depth|num_blocks|num_layers_per_stack"
# The first pattern that matches a field's whole name gives the largest value that the field may keep.
LIMITS = {
    r"num_feat_extract_layers|.*_(ids?|index|rate|base|theta|offset)|num_channels|num_mel_bins|feature_size": None,
    r"(.*_)?vocab_size(_.*)?": VOCAB_SIZE,
    r".*(key_value|kv)_(attention_)?heads|num_query_groups": HEADS // 2,
    r"(.*_)?heads?|num_attention_heads_.*": HEADS,
    r"qk_rope_head_dim|rotary_dim|qk_nope_head_dim": HEAD_DIM // 2,
    # Values are narrower than keys in DeepSeek's latent attention.
    r"v_head_dim": HEAD_DIM // 2,
    r".*head_(dim|size)|.*_d_head|mamba_headdim|kv_channels|d_kv|.*d_state|.*state_size": HEAD_DIM,
    r".*experts_per_tok(en)?|.*top_?k(_experts)?|moe_k|(num|n)_shared_experts": 2,
    r".*experts|zero_expert_num": 4,
    r"n_groups?|num_expert_group|topk_group|mamba_n_groups": 1,
    r".*sliding_window(_size)?|local_attention|attention_window_size|attention_chunk_size": WINDOW,
    r"(mamba_)?chunk_size|num_queries|num_query_tokens|num_codebooks|num_quantizers|num_code_groups": 8,
    r"(spatial_)?patch_size": PATCH_SIZE,
    r"(pretrain_)?image_size": IMAGE_SIZE,
    # A tower's windows are measured in pixels, and the layers that it names must exist.
    r"window_size": IMAGE_SIZE,
    r"fullatt_block_indexes|deepstack_visual_indexes": 1,
    r"num_frames|frames_per_clip": 4,
    r"max_.*(positions|embeddings|seq_len)|n_positions|n_ctx|block_size": 256,
    r"(.*_)?(sizes?|dims?|dimension|channels|width|rank|filters)|d_model|d_ff|dff|n_embd|n_inner|hidden_size_.*": WIDTH,
    r"query_pre_attn_scalar|num_position_embeddings|num_embeddings": WIDTH,
    LAYER_COUNT: 2,
}
# Some default configs leave these unset, although their models need them.
REQUIRED = {
    "vocab_size": VOCAB_SIZE,
    "num_key_value_heads": HEADS // 2,
    "head_dim": HEAD_DIM,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "decoder_start_token_id": 1,
    "image_token_index": VOCAB_SIZE - 1,
    "audio_token_id": VOCAB_SIZE - 2,
}
# The scores of a tiny model are about 1 in size, so only a cap as small as this changes them.
SOFT_CAP = 0.5


def tiny_config(config_class):
    parts = {name: {} for name in OPTIONAL_PARTS.get(config_class.__name__, ())}
    return shrink(config_class(**parts), special_tokens={})


def shrink(config, special_tokens):
    """`special_tokens` maps old ids to new ones, and is shared so that a model and its parts agree on them."""
    fields = {name: value for name, value in config.to_dict().items() if not name.startswith("_")}
    for name in ("model_type", "transformers_version", "dtype", "per_layer_config"):
        fields.pop(name, None)
    parts = {name: part for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}
    tiny = {name: shrink_field(name, value, special_tokens) for name, value in fields.items() if name not in parts}
    keep_each_kind_of_layer(fields, tiny)
    keep_backbone_outputs(tiny)
    switch_on_windows(tiny)
    fit_rotary_embedding(config, tiny)
    if tiny.get("kv_lora_rank"):
        tiny["num_key_value_heads"] = HEADS
        tiny.pop("head_dim", None)
    for name, part in parts.items():
        tiny[name] = shrink(part, special_tokens)
    tiny |= copy.deepcopy(OVERRIDES.get(type(config).__name__, {}))
    derived = {name for name in tiny if isinstance(getattr(type(config), name, None), property)}
    derived -= {"out_indices"}
    return type(config)(**{name: value for name, value in tiny.items() if name not in derived})


def shrink_field(name, value, special_tokens):
    if isinstance(value, list | tuple):
        return type(value)(shrink_field(name, item, special_tokens) for item in value)
    if re.fullmatch(r"att(n|ention)_logit_(soft)?cap(ping)?", name) and value:
        return SOFT_CAP
    if value is None:
        return REQUIRED.get(name)
    if type(value) is not int:
        return value
    if re.fullmatch(r".*_(token|bos|eos|pad|start|end|newline)_(ids?|index)", name) and value >= ORDINARY_TOKENS.start:
        return special_tokens.setdefault(value, ORDINARY_TOKENS.stop + len(special_tokens))
    if re.fullmatch(r"(.*_)?vocab_size", name) and value:
        return VOCAB_SIZE
    if name == "vision_feature_layer":
        return -1
    limit = next((limit for pattern, limit in LIMITS.items() if re.fullmatch(pattern, name)), None)
    if limit == HEADS and value > 1:
        return HEADS
    return value if limit is None else min(value, limit)


def keep_each_kind_of_layer(fields, tiny):
    """Cut lists with an entry for each layer down to one layer of each kind, such as sliding, full and linear."""
    count_name = next((name for name in ("num_hidden_layers", "num_layers", "depth") if name in fields), None)
    count = fields.get(count_name)
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple) and len(value) == count}
    if not lists or count <= 2:
        return
    kinds = list(zip(*lists.values(), strict=True))
    kept = [index for index, kind in enumerate(kinds) if kinds.index(kind) == index][:4]
    if len(kept) == 1:
        kept.append(count - 1)
    tiny[count_name] = len(kept)
    for name in lists:
        tiny[name] = [tiny[name][index] for index in kept]


def keep_backbone_outputs(tiny):
    """A transformer that serves as a backbone needs a layer for each feature map that its parent takes."""
    if tiny.get("out_indices") and "depths" not in tiny and "num_hidden_layers" in tiny:
        tiny["num_hidden_layers"] = count = max(len(tiny["out_indices"]), 2)
        tiny["out_indices"] = list(range(1, count + 1))[-len(tiny["out_indices"]) :]
        tiny.pop("out_features", None)


def switch_on_windows(tiny):
    if tiny.get("use_sliding_window") is False:
        tiny |= {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
        tiny.pop("layer_types", None)


def fit_rotary_embedding(config, tiny):
    """Multimodal RoPE splits a head's frequencies between three axes, and the parts must add up."""
    if tiny.get("partial_rotary_factor") not in (None, 0, 1):
        tiny["partial_rotary_factor"] = 0.5
    rope = tiny.get("rope_parameters") or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if parameters.get("partial_rotary_factor") not in (None, 0, 1):
            parameters["partial_rotary_factor"] = 0.5
    if "rope_theta" in rope and "vocab_size" in tiny and uses_multimodal_rope(type(config)):
        quarter = int(HEAD_DIM * rope.get("partial_rotary_factor", 1)) // 8
        rope["mrope_section"] = [2 * quarter, quarter, quarter]


@cache
def uses_multimodal_rope(config_class):
    folder = Path(sys.modules[config_class.__module__].__file__).parent
    return any("mrope_section" in path.read_text("utf-8") for path in folder.glob("modeling_*.py"))
