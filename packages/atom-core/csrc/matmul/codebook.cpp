#include "matmul/codebook.h"

namespace atom {
namespace {

constexpr int64_t kMinEntries = 256;
constexpr int64_t kMaxEntries = 4096;

#if defined(__AVX512F__)
// Halves the table until two vectors hold it.
template <int size>
ATOM_INLINE Bits permute(const __m512i* table, Bits indices) {
  if constexpr (size == 2 * kLanes) {
    return Bits(_mm512_permutex2var_epi32(table[0], __m512i(indices), table[1]));
  } else {
    const __mmask16 is_upper = _mm512_test_epi32_mask(__m512i(indices), _mm512_set1_epi32(size / 2));
    return Bits(_mm512_mask_blend_epi32(is_upper, __m512i(permute<size / 2>(table, indices)),
                                        __m512i(permute<size / 2>(table + size / 2 / kLanes, indices))));
  }
}
#endif

}  // namespace

bool Codebook::suits(const Matrix& matrix) {
  const Tensor& entries = matrix.codebook;
  const int64_t size = entries.shape[0];
  const int run = matrix.encoding().codebook.columns;
  return entries.dtype == ATOM_INT32 && entries.stride[0] == 1 && std::has_single_bit(uint64_t(size)) &&
         size >= kMinEntries && size <= kMaxEntries && matrix.columns % run == 0;
}

Codebook::Codebook(const Matrix& matrix)
    : entries_(reinterpret_cast<const int32_t*>(matrix.codebook.data)),
      num_entries_(matrix.codebook.shape[0]),
      runs_(kGroup / matrix.encoding().codebook.columns),
      has_signs_(matrix.encoding().codebook.has_signs),
      high_bits_(std::countr_zero(uint32_t(num_entries_ / kMinEntries))),
      high_planes_(ceil_div(high_bits_ * runs_, 8)),
      levels_(read<Bytes>(level_table(matrix.encoding().levels).data())) {}

void Codebook::expand(const char* groups, int64_t count, char* to) const {
  if (runs_ == kWords) expand<kWords>(groups, count, to);
  else expand<kQuadsPerGroup>(groups, count, to);
}

// In three passes, since a load stalls if it closely follows stores of another size.
template <int runs>
void Codebook::expand(const char* groups, int64_t count, char* to) const {
  const int64_t group_bytes = bytes();
  Bits entries[kRecordGroups * kStripVectors * runs];
  for (int64_t g = 0; g < count; g++) read_indices<runs>(groups + g * group_bytes, entries + g * runs);
  find_entries(entries, count * runs);

  const Bytes levels = levels_;
  for (int64_t g = 0; g < count; g++) {
    const Bits signs = has_signs_ ? read<Bits>(groups + g * group_bytes + runs / 4 * kVectorBytes) : Bits{};
    const Bits* own = entries + g * runs;
    ATOM_UNROLL for (int word = 0; word < kWords; word++, to += 2 * kVectorBytes) {
      const Bits magnitudes = runs == kWords ? own[word] : own[2 * word] | own[2 * word + 1] << 4;
      const Bits codes = magnitudes | (signs << word & kSigns);
      write(to, look_up(levels, codes & 0x0f0f0f0f));
      write(to + kVectorBytes, look_up(levels, codes >> 4 & 0x0f0f0f0f));
    }
  }
}

template <int runs>
ATOM_INLINE void Codebook::read_indices(const char* group, Bits* indices) const {
  const char* planes = group + (runs / 4 + has_signs_) * kVectorBytes;
  Bits high{};
  for (int plane = 0; plane < high_planes_; plane++)
    high |= (Bits(signed_bytes(planes + plane * kLanes)) & 0xff) << 8 * plane;
  const int high_bits = high_bits_;
  const uint32_t last_entry = num_entries_ - 1;
  ATOM_UNROLL for (int run = 0; run < runs; run++, high >>= high_bits) {
    const Bits low = read<Bits>(group + run / 4 * kVectorBytes) >> run % 4 * 8 & 0xff;
    indices[run] = (high << 8 | low) & last_entry;
  }
}

void Codebook::find_entries(Bits* indices, int64_t count) const {
  const int32_t* const entries = entries_;
#if defined(__AVX512F__)
  if (num_entries_ == kMinEntries) {
    __m512i table[kMinEntries / kLanes];  // stays in registers
    ATOM_UNROLL for (int i = 0; i < kMinEntries / kLanes; i++)
      table[i] = read<__m512i>(entries + i * kLanes);
    for (int64_t i = 0; i < count; i++) indices[i] = permute<kMinEntries>(table, indices[i]);
    return;
  }
#endif
  for (char* index = reinterpret_cast<char*>(indices); count > 0; count--) {
    ATOM_UNROLL for (int lane = 0; lane < kLanes; lane++, index += sizeof(uint32_t)) {
      int32_t entry = entries[read<uint32_t>(index)];
      asm("" : "+r"(entry));  // one at a time is faster than the gather that GCC would make
      write(index, entry);
    }
  }
}

CodebookPacker::CodebookPacker(const Matrix& matrix) : codebook_(matrix), indices_(1 << kSlotBits, kEmpty) {
  for (int index = 0; index < codebook_.num_entries_; index++) indices_[slot_of(codebook_.entries_[index])] = index;
}

uint32_t CodebookPacker::slot_of(uint32_t entry) const {
  constexpr uint32_t kGoldenRatio = 0x9e3779b1;
  uint32_t slot = entry * kGoldenRatio >> (32 - kSlotBits);
  while (indices_[slot] != kEmpty && uint32_t(codebook_.entries_[indices_[slot]]) != entry)
    slot = (slot + 1) % indices_.size();
  return slot;
}

bool CodebookPacker::pack(const Bits* quads, int64_t num_columns, char* group) const {
  const int runs = codebook_.runs_;
  const uint32_t sign_bits = codebook_.has_signs_ ? Codebook::kSigns : 0;
  const auto word = [&](int index) { return quads[2 * index] | quads[2 * index + 1] << 4; };
  Bits low[2] = {};
  Bits high{};
  for (int run = 0; run < runs && run * kGroup / runs < num_columns; run++) {
    const Bits entries = (runs == Codebook::kWords ? word(run) : quads[run]) & ~sign_bits;
    Bits found;
    for (int lane = 0; lane < kLanes; lane++) {
      const int16_t index = indices_[slot_of(entries[lane])];
      if (index == kEmpty) return false;
      found[lane] = index;
    }
    low[run / 4] |= (found & 0xff) << run % 4 * 8;
    high |= found >> 8 << run * codebook_.high_bits_;
  }

  for (int vector = 0; vector < runs / 4; vector++, group += kVectorBytes) write(group, low[vector]);
  if (sign_bits) {
    Bits signs{};
    for (int index = 0; index < Codebook::kWords; index++) signs |= (word(index) & sign_bits) >> index;
    write(group, signs);
    group += kVectorBytes;
  }
  for (int plane = 0; plane < codebook_.high_planes_; plane++, group += kLanes)
    store_low_bytes(reinterpret_cast<int8_t*>(group), Ints(high >> 8 * plane));
  return true;
}

}  // namespace atom
