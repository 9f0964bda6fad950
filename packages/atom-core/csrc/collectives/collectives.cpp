// All-reduce and all-gather among ranks on one machine, as ops that a step replays.
#include <chrono>

#include "collectives/channel.h"
#include "runtime/op.h"

namespace atom {
namespace {

// Every rank sends its x, [rows, width], a slot at a time.
class Collective : public Op {
 public:
  Collective(const Tensor& x, const AtomChannel& channel) : x_(x), channel_(channel) {
    x.expect_floats("x", {kAny, kAny});
  }

  void run(Team& team) const override {
    const auto start = std::chrono::steady_clock::now();
    const int64_t num_elements = x_.shape[0] * x_.width();
    const int64_t per_round = Channel::kSlotBytes / x_.item_size;
    for (int64_t first = 0; first < num_elements; first += per_round) {
      const int64_t count = std::min(per_round, num_elements - first);
      char* outgoing = channel_.outgoing();
      for_each_span(team, first, count, [&](const Span& span) {
        std::memcpy(outgoing + span.slot_offset, x_.at(span.row, span.column), span.count * x_.item_size);
      });
      channel_.exchange(num_elements * x_.item_size);
      for_each_span(team, first, count, [&](const Span& span) { receive(span); });
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    channel_.count_traffic(num_elements * x_.item_size * (channel_.num_ranks() - 1), elapsed.count());
  }

 protected:
  static constexpr int64_t kMaxSpan = 2048;

  // Consecutive elements of one row of x.
  struct Span {
    int64_t row, column, count;
    int64_t slot_offset;  // in bytes
  };

  virtual void receive(const Span& span) const = 0;

  Tensor x_;
  Channel channel_;

 private:
  template <class Body>
  void for_each_span(Team& team, int64_t first_element, int64_t count, const Body& body) const {
    team.for_rows(ceil_div(count, kMaxSpan), kMaxSpan, [&](int64_t first, int64_t end) {
      const int64_t end_offset = std::min(count, end * kMaxSpan);
      for (int64_t offset = first * kMaxSpan; offset < end_offset;) {
        const int64_t column = (first_element + offset) % x_.width();
        const Span span{.row = (first_element + offset) / x_.width(),
                        .column = column,
                        .count = std::min({kMaxSpan, x_.width() - column, end_offset - offset}),
                        .slot_offset = offset * x_.item_size};
        body(span);
        offset += span.count;
      }
    });
  }
};

// Sums in float32 and in the order of the ranks, so that all of them get the same bits.
class AllReduce final : public Collective {
 public:
  using Collective::Collective;

 private:
  void receive(const Span& span) const override {
    alignas(kCacheLine) float total[kMaxSpan];
    alignas(kCacheLine) float term[kMaxSpan];
    widen(x_.dtype, channel_.incoming(0) + span.slot_offset, span.count, total);
    for (int64_t rank = 1; rank < channel_.num_ranks(); rank++) {
      widen(x_.dtype, channel_.incoming(rank) + span.slot_offset, span.count, term);
      for (int64_t i = 0; i < span.count; i += kLanes) store(total + i, load(total + i) + load(term + i));
    }
    narrow(total, span.count, x_.dtype, x_.at(span.row, span.column));
  }
};

// `out` is [ranks, rows, width].
class AllGather final : public Collective {
 public:
  AllGather(const Tensor& out, const Tensor& x, const AtomChannel& channel) : Collective(x, channel), out_(out) {
    out.expect_floats("out", {channel.num_ranks, x.shape[0], x.width()});
    require(out.dtype == x.dtype, "out must have the dtype of x");
  }

 private:
  void receive(const Span& span) const override {
    for (int64_t rank = 0; rank < channel_.num_ranks(); rank++)
      std::memcpy(out_.at(rank, span.row, span.column), channel_.incoming(rank) + span.slot_offset,
                  span.count * x_.item_size);
  }

  Tensor out_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_all_reduce(AtomTensor x, AtomChannel channel) { return atom::create<atom::AllReduce>(x, channel); }

AtomObject* atom_all_gather(AtomTensor out, AtomTensor x, AtomChannel channel) {
  return atom::create<atom::AllGather>(out, x, channel);
}
