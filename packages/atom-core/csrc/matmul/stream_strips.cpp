// The microkernel for a few tokens and a repacked matrix, which is bound by memory.
//
// It reads its block once, from start to end, and keeps a strip's sums in registers. All its work is in the one loop
// that asks for the bytes ahead, so the reads in flight never drain.
#include "matmul/byte_tiles.h"
#include "matmul/microkernels.h"
#include "matmul/rounded_inputs.h"

namespace atom {
namespace {

// A core drops a prefetch when it has too many reads in flight. So each line is asked for twice: from far enough to
// keep the fastest memory busy, and again from about what one core reads while one read is on its way.
constexpr int64_t kFarBytes = 10240;
constexpr int64_t kNearBytes = 3072;

// Walks ahead of a block's strips, and from their end into those of the next block.
class ReadAhead {
 public:
  ATOM_INLINE ReadAhead(const Matmul& matmul, const char* first, int64_t bytes)
      : first_(first), upcoming_(upcoming_strip(matmul)), bytes_(bytes), bypasses_l2_(may_bypass_l2(matmul)) {}

  // Asks for the lines that lie ahead of an offset in the block.
  template <int lines>
  ATOM_INLINE void issue(int64_t offset) const {
    ask_for<lines>(offset + kNearBytes);
    ask_for<lines>(offset + kFarBytes);
  }

 private:
  template <int lines>
  ATOM_INLINE void ask_for(int64_t ahead) const {
    const char* base = ahead < bytes_ ? first_ : upcoming_;
    const int64_t start = ahead < bytes_ ? ahead : ahead - bytes_;
    if (bypasses_l2_) {
      ATOM_UNROLL for (int line = 0; line < lines; line++)
        prefetch_past_l2(base, start + line * kCacheLine);
    } else {
      ATOM_UNROLL for (int line = 0; line < lines; line++)
        prefetch_to_l1(base, start + line * kCacheLine);
    }
  }

  const char *first_, *upcoming_;
  int64_t bytes_;
  bool bypasses_l2_;
};

template <class Codes, int spans, int inputs>
__attribute__((noinline)) void stream(const Matmul& matmul, const RoundedInput* x) {
  using Tile = ByteTile<Codes, spans, inputs>;
  constexpr int kLinesPerGroup = ceil_div(Tile::kGroupBytes + 2 * kVectorBytes, kCacheLine);
  const Strips strips = matmul.matrix.strips;
  const int64_t num_strips = ceil_div(matmul.num_rows, kStripRows);
  const char* const first = strips.at(matmul.first_row / kStripRows);
  const ReadAhead ahead(matmul, first, num_strips * strips.strip_bytes);
  const int64_t bytes_per_group = strips.record_bytes / kRecordGroups;  // with its share of the scales
  const RoundedGroup* groups[inputs];
  ATOM_UNROLL for (int i = 0; i < inputs; i++)
    groups[i] = x[i].groups;
  StripScales<Codes> terms(strips);

  for (int64_t strip = 0; strip < num_strips; strip++) {
    Tile tile;
    int64_t g = 0;
    for (int64_t index = 0; index < strips.num_records(); index++) {
      int64_t offset = strip * strips.strip_bytes + index * strips.record_bytes;
      const char* record = first + offset;
      const int64_t num_groups = strips.groups_in(index);
      const char* codes = record + strips.codes_offset(num_groups);
      for (int64_t column = 0; column < num_groups * kGroup; column += kGroup, g++) {
        ahead.issue<kLinesPerGroup>(offset);
        const auto input = [&](int i) -> const RoundedGroup& { return groups[i][g]; };
        ATOM_UNROLL for (int span = 0; span < spans; span++) {
          const int64_t first_column = column + span * kGroup / spans;
          const StripValues scales = terms.scales(record, first_column);
          tile.add_span(input, codes, span, scales);
          if (terms.has_offsets()) tile.add_offsets(input, span, terms.offsets(record, first_column, scales));
        }
        codes += Tile::kGroupBytes;
        offset += bytes_per_group;
      }
    }
    tile.each([&](int i, int v) { store(x[i].out + strip * kStripRows + v * kLanes, tile.totals[i][v]); });
  }
}

}  // namespace

void stream_strips(const Matmul& matmul) {
  with_rounded_inputs(matmul, [&](std::span<const RoundedInput> x) {
    with_spans(matmul.matrix, [&]<class Codes>(const Codes&, auto spans) {
      if constexpr (kReadsInPlace<Codes>)
        with_count<kMaxStreamedInputs>(x.size(), [&](auto inputs) { stream<Codes, spans, inputs>(matmul, &x[0]); });
      else fail("codes from a codebook are not streamed");
    });
  });
}

}  // namespace atom
