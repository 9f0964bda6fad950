// Codes that come in runs from a codebook. A strip holds each run's index in place of its codes.
//
// A group of a vector of rows is these planes, each with some bytes for every lane:
//
//   the low bytes of the indices, four to a vector
//   if the encoding has signs, a vector of them
//   the indices' higher bits, a byte to a plane
#pragma once

#include <vector>

#include "matmul/codes.h"

namespace atom {

// Too slow to decode for each token, so its groups are always expanded first.
class Codebook {
 public:
  using Sums = ByteSums;
  static constexpr int kBits = 4;
  static constexpr float kGain = 1;

  // Whether the matrix has a codebook in which every index of its size is an entry.
  static bool suits(const Matrix& matrix);
  explicit Codebook(const Matrix& matrix);

  // Of a group of a vector of rows.
  int64_t bytes() const { return (runs_ / 4 + has_signs_) * kVectorBytes + high_planes_ * kLanes; }

  // Writes up to a record's groups as ByteCodes.
  void expand(const char* groups, int64_t count, char* to) const;

 private:
  friend class CodebookPacker;

  // The words of a group: two quads in each, as TableCodes has them.
  static constexpr int kWords = kQuadsPerGroup / 2;
  static constexpr uint32_t kSigns = 0x88888888;

  template <int runs>
  void expand(const char* groups, int64_t count, char* to) const;
  template <int runs>
  void read_indices(const char* group, Bits* indices) const;
  // Replaces each index with its entry.
  void find_entries(Bits* indices, int64_t count) const;

  const int32_t* entries_;
  int num_entries_;
  int runs_;  // in a group
  bool has_signs_;
  int high_bits_, high_planes_;
  Bytes levels_;
};

// Finds the indices again, from the codes of a matrix's rows.
class CodebookPacker {
 public:
  explicit CodebookPacker(const Matrix& matrix);

  // `quads` have their codes in the bottom of their bytes. False if a run in `num_columns` is not in the codebook.
  bool pack(const Bits* quads, int64_t num_columns, char* group) const;

 private:
  static constexpr int kSlotBits = 15;
  static constexpr int16_t kEmpty = -1;

  // Where an entry's index is in the hash table, or would be.
  uint32_t slot_of(uint32_t entry) const;

  Codebook codebook_;
  std::vector<int16_t> indices_;
};

}  // namespace atom
