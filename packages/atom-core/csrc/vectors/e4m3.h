// A whole vector of E4M3 codes at a time, as words of either kind. Both hold every code exactly.
#pragma once

#include "vectors/bytes.h"
#include "vectors/lanes.h"
#include "vectors/words.h"

namespace atom {

constexpr int kCodesPerVector = sizeof(Bits);

// The bfloat16 of a code without its sign.
constexpr uint16_t e4m3_magnitude_as_bf16(int code) {
  if (code == 0x7f) return 0x7fc0;
  const int exponent = code >> 3;
  const int in_least_steps = exponent ? (8 + code % 8) << (exponent - 1) : code;
  return std::bit_cast<uint32_t>(in_least_steps * 0x1p-9f) >> 16;
}

template <int size>
consteval std::array<uint8_t, size> byte_table(auto entry) {
  std::array<uint8_t, size> table;
  for (int i = 0; i < size; i++) table[i] = entry(i);
  return table;
}

#if defined(__AVX512BF16__)
// These are VBMI's, which the build does not ask of a CPU. bf16_dot_pays does.
ATOM_INLINE Bits permute_bytes(Bits bytes, Bits sources) {
  Bits result;
  asm("vpermb %2, %1, %0" : "=v"(result) : "v"(sources), "vm"(bytes));
  return result;
}

// It ignores the top bit of each index.
ATOM_INLINE Bits look_up_128(const std::array<uint8_t, 128>& table, Bits indices) {
  asm("vpermi2b %2, %1, %0" : "+v"(indices) : "v"(read<Bits>(&table[0])), "vm"(read<Bits>(&table[64])));
  return indices;
}
#endif

// Element `i` of the two vectors of Pairs, laid end to end, is code `source(i)`. Only for where bf16_dot_pays.
template <auto source>
ATOM_INLINE std::array<Vec, 2> e4m3_to_pairs(Bits codes) {
#if defined(__AVX512BF16__)
  // An unpack takes one half of each 16 bytes.
  static constexpr auto kSources = byte_table<64>([](int i) { return source(i / 8 % 2 * 32 + i / 16 * 8 + i % 8); });
  static constexpr auto kLowBytes = byte_table<128>([](int code) { return e4m3_magnitude_as_bf16(code) & 0xff; });
  static constexpr auto kHighBytes = byte_table<128>([](int code) { return e4m3_magnitude_as_bf16(code) >> 8; });
  const Bits ordered = permute_bytes(codes, read<Bits>(&kSources));
  const __m512i low = __m512i(look_up_128(kLowBytes, ordered));
  const __m512i high = __m512i(look_up_128(kHighBytes, ordered) | (ordered & 0x80808080));
  return {Vec(_mm512_unpacklo_epi8(low, high)), Vec(_mm512_unpackhi_epi8(low, high))};
#else
  uint16_t halves[kCodesPerVector];
  for (int i = 0; i < kCodesPerVector; i++) {
    const uint8_t code = Bytes(codes)[source(i)];
    halves[i] = e4m3_magnitude_as_bf16(code & 0x7f) | (code & 0x80) << 8;
  }
  return read<std::array<Vec, 2> >(halves);
#endif
}

inline constexpr auto kInOrder = [](int i) { return i; };

// Vector `i` of the result has code `i` of each lane.
ATOM_INLINE std::array<Vec, 4> e4m3_lanes_to_floats(Bits codes) {
  // A word gathers one code of four lanes, and then the words of each code come together.
  static constexpr auto kSources = byte_table<kCodesPerVector>([](int i) { return i % 4 * 4 + i / 4 % 4; });
  constexpr auto kWords = [](int i) { return i % int(kLanes / 4) * 4 + i / int(kLanes / 4); };
  const Vec gathered = Vec(look_up(Bytes(codes), read<Bits>(&kSources)));
  const Vec ordered = shuffle<kWords>(gathered, gathered);
  const auto [first, second] = load_e4m3_pair(&ordered);
  const auto [third, fourth] = load_e4m3_pair(reinterpret_cast<const char*>(&ordered) + 2 * kLanes);
  return {first * kE4m3Gain, second * kE4m3Gain, third * kE4m3Gain, fourth * kE4m3Gain};
}

}  // namespace atom
