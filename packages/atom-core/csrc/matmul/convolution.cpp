// A convolution of images whose channels come last, as a matmul: a pixel is a token, and its window is that token's
// row. Each item takes one tile of pixels. Filters that the direct microkernel does not take meet a copy of its
// windows.
#include <vector>

#include "matmul/direct.h"
#include "runtime/op.h"

namespace atom {
namespace {

constexpr int64_t kTilePixels = 256;
constexpr int64_t kMaxTileHeight = 16;
constexpr int64_t kItemsPerThread = 4;
constexpr int64_t kMaxWindow = 64;  // of any of its measures, so that no size overflows

// A rectangle of one image's pixels.
struct Tile {
  int64_t image, top, left, height, width;

  int64_t num_pixels() const { return height * width; }
};

class Convolution final : public Op {
 public:
  Convolution(const Tensor& out, const Tensor& x, const AtomMatrix& filters, AtomWindow window, const Tensor& addend)
      : out_(out), x_(x), addend_(addend), filters_(filters), window_(window) {
    for (int64_t measure : {window.size, window.stride, window.upscale, window.padding + 1})
      require(measure > 0 && measure <= kMaxWindow, "a window's size, stride, padding or upscale is out of range");
    x.expect_floats("x", {kAny, kAny, kAny, kAny});
    filters_.check("filters", kAny, window.size * window.size * x.width());
    out.expect_floats("out", {x.shape[0], output_side(x.shape[1]), output_side(x.shape[2]), filters_.rows()});
    if (addend) addend.expect_floats("addend", {out.shape[0], out.shape[1], out.shape[2], out.width()});
  }

  void run(Team& team) const override {
    if (out_.shape[0] == 0 || out_.width() == 0) return;
    const int64_t tile_height = even_part(out_.shape[1], kMaxTileHeight);
    const int64_t tile_width = even_part(out_.shape[2], kTilePixels / tile_height);
    const int64_t tiles_down = ceil_div(out_.shape[1], tile_height);
    const int64_t tiles_across = ceil_div(out_.shape[2], tile_width);
    const int64_t num_tiles = out_.shape[0] * tiles_down * tiles_across;
    // Each slice of the outputs gathers its tile again, so there are only as many as keep the threads busy.
    const int64_t slices_wanted = team.size() == 1 ? 1 : ceil_div(kItemsPerThread * team.size(), num_tiles);
    const int64_t row_unit = is_direct() ? kDirectRows : microkernel_for(kTilePixels).block_rows.best;
    const int64_t rows_per_slice = round_up(ceil_div(out_.width(), slices_wanted), row_unit);
    const int64_t num_slices = ceil_div(out_.width(), rows_per_slice);
    team.account([&] { return Account{.name = "convolution", .bytes = filters_.total_bytes()}; });
    team.for_each(num_slices * num_tiles, [&](int64_t item) {
      const int64_t index = item % num_tiles;
      const int64_t top = index / tiles_across % tiles_down * tile_height;
      const int64_t left = index % tiles_across * tile_width;
      const Tile tile{.image = index / (tiles_down * tiles_across),
                      .top = top,
                      .left = left,
                      .height = std::min(tile_height, out_.shape[1] - top),
                      .width = std::min(tile_width, out_.shape[2] - left)};
      const int64_t first_row = item / num_tiles * rows_per_slice;
      const int64_t end_row = std::min(first_row + rows_per_slice, out_.width());
      if (is_direct()) run_directly(tile, first_row, end_row);
      else run_gathered(tile, first_row, end_row);
    });
  }

 private:
  int64_t output_side(int64_t side) const {
    const int64_t padded = side * window_.upscale + 2 * window_.padding;
    require(padded >= window_.size, "the image is smaller than the window");
    return (padded - window_.size) / window_.stride + 1;
  }

  const Microkernel& microkernel_for(int64_t num_pixels) const {
    return choose_microkernel({.matrix = filters_, .x_dtype = x_.dtype, .num_tokens = num_pixels});
  }

  bool is_direct() const { return suits_direct(filters_, x_.width(), x_.dtype); }

  // How many places this many pixels' windows cover, down or across.
  int64_t covered(int64_t pixels) const { return (pixels - 1) * window_.stride + window_.size; }

  // Where a pixel's window starts among the places of its tile.
  int64_t corner(const Tile& tile, int64_t pixel) const {
    return (pixel / tile.width * covered(tile.width) + pixel % tile.width) * window_.stride;
  }

  const char* zero_pixel(Scratch& scratch) const {
    char* zeros = scratch.take<char>(pixel_bytes());
    std::fill_n(zeros, pixel_bytes(), 0);
    return zeros;
  }

  void run_directly(const Tile& tile, int64_t first_row, int64_t end_row) const {
    Scratch scratch;
    const char* zeros = zero_pixel(scratch);
    std::vector<const char*> places;
    for (int64_t down = 0; down < covered(tile.height); down++)
      for (int64_t across = 0; across < covered(tile.width); across++)
        places.push_back(input(tile, down, across, zeros));
    std::vector<int32_t> corners, taps;
    for (int64_t pixel = 0; pixel < tile.num_pixels(); pixel++) corners.push_back(corner(tile, pixel));
    for (int64_t y = 0; y < window_.size; y++)
      for (int64_t x = 0; x < window_.size; x++) taps.push_back(y * covered(tile.width) + x);
    const Windows windows{
        .places = places, .corners = corners, .taps = taps, .channels = x_.width(), .dtype = x_.dtype};
    multiply_direct(windows, filters_, first_row, end_row, [&](const Results& results, int64_t row, int64_t num_rows) {
      write_results(tile, results, row, num_rows);
    });
  }

