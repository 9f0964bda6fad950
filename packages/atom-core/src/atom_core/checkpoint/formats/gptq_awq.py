"""GPTQ and AWQ. Their matrices are stored with their inputs first, in 32-bit words of 4 or 8 bits a weight.

GPTQ packs a word along the inputs, and AWQ along the outputs. Both pack their zero points along the outputs.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch, Shape
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats.config_keys import COMMON_KEYS, KnownKeys
from atom_core.checkpoint.formats.stored_matrix import StoredMatrix
from atom_core.checkpoint.formats.weight_format import Packing, WeightFormat, unsupported
from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.errors import cannot_load
from atom_core.kernels.bits import BitSelection, bit_indices, widened
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.features import Feature
from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.layout import MemoryLayout
from atom_core.kernels.matrix import BLOCK_UNIT, Matrix

_CALIBRATION = """
    damp_percent damp_auto_increment static_groups true_sequential act_group_aware hyb_act mse v2 v2_alpha gptaq foem
    dataset tokenizer batch_size pad_token_id model_seqlen cache_block_outputs block_name_to_quantize
    module_name_preceding_first_block modules_in_block_to_quantize model_name_or_path model_file_base_name
    meta method device pack_impl offload_to_disk offload_to_disk_path lm_head """
# auto-round adds these to the files that it exports as GPTQ or AWQ.
TUNING_KEYS = """
    autoround_version provider iters lr minmax_lr nsamples n_samples seqlen train_bs nblocks n_blocks amp scale_dtype
    gradient_accumulate_steps low_gpu_mem_usage enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    use_quant_input quant_block_list to_quant_block_names enable_alg_ext
    act_bits act_data_type act_dynamic act_group_size act_sym """
_KERNELS = """
    backend use_exllama disable_exllama exllama_config use_cuda_fp16 max_input_length
    do_fuse fuse_max_seq_len modules_to_fuse """
_LAYOUT = "bits group_size sym desc_act format checkpoint_format "
SHARED_KEYS = COMMON_KEYS + _CALIBRATION + TUNING_KEYS + _KERNELS + _LAYOUT
SHARED_VALUES = {"pack_dtype": ("int32", "torch.int32"), "data_type": ("int",)}

_GPTQ_OVERRIDE_KEYS = KnownKeys(_CALIBRATION + "bits group_size sym desc_act", SHARED_VALUES)
AWQ_KEYS = KnownKeys(SHARED_KEYS + "w_bit q_group_size zero_point version", SHARED_VALUES | {"desc_act": (False,)})
GPTQ_KEYS = KnownKeys(SHARED_KEYS + "dynamic is_marlin_format", SHARED_VALUES)

# The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def read_awq_config(section: Config) -> WeightFormat:
    """AutoAWQ's own file, transformers and GPTQModel spell its keys in three ways."""
    bits = section.integer(section.first_of("w_bit", "bits"))
    layouts = {section.text(key, "gemm").lower() for key in ("version", "format", "checkpoint_format")}
    if section.text("backend", "") == "llm-awq":
        layouts.add("llm-awq")
    if bits != 4 or layouts != {"gemm"}:
        raise unsupported(f"awq {' '.join(layouts - {'gemm'}) or 'gemm'} in {bits} bits")
    group_size = _group_size(section, section.first_of("q_group_size", "group_size"), "awq")
    symmetric = False if section.flag("zero_point", True) else None
    return WeightFormat(packing=Packing("awq", bits, group_size, symmetric))


def read_gptq_config(section: Config) -> WeightFormat:
    """Version 1 stores each zero point less one."""
    bits = section.integer("bits")
    layout = section.text(section.first_of("checkpoint_format", "format"), "gptq").lower()
    if section.flag("is_marlin_format", False):
        layout = "marlin"
    if bits not in (4, 8) or layout not in ("gptq", "gptq_v2"):
        raise unsupported(f"gptq ({layout}) in {bits} bits")
    for key in ("rotation", "adapter"):
        if section.values.get(key):
            raise unsupported(f"gptq with {key}")
    group_size = _group_size(section, "group_size", "gptq")
    packing = Packing(
        "gptq",
        bits,
        group_size,
        symmetric=_gptq_symmetry(section),
        reordered=section.flag("desc_act", False) and group_size is not None,
        zeros_less_one=layout == "gptq",
    )
    return WeightFormat(packing=packing)


def _gptq_symmetry(section: Config) -> bool | None:
    """GPTQModel's `dynamic` overrides settings by module. The tensors show the bits, the groups and their order."""
    dynamic = section.section("dynamic")
    overrides = [dynamic.section(pattern) for pattern in dynamic.values if dynamic.values[pattern]]
    for override in overrides:
        _GPTQ_OVERRIDE_KEYS.check(override)
    return shared_symmetry(section, overrides)


def shared_symmetry(section: Config, overrides: Sequence[Config]) -> bool | None:
    """The config's `sym`, or None if it has none or some module's differs."""
    stated = {one.flag("sym") for one in (section, *overrides) if one.has("sym")}
    return stated.pop() if section.has("sym") and len(stated) == 1 else None


def _group_size(section: Config, key: str, method: str) -> int | None:
    if section.values.get(key) == -1:
        return None
    if section.integer(key, 128) % BLOCK_UNIT:
        raise unsupported(f"{method} with groups of {section.integer(key)}")
    return section.integer(key, 128)


