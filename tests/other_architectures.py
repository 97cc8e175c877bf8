"""Tiny random models of architectures that are none of the families."""

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from tests.model_tester import VOCAB_SIZE, randomized
from transformers_fa2.models import FAMILIES

SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
DECODER = {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}


def eager_model(model_type, auto_class=AutoModelForCausalLM, **settings):
    assert model_type not in FAMILIES, f"{model_type} is a family now, so its tests need another architecture."
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | TOKENS | settings)
    experts = {"experts_implementation": "eager"} if "num_local_experts" in settings else {}
    return randomized(auto_class.from_config(config, attn_implementation="eager", **experts))


def exaone4():
    return eager_model("exaone4", **DECODER, **LAYER_TYPES, sliding_window=3)


def vaultgemma():
    return eager_model("vaultgemma", **DECODER, **LAYER_TYPES, sliding_window=3, attn_logit_softcapping=0.5)


def gpt_oss():
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2}
    return eager_model("gpt_oss", **DECODER, **LAYER_TYPES, **experts, sliding_window=3)


def gpt2():
    return eager_model("gpt2")


def gpt_neo():
    return eager_model("gpt_neo", num_layers=2, attention_types=[[["global", "local"], 1]], window_size=3)


def modernbert():
    return eager_model("modernbert", AutoModel, intermediate_size=96, local_attention=4, global_attn_every_n_layers=2)
