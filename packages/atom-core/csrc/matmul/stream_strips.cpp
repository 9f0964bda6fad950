// The microkernel for a few tokens and a repacked matrix, which is bound by memory.
//
// It reads each strip once, from start to end, and keeps its sums in registers. All its work is in the one loop that
// asks for the bytes ahead, so the reads in flight never drain.
#include "matmul/byte_tiles.h"
#include "matmul/microkernels.h"
#include "matmul/rounded_inputs.h"

namespace atom {
namespace {

constexpr int64_t kBytesAhead = 4096;  // about what one core reads while one read is on its way
constexpr int kMaxInputsForTwoStrips = 4;

// Walks ahead of `width` neighbouring strips, and from their ends into the strips that follow.
template <int width>
class ReadAhead {
 public:
  ATOM_INLINE ReadAhead(const Strips& strips, const char* first, const char* following)
      : strip_bytes_(strips.strip_bytes),
        step_(ceil_div(strips.record_bytes, kRecordGroups)),
        base_(first),
        following_(following),
        offset_(std::min(kBytesAhead / width, strip_bytes_)) {}

  // Asks for one group's share of the bytes, which must lie within `lines`.
  template <int lines>
  ATOM_INLINE void issue() {
    if (offset_ >= strip_bytes_) {
      base_ = following_;
      offset_ = 0;
    }
    ATOM_UNROLL for (int i = 0; i < width * lines; i++)
      prefetch_to_l1(base_, offset_ + i / lines * strip_bytes_ + i % lines * kCacheLine);
    offset_ += step_;
  }

 private:
  int64_t strip_bytes_, step_;
  const char *base_, *following_;
  int64_t offset_;
};

template <class Codes, int spans, int inputs, int width>
__attribute__((noinline)) void stream(const Strips& strips, const char* first, const char* following,
                                      const RoundedInput* x, int64_t first_output) {
  constexpr int64_t kGroupBytes = Codes::kBits * kVectorBytes;
  constexpr int kLinesPerGroup = ceil_div(kGroupBytes + kVectorBytes, kCacheLine);
  const int64_t strip_bytes = strips.strip_bytes;
  const RoundedGroup* groups[inputs];
  ATOM_UNROLL for (int i = 0; i < inputs; i++)
    groups[i] = x[i].groups;

  ByteTile<Codes, spans, inputs, width> tile;
  StripScales<width> terms(strips, Codes::kGain);
  ReadAhead<width> ahead(strips, first, following);
  int64_t g = 0;
  for (int64_t index = 0; index < strips.num_records(); index++) {
    const char* record = first + index * strips.record_bytes;
    const int64_t num_groups = strips.groups_in(index);
    const char* codes = record + strips.codes_offset(num_groups);
    for (int64_t column = 0; column < num_groups * kGroup; column += kGroup, codes += kGroupBytes, g++) {
      ahead.template issue<kLinesPerGroup>();
      const auto input = [&](int i) -> const RoundedGroup& { return groups[i][g]; };
      Vec scales[width];
      ATOM_UNROLL for (int span = 0; span < spans; span++) {
        terms.read_scales(record, column + span * kGroup / spans, scales);
        tile.add_span(input, [&](int s) { return codes + s * strip_bytes; }, span, scales);
      }
      if (!terms.has_offsets()) continue;
      Vec offsets[width];
      terms.read_offsets(record, column, scales, offsets);
      tile.add_offsets(input, offsets);
    }
  }
  tile.each([&](int i, int s) { store(x[i].out + first_output + s * kLanes, tile.totals[i][s]); });
}

template <class Codes, int spans, int inputs>
void stream_block(const Matmul& matmul, const RoundedInput* x) {
  constexpr int kWidth = inputs <= kMaxInputsForTwoStrips ? 2 : 1;
  const Strips& strips = matmul.matrix.strips;
  const int64_t first_strip = matmul.first_row / kLanes;
  const int64_t num_strips = ceil_div(matmul.num_rows, kLanes);
  for (int64_t strip = 0; strip < num_strips; strip += kWidth) {
    const int64_t next = strip + kWidth;
    const char* following = next < num_strips ? strips.at(first_strip + next) : upcoming_strip(matmul);
    with_count<kWidth>(num_strips - strip, [&](auto width) {
      stream<Codes, spans, inputs, width>(strips, strips.at(first_strip + strip), following, x, strip * kLanes);
    });
  }
}

}  // namespace

void stream_strips(const Matmul& matmul) {
  with_rounded_inputs(matmul, [&](std::span<const RoundedInput> x) {
    with_spans(matmul.matrix.strips, [&]<class Codes>(Codes, auto spans) {
      with_count<kMaxStreamedInputs>(x.size(), [&](auto inputs) { stream_block<Codes, spans, inputs>(matmul, &x[0]); });
    });
  });
}

}  // namespace atom