@dataclass(frozen=True)
class _PackedMatrix(StoredMatrix):
    module: str
    packing: Packing
    bits: int
    group_size: int
    has_group_ids: bool
    stray_bias: str | None
    """Older tools give every layer a bias, even where the model has none."""

    @property
    def column_unit(self) -> int:
        return BLOCK_UNIT if self.group_size < self.shape[-1] else 8 // self.bits

    def bind(self, fetch: Fetch) -> list[LazyMatrix]:
        words, scales, zero_words = (fetch(f"{self.module}.{part}") for part in ("qweight", "scales", "qzeros"))
        sources = (words, scales, zero_words)
        bias = fetch(self.bias) if self.bias else None
        if self.stray_bias and fetch(self.stray_bias).any():
            bias = fetch(self.stray_bias)
        group_ids = fetch(f"{self.module}.g_idx") if self.has_group_ids else None
        return [LazyMatrix(functools.partial(self._convert, bias, *sources), sources, group_ids)]

    def _convert(
        self, bias: Tensor | None, words: Tensor, scales: Tensor, zero_words: Tensor, layout: MemoryLayout
    ) -> Matrix:
        zeros = self._zeros(zero_words, layout)
        rows = _transposed(words).view(torch.uint8)
        if self.packing.method == "awq":
            rows = layout.select_bits(rows, _awq_rows(len(words))).view(self.shape[0], -1)
        return Matrix(
            weight=rows,
            bias=bias,
            scales=_transposed(scales),
            zeros=None if self._is_symmetric(zeros) else zeros,
            encoding=Encoding.OFFSET_INT4 if self.bits == 4 else Encoding.OFFSET_INT8,
            columns=self.shape[-1],
            block_columns=self.group_size,
        )

    def _is_symmetric(self, zeros: Tensor) -> bool:
        """A symmetric zero point is the middle code, whichever version's way the file has stored it in."""
        if self.packing.symmetric is False:
            return False
        lowest, highest = map(int, zeros.aminmax())
        if self.packing.symmetric is None:
            return lowest == highest and abs(lowest) <= self.packing.zeros_less_one
        if lowest != highest:
            raise cannot_load(
                f"its quantization_config says that it is symmetric, but the zero points of {self.module} differ",
                'If it was quantized with zero points, set "sym" to false there.',
            )
        return True

    def _zeros(self, words: Tensor, layout: MemoryLayout) -> Tensor:
        """[outputs, groups], counted from the middle code."""
        if self.packing.zeros_less_one:
            words = words + _ONE_IN_EACH_FIELD[self.bits]  # to the whole word, since a zero of 0 took 1 from the next
        selection = _zero_points(self.packing.method, self.bits, words.shape[1])
        fields = layout.select_bits(words.view(torch.uint8), selection)
        return _transposed((fields - (1 << self.bits - 1)).view(torch.int8))


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.T.clone(memory_format=torch.contiguous_format)


def _fields(method: str, bits: int, num_words: int) -> Tensor:
    """[words, fields, bits]: the indices of the bits in a row of words that are packed along the outputs."""
    fields = bit_indices(4 * num_words).view(num_words, -1, bits)
    return fields[:, _AWQ_NIBBLES] if method == "awq" else fields


@functools.lru_cache(maxsize=16)
def _zero_points(method: str, bits: int, num_words: int) -> BitSelection:
    """One to a byte."""
    return BitSelection.of(widened(_fields(method, bits, num_words), 8))


@functools.lru_cache(maxsize=16)
def _awq_rows(num_inputs: int) -> BitSelection:
    """A word for each input becomes the rows of its eight outputs, one after another."""
    return BitSelection.of(_fields("awq", 4, num_inputs).transpose(0, 1))


def value_name(stem: str) -> str:
    """What a matrix's values are called."""
    return f"{stem.removesuffix('.weight')}.qweight"


def claim(claims: Claims, stem: str, shape: Shape, bias: str | None) -> StoredMatrix:
    """Takes a matrix's tensors. Their shapes decide its bits and its group size, which may differ by module."""
    packing = claims.weight_format.packing
    assert packing
    module = stem.removesuffix(".weight")
    values = value_name(stem)
    rows, columns = shape
    is_awq = packing.method == "awq"
    stored_bits: dict[Shape, int] = {(columns // 8, rows): 4, (columns // 4, rows): 8}
    bits = 4 if is_awq else stored_bits.get(claims.stored[values].shape, packing.bits)
    per_word = 32 // bits
    group_size = _stored_group_size(claims, f"{module}.scales", columns, packing.group_size or columns)
    num_groups = -(-columns // group_size)

    if rows % per_word or columns % (2 if is_awq else per_word):
        claims.report("Matrices that do not fill whole words", values)
    if group_size < columns and group_size % BLOCK_UNIT:
        claims.report(f"Groups that are no multiple of {BLOCK_UNIT} columns", values)
    claims.take(values, [torch.int32], (columns, rows // per_word) if is_awq else (columns // per_word, rows))
    claims.take(f"{module}.scales", FLOAT_DTYPES, (num_groups, rows))
    claims.take(f"{module}.qzeros", [torch.int32], (num_groups, rows // per_word))
    has_group_ids = packing.reordered or f"{module}.g_idx" in claims.stored
    if has_group_ids:
        claims.take(f"{module}.g_idx", (torch.int32, torch.int64), (columns,))
    stray_bias = f"{module}.bias" if not bias and f"{module}.bias" in claims.stored else None
    if stray_bias:
        claims.take(stray_bias, FLOAT_DTYPES, (rows,))
    claims.needs[Feature.CONVERTED_WEIGHTS] = packing.method.upper()
    return _PackedMatrix(shape, values, bias, module, packing, bits, group_size, has_group_ids, stray_bias)


def _stored_group_size(claims: Claims, scales: str, columns: int, declared: int) -> int:
    stored_shape = claims.stored[scales].shape if scales in claims.stored else ()
    num_groups = stored_shape[0] if stored_shape else 0
    if num_groups in (0, -(-columns // declared)) or columns % num_groups:
        return declared
    return columns // num_groups
