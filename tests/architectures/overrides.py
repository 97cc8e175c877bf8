"""What the general rules of `tiny_configs` cannot guess, by the name of the config's class.

The numbers follow from the tiny sizes there: a width of 64, in four heads of 16.
"""

# Mamba's heads must add up to twice the model's width.
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
# Zamba attends over the hidden states joined to the embeddings, and shares that block between layers.
ZAMBA = {
    "num_hidden_layers": 3,
    "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    "attention_hidden_size": 128,
    "attention_head_dim": 32,
    "num_key_value_heads": 4,
}
NO_GROUPED_QUERIES = {"num_key_value_heads": 4}
IMAGE_VOCABULARY = {"vocabulary_map": {"<image>": 200, "<|extra_200|>": 201, "IMGIMGAZ": 202}}
ONE_TILE = {"image_grid_pinpoints": [[16, 16]]}
CODEC = {"num_filters": 4, "upsample_groups": 64}


def rope(**parameters):
    return {"rope_type": "default", "rope_theta": 10000.0, **parameters}


# The parts that a default config leaves out.
OPTIONAL_PARTS = {"Gemma4Config": ["vision_config"], "Gemma4UnifiedConfig": ["vision_config"]}

# The fields that are set after shrinking.
OVERRIDES = {
    "AriaConfig": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "ASTConfig": {"max_length": 64, "num_mel_bins": 32},
    "BambaConfig": {**MAMBA, "attn_layer_indices": [1]},
    "ChameleonConfig": IMAGE_VOCABULARY,
    "CohereCompassTextConfig": {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {kind: rope(mrope_section=[4, 2, 2]) for kind in ("sliding_attention", "full_attention")},
    },
    "DacConfig": {"encoder_hidden_size": 4},
    "DbrxAttentionConfig": {"rope_theta": 10000.0, "clip_qkv": 8.0},
    "DeepseekOcr2TextConfig": {"mlp_layer_types": ["dense", "sparse"]},
    "DoryConfig": {
        "num_hidden_layers": 6,
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
    },
    "Emu3Config": IMAGE_VOCABULARY,
    "Emu3VQVAEConfig": {"channel_multiplier": [1, 1], "num_res_blocks": 1},
    "EncodecConfig": {"num_filters": 4},
    "Ernie4_5_VLMoeTextConfig": {"rope_parameters": rope(mrope_section=[3, 3, 2])},
    "EsmConfig": {"pad_token_id": 1, "mask_token_id": 2},
    "EsmcConfig": NO_GROUPED_QUERIES,
    "FalconH1Config": {**MAMBA, "mamba_d_ssm": 128},
    "GPTNeoConfig": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "Gemma3Config": {"mm_tokens_per_image": 4},
    "Gemma4TextConfig": {"use_bidirectional_attention": "vision"},
    "GraniteMoeHybridConfig": {**MAMBA, "layer_types": ["linear_attention", "full_attention"]},
    "HrmTextConfig": {"num_layers_per_stack": None},
    "JambaConfig": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "JanusVQVAEConfig": {"channel_multiplier": [1, 1], "num_res_blocks": 1},
    "Lfm2MoeConfig": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "LlavaNextConfig": ONE_TILE,
    "LlavaNextVideoConfig": ONE_TILE,
    "LlavaOnevisionConfig": ONE_TILE,
    "LongcatFlashConfig": {"head_dim": 8},
    "LwDetrViTConfig": {"image_size": 64},
    "MimiConfig": CODEC,
    "MimiEncoderConfig": CODEC,
    "MoonshineConfig": {"encoder_num_key_value_heads": 4, "decoder_num_key_value_heads": 4},
    "MoonshineStreamingConfig": NO_GROUPED_QUERIES,
    "MuseGlimmerConfig": {"out_hidden_size": 256},
    "Qwen2_5OmniThinkerConfig": {"vision_start_token_id": 200},
    "Qwen3OmniMoeThinkerConfig": {"vision_start_token_id": 200},
    "Qwen3OmniMoeTalkerTextConfig": {"shared_expert_intermediate_size": 64},
    "RecurrentGemmaConfig": {"block_types": ["recurrent", "attention"]},
    "Sam2HieraDetConfig": {
        "hidden_size": 16,
        "image_size": [128, 128],
        "blocks_per_stage": [1, 1, 2, 1],
        "embed_dim_per_stage": [16, 32, 64, 128],
        "num_attention_heads_per_stage": [1, 2, 4, 8],
        "window_size_per_stage": [8, 4, 4, 2],
        "global_attention_blocks": [3],
    },
    "UnlimitedOcrTextConfig": NO_GROUPED_QUERIES,
    "VJEPA2Config": {"crop_size": 16},
    "XCLIPVisionConfig": {"num_frames": 3},
    "XmodConfig": {"default_language": "en_XX"},
    "Zamba2Config": {**ZAMBA, "hybrid_layer_ids": [0, 2], "mamba_headdim": 32, "num_query_groups": 4},
    "ZambaConfig": ZAMBA,
}
