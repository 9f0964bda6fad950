// Rearranges the bits of each row in the same way. kernels/bits.py defines it.
#include <cstring>
#include <vector>

#include "runtime/op.h"

namespace atom {
namespace {

// The most that every instruction set can shuffle at once.
constexpr int64_t kChunkBytes = 16;
using Chunk = uint8_t __attribute__((vector_size(kChunkBytes)));
using ChunkWords = uint64_t __attribute__((vector_size(kChunkBytes)));

// Each index is below kChunkBytes.
ATOM_INLINE Chunk shuffle_bytes(Chunk bytes, Chunk indices) {
#if defined(__AVX2__)
  return Chunk(_mm_shuffle_epi8(__m128i(bytes), __m128i(indices)));
#elif defined(__aarch64__)
  return Chunk(vqtbl1q_u8(uint8x16_t(bytes), uint8x16_t(indices)));
#else
  Chunk found;
  for (int i = 0; i < kChunkBytes; i++) found[i] = bytes[indices[i]];
  return found;
#endif
}

// All the moves into one chunk of the output that read the same window of the input, and shift by the same amount.
struct Step {
  Chunk indices{};
  Chunk masks{};
  int64_t window;  // its first byte
  int32_t left, right;

  ATOM_INLINE Chunk apply(const char* row) const {
    const Chunk bytes = shuffle_bytes(read<Chunk>(row + window), indices);
    return Chunk(ChunkWords(bytes) << left >> right) & masks;
  }
};

// A selection's moves, merged into steps.
class Shuffles {
 public:
  Shuffles(const Tensor& moves, int64_t in_bytes) : in_bytes_(in_bytes), out_bytes_(moves.shape[1]) {
    for (int64_t first = 0; first < out_bytes_; first += kChunkBytes) {
      for (int64_t byte = first; byte < std::min(first + kChunkBytes, out_bytes_); byte++)
        for (int64_t move = 0; move < moves.shape[0]; move++) {
          const auto field = [&](int64_t index) { return read<int32_t>(moves.at(move, byte, index)); };
          add(byte - first, field(0), field(1), field(2));
        }
      chunk_starts_.push_back(steps_.size());
    }
  }

  // `out` has no gaps between its rows.
  void apply(const Tensor& out, const Tensor& rows) const {
    const int64_t num_rows = rows.shape[0];
    const int64_t rows_spilled_into = ceil_div(num_chunks() * kChunkBytes - out_bytes_, out_bytes_);
    int64_t row = 0;
    if (in_bytes_ >= kChunkBytes)
      for (; row + kRowsTogether + rows_spilled_into <= num_rows; row += kRowsTogether)
        apply_in_chunks<kRowsTogether>(out.at(row), rows.at(row), rows.stride[0]);

    // The rest go through padded copies.
    Scratch scratch;
    char* from = scratch.take<char>(in_bytes_ + kChunkBytes);
    char* to = scratch.take<char>(out_bytes_ + kChunkBytes);
    for (; row < num_rows; row++) {
      std::memcpy(from, rows.at(row), in_bytes_);
      apply_in_chunks<1>(to, from, 0);
      std::memcpy(out.at(row), to, out_bytes_);
    }
  }

 private:
  static constexpr int kRowsTogether = 8;

  int64_t num_chunks() const { return chunk_starts_.size() - 1; }

  // A row's last chunk may spill into the next rows, so it is written before they are.
  template <int num_rows>
  ATOM_INLINE void apply_in_chunks(char* to, const char* from, int64_t from_stride) const {
    const int64_t to_stride = out_bytes_;
    for (int64_t chunk = num_chunks() - 1; chunk >= 0; chunk--) {
      Chunk bytes[num_rows] = {};
      for (int64_t step = chunk_starts_[chunk]; step < chunk_starts_[chunk + 1]; step++) ATOM_UNROLL
        for (int row = 0; row < num_rows; row++) bytes[row] |= steps_[step].apply(from + row * from_stride);
      ATOM_UNROLL for (int row = 0; row < num_rows; row++)
        write(to + row * to_stride + chunk * kChunkBytes, bytes[row]);
    }
  }

  void add(int64_t place, int64_t source, int32_t shift, int32_t mask) {
    if (mask == 0) return;
    require(source >= 0 && source < in_bytes_, "a move reads byte ", source, " of a row of ", in_bytes_);
    require(shift > -8 && shift < 8, "a move cannot shift a byte by ", shift);
    const int32_t left = std::max(shift, 0);
    const int32_t right = std::max(-shift, 0);
    const auto fits = [&](const Step& step) {
      const bool in_window = source >= step.window && source < step.window + kChunkBytes;
      return in_window && step.left == left && step.right == right && step.masks[place] == 0;
    };
    auto step = std::find_if(steps_.begin() + chunk_starts_.back(), steps_.end(), fits);
    if (step == steps_.end()) {
      const int64_t last_window = std::max<int64_t>(0, in_bytes_ - kChunkBytes);
      step = steps_.insert(step, {.window = std::min(source, last_window), .left = left, .right = right});
    }
    step->indices[place] = source - step->window;
    step->masks[place] = mask & 0xff << left >> right;  // whole words are shifted, which brings in other bytes' bits
  }

  int64_t in_bytes_, out_bytes_;
  std::vector<Step> steps_;
  std::vector<int64_t> chunk_starts_{0};
};

class SelectBits final : public Op {
 public:
  SelectBits(const Tensor& out, const Tensor& rows, const Tensor& moves) : out_(out), rows_(rows), moves_(moves) {
    rows.expect_shape("rows", {kAny, kAny});
    moves.expect_shape("moves", {kAny, kAny, 3});
    out.expect_shape("out", {rows.shape[0], moves.shape[1]});
    require(moves.dtype == ATOM_INT32, "moves must be int32");
    require(has_rows_of_bytes(rows), "each of the rows must be consecutive bytes");
    require(out.width() > 0, "moves must fill at least one byte");
    const bool has_gaps = out.shape[0] > 1 && out.stride[0] != out.width();
    require(has_rows_of_bytes(out) && !has_gaps, "out must be consecutive bytes");
  }

  void run(Team& team) const override {
    const Shuffles shuffles(moves_, rows_.width());
    team.for_rows(rows_.shape[0], out_.width(), [&](int64_t first, int64_t end) {
      shuffles.apply(out_.rows(first, end - first), rows_.rows(first, end - first));
    });
  }

 private:
  static bool has_rows_of_bytes(const Tensor& tensor) {
    return tensor.dtype == ATOM_UINT8 && (tensor.width() <= 1 || tensor.stride[1] == 1);
  }

  Tensor out_, rows_, moves_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_select_bits(AtomTensor out, AtomTensor rows, AtomTensor moves) {
  return atom::create<atom::SelectBits>(out, rows, moves);
}
