"""How large a checkpoint's parts may be: a little above the largest released, so that a refusal is quick and small."""

CONFIG_BYTES = 16_000_000
"""Configs that list the format of each expert have several MB."""
INDEX_BYTES = 48_000_000
HEADER_BYTES = 48_000_000
"""Of all shards together."""
ENTRY_BYTES = 65_536
"""Of one tensor's entry in a header, which usually has about 80."""
TENSORS = 320_000
"""Kimi-K2 has 69,120 expert matrices, and a format stores up to four tensors for each."""
JSON_ITEMS = TENSORS + 80_000
JSON_DEPTH = 32
GGUF_ENTRIES = 20_000
"""Tensors and keys. Its experts are stacks, so a model has a few thousand."""
GGUF_ITEMS = 1_500_000
"""In the lists of its metadata: a token, its type and its score, and the merges."""
GGUF_TOKEN_CHARACTERS = 1024
GGUF_SQUARED_TOKEN_CHARACTERS = 200_000_000
"""The sum of each token's length squared, which is what trying every cut of every token costs."""
SHARDS = 10_000
AXES = 8
PATTERN_CHARACTERS = 64_000
"""Of all the globs or regular expressions in the ignore list of a weight format."""

LAYERS = 384
"""Llama 3.1 405B has 126, and merges of it have more."""
HEADS_OR_EXPERTS = 1024
HEAD_DIM_OR_RANK = 1 << 16
WIDTH = 1 << 24
ANY_INTEGER = 2**31 - 1

_KEYS = {
    LAYERS: (
        "num_hidden_layers",
        "vt_num_hidden_layers",
        "depth",
        "num_nextn_predict_layers",
        "num_mtp_layers",
        "num_mtp_modules",
        "mtp_num_hidden_layers",
        "hc_sinkhorn_iters",
        "hc_mult",
        "linear_conv_kernel_dim",
        "short_conv_kernel_size",
        "num_kv_shared_layers",
        "mamba_d_conv",
        "mamba_expand",
        "conv_kernel",
        "conv_L_cache",
    ),
    HEADS_OR_EXPERTS: (
        "num_attention_heads",
        "vt_num_attention_heads",
        "num_heads",
        "num_key_value_heads",
        "index_n_heads",
        "linear_num_key_heads",
        "linear_num_value_heads",
        "linear_num_heads",
        "num_global_key_value_heads",
        "o_groups",
        "mamba_n_heads",
        "mamba_num_heads",
        "mamba_n_groups",
        "n_groups",
        "n_routed_experts",
        "num_experts",
        "num_local_experts",
        "n_shared_experts",
        "num_experts_per_tok",
        "n_group",
        "topk_group",
        "patch_size",
        "temporal_patch_size",
        "spatial_merge_size",
        "in_channels",
        "pos_emb_height",
        "pos_emb_width",
        "init_pos_emb_height",
        "init_pos_emb_width",
    ),
    HEAD_DIM_OR_RANK: (
        "head_dim",
        "global_head_dim",
        "linear_head_dim",
        "sparse_index_dim",
        "index_topk_blocks",
        "sparse_topk_blocks",
        "hidden_size_per_layer_input",
        "image_size",
        "rotary_dim",
        "index_head_dim",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "v_head_dim",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "q_lora_rank",
        "kv_lora_rank",
        "o_lora_rank",
        "attention_head_dim",
        "mamba_head_dim",
        "mamba_d_state",
        "ssm_state_size",
        "state_size",
        "index_topk",
    ),
    WIDTH: (
        "vocab_size",
        "hidden_size",
        "vt_hidden_size",
        "intermediate_size",
        "vt_intermediate_size",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
        "dense_intermediate_size",
        "intermediate_size_mlp",
        "routed_expert_hidden_size",
        "moe_latent_size",
        "moe_shared_expert_intermediate_size",
        "mamba_d_ssm",
        "block_ff_dim",
        "block_multiple_of",
        "group_size",
    ),
}
BY_KEY = {key: limit for limit, keys in _KEYS.items() for key in keys}
"""The largest value of each integer in config.json that sizes something."""
