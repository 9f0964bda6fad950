// Intel's AMX: eight registers, each a tile of up to 16 rows of 64 bytes, and matmuls of whole tiles.
//
// The instructions are in assembly, because GCC's intrinsics do not tell the compiler which memory they touch.
// Tests on a CPU without them build the emulation below, which follows Intel's reference.
#pragma once

#include "runtime/boundary.h"
#include "vectors/vec.h"

namespace atom {

#if defined(ATOM_AMX)
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif

constexpr int64_t kAmxRows = 16;
constexpr int64_t kAmxRowBytes = 64;

// The tile registers of this thread, for as long as it lives. A matmul is C += A B, with these roles.
class AmxRegisters {
 public:
  static constexpr int kC = 0;  // four tiles
  static constexpr int kA = 4;  // two
  static constexpr int kB = 6;  // two

  AmxRegisters() {
    std::fill_n(config_.rows, kNumTiles, kAmxRows);
    std::fill_n(config_.row_bytes, kNumTiles, kAmxRowBytes);
    configure();
  }
  AmxRegisters(const AmxRegisters&) = delete;

 private:
  static constexpr int kNumTiles = 8;

  // As LDTILECFG reads it.
  struct alignas(kCacheLine) Config {
    uint8_t palette = 1;
    uint8_t start_row = 0;
    uint8_t reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };
  static_assert(sizeof(Config) == 64);
  Config config_;

#if defined(ATOM_AMX) && !defined(ATOM_EMULATE)
  void configure() { asm volatile("ldtilecfg %0" : : "m"(config_)); }

 public:
  // Live tiles would cost every switch of threads 8 kB.
  ~AmxRegisters() { asm volatile("tilerelease"); }

  template <int tile>
  ATOM_INLINE void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(tile));
  }
  template <int tile>
  ATOM_INLINE void load(const void* from, int64_t stride_bytes) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride_bytes), "i"(tile) : "memory");
  }
  template <int tile>
  ATOM_INLINE void store(void* to, int64_t stride_bytes) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride_bytes), "i"(tile) : "memory");
  }
  // Each word of A and B is two bfloat16, and each of C a float32.
  template <int c, int a, int b>
  ATOM_INLINE void add_bf16() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(c), "i"(a), "i"(b));
  }
#else
  void configure() {}

  char tiles_[kNumTiles][kAmxRows][kAmxRowBytes] = {};

 public:
  template <int tile>
  void clear() {
    std::memset(tiles_[tile], 0, sizeof tiles_[tile]);
  }
  template <int tile>
  void load(const void* from, int64_t stride_bytes) {
    for (int row = 0; row < config_.rows[tile]; row++)
      std::memcpy(tiles_[tile][row], static_cast<const char*>(from) + row * stride_bytes, config_.row_bytes[tile]);
  }
  template <int tile>
  void store(void* to, int64_t stride_bytes) {
    for (int row = 0; row < config_.rows[tile]; row++)
      std::memcpy(static_cast<char*>(to) + row * stride_bytes, tiles_[tile][row], config_.row_bytes[tile]);
  }
  template <int c, int a, int b>
  void add_bf16() {
    for (int row = 0; row < config_.rows[c]; row++)
      for (int k = 0; k < config_.rows[b]; k++) {
        const Bits word = Bits{} + read<uint32_t>(tiles_[a][row] + 4 * k);
        write(tiles_[c][row], add_bf16_dot(read<Vec>(tiles_[c][row]), word, read<Bits>(tiles_[b][k])));
      }
  }
#endif
};

}  // namespace atom
