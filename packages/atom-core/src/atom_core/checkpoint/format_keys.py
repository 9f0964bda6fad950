"""The keys that each quantizer writes. One that is not listed might change what the stored bytes mean, and is refused.

A listed key is read in `formats`, or it is one of these:
- It records how the weights were found, as a calibration set or a damping does.
- It picks another program's kernels.
- It repeats what the stored tensors show, such as which modules are quantized.
- It allows activations or a cache to be rounded, and ATOM keeps them more exact.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from atom_core.checkpoint.config import Config


@dataclass(frozen=True)
class KnownKeys:
    """Those of one section of a `quantization_config`."""

    names: str
    """The keys that may have any value, with blanks between them."""
    only: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The keys that must have one of these values."""

    def check(self, section: Config) -> None:
        """An unknown key passes if it is null, false or empty, since it then turns nothing on."""
        section.require(self.only)
        known = {*self.names.split(), *self.only}
        for key, value in section.values.items():
            if key not in known and value:
                reason = "ATOM does not know that setting. If it only records how the weights were made, remove it"
                raise section.invalid(key, reason)


_ANY_METHOD = "quant_method modules_to_not_convert ignored_layers dequantize producer "
_CACHE = "kv_cache_scheme kv_cache_quant_algo kv_cache_dtype "
_MODELOPT = "quant_algo quantized_layers config_groups group_size exclude_modules ignore "

_CALIBRATION = """
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware hyb_act mse v2 v2_alpha gptaq foem
    dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs block_name_to_quantize
    module_name_preceding_first_block modules_in_block_to_quantize model_name_or_path model_file_base_name
    meta method device pack_impl offload_to_disk offload_to_disk_path lm_head """
# auto-round adds these to the files that it exports as GPTQ or AWQ.
_TUNING = """
    autoround_version provider iters lr minmax_lr nsamples n_samples seqlen train_bs nblocks n_blocks amp scale_dtype
    gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    use_quant_input quant_block_list to_quant_block_names enable_alg_ext
    act_bits act_data_type act_dynamic act_group_size act_sym """
_KERNELS = """
    backend use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length
    do_fuse fuse_max_seq_len modules_to_fuse """
_WORDS = _ANY_METHOD + _CALIBRATION + _TUNING + _KERNELS + "bits group_size sym desc_act format checkpoint_format "
_WORD_VALUES = {"pack_dtype": ("int32", "torch.int32"), "data_type": ("int",)}

GPTQ_OVERRIDE = KnownKeys(_CALIBRATION + "bits group_size sym desc_act", _WORD_VALUES)
MODELOPT = KnownKeys(_ANY_METHOD + _CACHE + _MODELOPT + "quantization quant_library")

COMPRESSED_GROUP = KnownKeys("targets format weights input_activations output_activations")
COMPRESSED_WEIGHTS = KnownKeys(
    "type num_bits symmetric strategy group_size block_structure scale_dtype zp_dtype observer observer_kwargs",
    {"dynamic": (False,), "actorder": ("group", "dynamic", "weight", "static", True, False)},
)

QUARK_EXPORT = KnownKeys("weight_format pack_method kv_cache_group min_kv_scale weight_merge_groups")
QUARK_LAYER = KnownKeys("weight input_tensors output_tensors target_device")
QUARK_WEIGHT = KnownKeys(
    """dtype qscheme ch_axis group_size block_size scale_format scale_type scale_calculation_mode zero_point_type
    round_method observer_cls enable_buffer_reuse max_input_numel""",
    {"symmetric": (True,), "is_dynamic": (False,)},
)
QUARK_ALGORITHMS = ("smooth", "smoothquant", "autosmoothquant", "awq", "gptq", "gptaq", "autoround", "qronos")
"""Those that leave nothing to do but multiply by the stored weights."""

BY_METHOD = {
    "awq": KnownKeys(_WORDS + "w_bit q_group_size zero_point version", _WORD_VALUES | {"desc_act": (False,)}),
    "compressed-tensors": KnownKeys(
        _ANY_METHOD
        + _CACHE
        + """config_groups format ignore quantization_status global_compression_ratio sparsity_config transform_config
        version run_compressed use_optimized_inference"""
    ),
    "fbgemm_fp8": KnownKeys(_ANY_METHOD + "activation_scale_ub"),
    "fp8": KnownKeys(
        _ANY_METHOD
        + _CACHE
        + _MODELOPT
        + """fmt weight_block_size activation_scheme modules_to_convert packed_modules_mapping export
        weight_per_tensor act_per_tensor is_checkpoint_fp8_serialized moe_quant_algo""",
        {"scale_fmt": ("float", "ue8m0"), **dict.fromkeys(("expert_dtype", "store_dtype"), ("fp8", "fp4", "mxfp4"))},
    ),
    "gguf": KnownKeys(_ANY_METHOD + "gguf_file"),
    "gptq": KnownKeys(_WORDS + "dynamic is_marlin_format", _WORD_VALUES),
    "mxfp4": KnownKeys(_ANY_METHOD),
    "quark": KnownKeys(
        _ANY_METHOD
        + """global_quant_config layer_quant_config layer_type_quant_config exclude export algo_config version
        kv_cache_quant_config kv_cache_post_rope softmax_quant_spec quant_mode pack_method packed_modules_mapping"""
    ),
}