  void run_gathered(const Tile& tile, int64_t first_row, int64_t end_row) const {
    Scratch scratch;
    const Microkernel& kernel = microkernel_for(tile.num_pixels());
    const Activations windows(kernel.format, tile.num_pixels(), filters_, scratch);
    const char* zeros = zero_pixel(scratch);
    if (is_rounded(kernel.format) && x_.width() % kGroup == 0 && !filters_.order) gather_rounded(tile, zeros, windows);
    else gather(tile, zeros, windows);

    const Results results(tile.num_pixels(), kernel.block_rows.best, scratch);
    for (int64_t row = first_row; row < end_row; row += kernel.block_rows.best) {
      const int64_t num_rows = std::min(kernel.block_rows.best, end_row - row);
      multiply(kernel, {.matrix = filters_, .first_row = row, .num_rows = num_rows, .x = windows, .out = results});
      write_results(tile, results, row, num_rows);
    }
  }

  int64_t pixel_bytes() const { return x_.width() * x_.item_size; }

  // The input at a place among all those that a tile's windows cover.
  const char* input(const Tile& tile, int64_t down, int64_t across, const char* zeros) const {
    const int64_t y = tile.top * window_.stride + down - window_.padding;
    const int64_t x = tile.left * window_.stride + across - window_.padding;
    const bool is_inside = y >= 0 && y < x_.shape[1] * window_.upscale && x >= 0 && x < x_.shape[2] * window_.upscale;
    return is_inside ? x_.at(tile.image, y / window_.upscale, x / window_.upscale) : zeros;
  }

  void gather(const Tile& tile, const char* zeros, const Activations& windows) const {
    Scratch scratch;
    const int64_t row_bytes = window_.size * window_.size * pixel_bytes();
    const int64_t pixels_per_part = windows.tokens_per_part();
    char* rows = scratch.take<char>(pixels_per_part * row_bytes);
    windows.pack_all(x_.dtype, [&](int64_t pixel) {
      const int64_t down = pixel / tile.width * window_.stride;
      const int64_t across = pixel % tile.width * window_.stride;
      char* const row = rows + pixel % pixels_per_part * row_bytes;
      char* to = row;
      for (int64_t y = 0; y < window_.size; y++)
        for (int64_t x = 0; x < window_.size; x++)
          to = std::copy_n(input(tile, down + y, across + x, zeros), pixel_bytes(), to);
      return row;
    });
  }

  // No group spans two pixels, so each input is rounded once for all the windows that it lies in.
  void gather_rounded(const Tile& tile, const char* zeros, const Activations& windows) const {
    Scratch scratch;
    const int64_t height = covered(tile.height);
    const int64_t width = covered(tile.width);
    const Activations inputs(windows.format(), height * width, x_.width(), scratch);
    inputs.pack_all(x_.dtype, [&](int64_t place) { return input(tile, place / width, place % width, zeros); });
    for (int64_t pixel = 0; pixel < tile.num_pixels(); pixel++) {
      RoundedGroup* to = windows.row<RoundedGroup>(pixel);
      for (int64_t y = 0; y < window_.size; y++)
        for (int64_t x = 0; x < window_.size; x++)
          to = std::copy_n(inputs.row<RoundedGroup>(corner(tile, pixel) + y * width + x), x_.width() / kGroup, to);
    }
  }

  void write_results(const Tile& tile, const Results& results, int64_t first_row, int64_t num_rows) const {
    Scratch scratch;
    float* addend = scratch.floats(num_rows);
    for (int64_t y = 0; y < tile.height; y++)
      for (int64_t x = 0; x < tile.width; x++) {
        const auto place_in = [&](const Tensor& images) {
          return images.at(tile.image, tile.top + y, tile.left + x) + first_row * images.item_size;
        };
        for (const Tensor* images : {&out_, &addend_})  // the pixel below is too far for the CPU to guess
          for (int64_t r = 0; *images && r < num_rows; r += kCacheLine / images->item_size)
            prefetch_to_l2(place_in(*images), (images->stride[1] + r) * images->item_size);
        float* sums = results.row(y * tile.width + x);
        if (addend_) {
          widen(addend_.dtype, place_in(addend_), num_rows, addend);
          for (int64_t r = 0; r < num_rows; r += kLanes) store(sums + r, load(sums + r) + load(addend + r));
        }
        narrow(sums, num_rows, out_.dtype, place_in(out_));
      }
  }

  Tensor out_, x_, addend_;
  Matrix filters_;
  AtomWindow window_;
};

}  // namespace
}  // namespace atom

AtomObject* atom_custom_convolve(AtomTensor out, AtomTensor x, AtomMatrix filters, AtomWindow window,
                                 AtomTensor addend) {
  return atom::create<atom::Convolution>(out, x, filters, window, addend);
}
