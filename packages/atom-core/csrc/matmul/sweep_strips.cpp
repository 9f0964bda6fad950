// The microkernel for many tokens and a repacked matrix, which is bound by arithmetic.
//
// A chunk of a strip stays in L1, with its scales widened, while all the tokens pass it in tiles.
#include "matmul/byte_tiles.h"
#include "matmul/microkernels.h"
#include "matmul/rounded_inputs.h"

namespace atom {
namespace {

constexpr int64_t kResidentBytes = 192 * 1024;  // activations that stay in L2 while the weights pass
constexpr int64_t kChunkRecords = 2;
constexpr int64_t kChunkGroups = kChunkRecords * kRecordGroups;
constexpr int kTileInputs = kRegisters == 32 ? 6 : 4;
constexpr int64_t kDecodeFrom = kRegisters + 1;  // inputs, from which codes are first made into bytes

// Some groups of a strip.
struct Chunk {
  int64_t first_group, num_groups;
  int64_t first_output;
  const char* codes[kChunkGroups];
  StripValues scales[kChunkGroups][2];  // by span
  StripValues offsets[kChunkGroups][2];
  bool has_offsets;
};

// For each group that a tile takes, it asks for `lines` more of the next chunk. Asked for all at once, they would stall
// the core.
struct ChunkPrefetch {
  const char* next;
  int64_t lines;

  ATOM_INLINE void issue() {
    for (int64_t line = 0; line < lines; line++, next += kCacheLine) prefetch_to_l2(next);
  }
};

template <class Codes, int spans, int inputs>
__attribute__((noinline)) void add_tile(const Chunk& chunk, const RoundedInput* x, ChunkPrefetch ahead) {
  ByteTile<Codes, spans, inputs> tile;
  const auto out = [&](int i, int v) { return x[i].out + chunk.first_output + v * kLanes; };
  if (chunk.first_group > 0) tile.each([&](int i, int v) { tile.totals[i][v] = load(out(i, v)); });
  const RoundedGroup* groups[inputs];
  ATOM_UNROLL for (int i = 0; i < inputs; i++)
    groups[i] = x[i].groups + chunk.first_group;
  for (int64_t g = 0; g < chunk.num_groups; g++) {
    ahead.issue();
    const auto input = [&](int i) -> const RoundedGroup& { return groups[i][g]; };
    ATOM_UNROLL for (int span = 0; span < spans; span++) {
      tile.add_span(input, chunk.codes[g], span, chunk.scales[g][span]);
      if (chunk.has_offsets) tile.add_offsets(input, span, chunk.offsets[g][span]);
    }
  }
  tile.each([&](int i, int v) { store(out(i, v), tile.totals[i][v]); });
}

template <class Codes, int spans>
class Sweep {
 public:
  Sweep(const Codes& codes, const Matmul& matmul, std::span<const RoundedInput> inputs)
      : codes_(codes),
        matmul_(matmul),
        strips_(matmul.matrix.strips),
        first_strip_(matmul.first_row / kStripRows),
        num_strips_(ceil_div(matmul.num_rows, kStripRows)),
        inputs_(inputs),
        inputs_are_resident_(matmul.x.bytes() <= kResidentBytes) {}

  void run() const {
    Scratch scratch;
    Chunk& chunk = *scratch.take<Chunk>(1);
    char* decoded = scratch.take<char>(kChunkGroups * kStripVectors * kQuadsPerGroup * kVectorBytes);
    for (Place place{}, next; place.strip < num_strips_; place = next) {
      next = after(place);
      const char* ahead =
          next.strip < num_strips_ ? strips_.at(first_strip_ + next.strip, next.record) : upcoming_strip(matmul_);
      read_chunk(place, chunk);
      if (!kReadsInPlace<Codes> || (Codes::kBits < 8 && std::ssize(inputs_) >= kDecodeFrom)) {
        decode(chunk, decoded);
        pass_inputs<ByteCodes<typename Codes::Sums>>(chunk, ahead);
      } else if constexpr (kReadsInPlace<Codes>) {
        pass_inputs<Codes>(chunk, ahead);
      }
    }
  }

