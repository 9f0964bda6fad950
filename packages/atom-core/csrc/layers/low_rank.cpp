// LoRA (Hu et al., 2021): adds to each token's outputs the low-rank update of its own LoRA.
//
// The factors are so small that one thread takes a few tokens through both, and the op is a single phase.
#include <vector>

#include "runtime/op.h"
#include "vectors/tiles.h"

namespace atom {
namespace {

constexpr int64_t kTokensPerItem = 4 * kDotInputs;
constexpr int kOutputVectors = 3;

// The vector of a row that starts at `column`, with zeros past the row's end.
template <class T>
ATOM_INLINE Vec load_at(const Tensor& factor, int64_t row, int64_t column) {
  const T* from = reinterpret_cast<const T*>(factor.at(row)) + column;
  return column + kLanes <= factor.width() ? load(from) : load_first(from, factor.width() - column);
}

struct LowRank {
  explicit LowRank(const AtomLowRank& given)
      : down(given.down), up(given.up), scale(given.scale), lora(given.lora), first_output(given.first_output) {}

  int64_t rank() const { return down.shape[0]; }

  Tensor down, up;
  float scale;
  int64_t lora, first_output;
};

class AddLowRank final : public Op {
 public:
  AddLowRank(const Tensor& out, const Tensor& x, const Tensor& token_loras, const AtomLowRank* updates,
             int64_t num_updates)
      : out_(out), x_(x), token_loras_(token_loras), updates_(updates, updates + num_updates) {
    x.expect_floats("x", {kAny, kAny});
    out.expect_floats("out", {x.shape[0], kAny});
    token_loras.expect_integers("token_loras", {x.shape[0]});
    for (size_t i = 0; i < updates_.size(); i++) check(i);
  }

  void run(Team& team) const override {
    std::vector<Item> items;
    for (const LowRank& update : updates_)
      for (int64_t token = 0; token < x_.shape[0]; token++) {
        if (token_loras_.integer(token) != update.lora) continue;
        if (items.empty() || items.back().update != &update || items.back().num_tokens == kTokensPerItem)
          items.push_back({.update = &update, .num_tokens = 0, .tokens = {}});
        items.back().tokens[items.back().num_tokens++] = token;
      }
    team.for_each(items.size(), [&](int64_t index) { run_item(items[index]); });
  }

 private:
  // Some tokens of one LoRA, and one of its updates.
  struct Item {
    const LowRank* update;
    int64_t num_tokens;
    int64_t tokens[kTokensPerItem];
  };

  void check(size_t index) const {
    const LowRank& update = updates_[index];
    update.down.expect_floats("down", {kAny, x_.width()});
    update.up.expect_floats("up", {update.rank(), kAny});
    require(update.down.dtype == update.up.dtype, "down and up must have the same dtype");
    const int64_t end = update.first_output + update.up.width();
    require(update.first_output >= 0 && end <= out_.width(), "an update reaches past the ", out_.width(), " outputs");
    for (const LowRank& other : std::span(updates_).first(index))
      require(other.lora != update.lora || other.first_output >= end ||
                  other.first_output + other.up.width() <= update.first_output,
              "two updates of one LoRA share outputs");
  }

  void run_item(const Item& item) const {
    const LowRank& update = *item.update;
    with_float_type(update.down.dtype, [&]<class T>(T) {
      for (int64_t done = 0; done < item.num_tokens; done += kDotInputs)
        with_count<kDotInputs>(item.num_tokens - done, [&](auto inputs) {
          Scratch scratch;
          const int64_t stride = round_up(update.rank(), kDotRows);
          float* latents = scratch.floats(inputs * stride);
          project_down<T, inputs>(update, item.tokens + done, latents, stride);
          add_up<T, inputs>(update, item.tokens + done, latents, stride);
        });
    });
  }

  template <class T, int inputs>
  void project_down(const LowRank& update, const int64_t* tokens, float* latents, int64_t stride) const {
    const int64_t width = x_.width();
    Scratch scratch;
    float* x[inputs];
    for (int i = 0; i < inputs; i++) widen(x_.dtype, x_.at(tokens[i]), width, x[i] = scratch.floats(width));
    const Tensor down = update.down;
    const int64_t last_row = update.rank() - 1;
    for (int64_t row = 0; row <= last_row; row += kDotRows) {
      DotTile<inputs> tile;
      for (int64_t k = 0; k < width; k += kLanes)
        tile.add([&](int i) { return load(x[i] + k); },
                 [&](int r) { return load_at<T>(down, std::min(row + r, last_row), k); });
      for (int i = 0; i < inputs; i++) write(latents + i * stride + row, tile.totals(i) * update.scale);
    }
  }

  template <class T, int inputs>
  void add_up(const LowRank& update, const int64_t* tokens, const float* latents, int64_t stride) const {
    const Tensor up = update.up;
    const int64_t width = up.width();
    const int64_t padded_width = round_up(width, kLanes);
    Scratch scratch;
    float* sums = scratch.floats(inputs * padded_width);
    for (int i = 0; i < inputs; i++)
      widen(out_.dtype, out_.at(tokens[i], update.first_output), width, sums + i * padded_width);
    for (int64_t column = 0; column < width; column += kOutputVectors * kLanes)
      with_count<kOutputVectors>((padded_width - column) / kLanes, [&](auto vectors) {
        OuterTile<inputs, vectors> tile;
        tile.load_from(sums + column, padded_width);
        for (int64_t row = 0; row < update.rank(); row++) {
          ATOM_UNROLL for (int v = 0; v < vectors.value; v++) {
            const Vec weights = load_at<T>(up, row, column + v * kLanes);
            ATOM_UNROLL for (int i = 0; i < inputs; i++)
              tile.acc[i][v] += latents[i * stride + row] * weights;
          }
        }
        tile.store_to(sums + column, padded_width);
      });
    for (int i = 0; i < inputs; i++)
      narrow(sums + i * padded_width, width, out_.dtype, out_.at(tokens[i], update.first_output));
  }

  Tensor out_, x_, token_loras_;
  std::vector<LowRank> updates_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_add_low_rank(AtomTensor out, AtomTensor x, AtomTensor token_loras, const AtomLowRank* updates,
                              int64_t num_updates) {
  return atom::create<atom::AddLowRank>(out, x, token_loras, updates, num_updates);
}
