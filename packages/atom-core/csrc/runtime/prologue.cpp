#include "runtime/prologue.h"

#include <algorithm>

namespace atom {
namespace {

constexpr int64_t kElementsWorthAPart = 4096;
constexpr int64_t kPartsPerThread = 4;

// Where a tensor's rows lie, in bytes.
struct Footprint {
  explicit Footprint(const Tensor& tensor) : start(tensor.data), stride(tensor.stride[0] * tensor.item_size) {
    int64_t row_items = 1;
    for (int64_t axis = 1; axis < tensor.rank; axis++) row_items += (tensor.shape[axis] - 1) * tensor.stride[axis];
    first_row_end = start + row_items * tensor.item_size;
    end = first_row_end + (tensor.shape[0] - 1) * stride;
  }

  // Whether these two share memory only between rows of the same index.
  bool agrees_with(const Footprint& other) const {
    if (end <= other.start || other.end <= start) return true;
    const int64_t both_rows = std::max(first_row_end, other.first_row_end) - std::min(start, other.start);
    return stride == other.stride && both_rows <= stride;
  }

  const char *start, *first_row_end, *end;
  int64_t stride;
};

bool rows_line_up(const RowWork& earlier, const RowWork& later) {
  if (!earlier.tensors[0] || !later.tensors[0] || earlier.num_rows != later.num_rows) return false;
  if (later.num_rows == 1) return true;
  for (const Tensor* a : earlier.tensors)
    for (const Tensor* b : later.tensors)
      if (a && *a && b && *b && !Footprint(*a).agrees_with(Footprint(*b))) return false;
  return true;
}

}  // namespace

bool Prologue::can_fuse(const RowWork& work) const {
  return std::ranges::all_of(steps_, [&](const RowWork& step) { return rows_line_up(step, work); });
}

int64_t Prologue::num_parts(int64_t num_threads) const {
  if (empty()) return 0;
  int64_t num_elements = 0;
  for (const RowWork& step : steps_) num_elements += step.num_rows * step.row_size;
  const int64_t worthwhile = std::max<int64_t>(1, num_elements / kElementsWorthAPart);
  return std::min({worthwhile, ceil_div(steps_[0].num_rows, row_unit()), kPartsPerThread * num_threads});
}

void Prologue::run_part(int64_t part, int64_t num_parts) const {
  const int64_t num_rows = steps_[0].num_rows;
  const int64_t unit = row_unit();
  const int64_t num_units = ceil_div(num_rows, unit);
  const int64_t first = num_units * part / num_parts * unit;
  const int64_t end = std::min(num_rows, num_units * (part + 1) / num_parts * unit);
  for (const RowWork& step : steps_) step.body(first, end);
}

int64_t Prologue::row_unit() const { return std::ranges::max_element(steps_, {}, &RowWork::row_unit)->row_unit; }

}  // namespace atom