 private:
  // Where a chunk starts.
  struct Place {
    int64_t strip, record;
  };

  // Inputs that stay in L2 can be read again for each strip, and the weights then pass in order. Larger ones are read
  // once for the whole block.
  Place after(Place place) const {
    const Place right{.strip = place.strip, .record = place.record + kChunkRecords};
    const Place below{.strip = place.strip + 1, .record = place.record};
    if (!inputs_are_resident_ && below.strip < num_strips_) return below;
    if (right.record >= strips_.num_records()) return {.strip = below.strip, .record = 0};
    return inputs_are_resident_ ? right : Place{.strip = 0, .record = right.record};
  }

  void read_chunk(Place place, Chunk& chunk) const {
    StripScales<Codes> terms(strips_);
    int64_t g = 0;
    for (int64_t index = place.record; index < std::min(place.record + kChunkRecords, strips_.num_records()); index++) {
      const char* record = strips_.at(first_strip_ + place.strip, index);
      const int64_t num_groups = strips_.groups_in(index);
      const char* codes = record + strips_.codes_offset(num_groups);
      for (int64_t column = 0; column < num_groups * kGroup;
           column += kGroup, codes += kStripVectors * strips_.code_bytes, g++) {
        chunk.codes[g] = codes;
        ATOM_UNROLL for (int span = 0; span < spans; span++) {
          const int64_t first_column = column + span * kGroup / spans;
          chunk.scales[g][span] = terms.scales(record, first_column);
          if (terms.has_offsets()) chunk.offsets[g][span] = terms.offsets(record, first_column, chunk.scales[g][span]);
        }
      }
    }
    chunk.first_group = place.record * kRecordGroups;
    chunk.num_groups = g;
    chunk.first_output = place.strip * kStripRows;
    chunk.has_offsets = terms.has_offsets();
  }

  void decode(Chunk& chunk, char* to) const {
    constexpr int64_t kGroupBytes = kStripVectors * kQuadsPerGroup * kVectorBytes;
    for (int64_t g = 0; g < chunk.num_groups; g += kRecordGroups)
      expand(codes_, chunk.codes[g], std::min(kRecordGroups, chunk.num_groups - g) * kStripVectors,
             to + g * kGroupBytes);
    for (int64_t g = 0; g < chunk.num_groups; g++) chunk.codes[g] = to + g * kGroupBytes;
  }

  // The tiles share out the prefetching of the next chunk.
  template <class Reader>
  void pass_inputs(const Chunk& chunk, const char* next_chunk) const {
    const int64_t num_inputs = inputs_.size();
    const int64_t per_tile = even_part(num_inputs, kTileInputs);
    int64_t lines_left = ceil_div(strips_.record_bytes, kRecordGroups * kCacheLine);
    const int64_t lines_per_tile = ceil_div(lines_left, ceil_div(num_inputs, per_tile));
    ChunkPrefetch ahead{.next = next_chunk, .lines = 0};
    for (int64_t first = 0; first < num_inputs; first += per_tile) {
      ahead.lines = std::min(lines_per_tile, lines_left);
      with_count<kTileInputs>(std::min(per_tile, num_inputs - first),
                              [&](auto count) { add_tile<Reader, spans, count>(chunk, &inputs_[first], ahead); });
      ahead.next += ahead.lines * chunk.num_groups * kCacheLine;
      lines_left -= ahead.lines;
    }
  }

  const Codes& codes_;
  const Matmul& matmul_;
  const Strips& strips_;
  int64_t first_strip_, num_strips_;
  std::span<const RoundedInput> inputs_;
  bool inputs_are_resident_;
};

}  // namespace

void sweep_strips(const Matmul& matmul) {
  with_rounded_inputs(matmul, [&](std::span<const RoundedInput> inputs) {
    with_spans(matmul.matrix,
               [&]<class Codes>(const Codes& codes, auto spans) { Sweep<Codes, spans>(codes, matmul, inputs).run(); });
  });
}

}  // namespace atom
