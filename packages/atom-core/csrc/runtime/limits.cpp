// One trial of each of this machine's limits: bytes read from memory, and float32 operations, per second.
#include <omp.h>

#include <atomic>

#include "runtime/tensor.h"
#include "vectors/lanes.h"

namespace atom {
namespace {

// So that the work stays. GCC drops a parallel loop that writes only locals, even volatile ones.
volatile std::atomic<float> kept_result;

template <class Work>
double seconds_on(int64_t num_threads, Work work) {
  const double start = omp_get_wtime();
#pragma omp parallel for num_threads(num_threads)
  for (int64_t thread = 0; thread < num_threads; thread++) kept_result = sum(work(thread));
  return omp_get_wtime() - start;
}

template <int streams>
double read_rate(const Tensor& memory, int64_t num_threads) {
  constexpr int64_t kBurst = 4;
  const int64_t length = memory.width() * memory.item_size / sizeof(Vec) / num_threads / streams;
  const double seconds = seconds_on(num_threads, [&](int64_t thread) {
    const char* first = memory.data + thread * streams * length * sizeof(Vec);
    Bits seen{};
    for (int64_t i = 0; i + kBurst <= length; i += kBurst) {
      ATOM_UNROLL for (int j = 0; j < kBurst * streams; j++)
        seen |= read<Bits>(first + (j / kBurst * length + i + j % kBurst) * sizeof(Vec));
    }
    return Vec(seen);
  });
  return num_threads * streams * length * sizeof(Vec) / seconds;
}

double arithmetic_rate(int64_t num_threads) {
  constexpr int64_t kSteps = 30'000'000;
  constexpr int64_t kIndependent = kRegisters - 4;
  const double seconds = seconds_on(num_threads, [](int64_t thread) {
    const Vec half = splat(0.5f + thread * 1e-4f);
    Vec values[kIndependent];
    ATOM_UNROLL for (int i = 0; i < kIndependent; i++)
      values[i] = half + float(i);
    for (int64_t step = 0; step < kSteps; step++) {
      ATOM_UNROLL for (int i = 0; i < kIndependent; i++)
        values[i] = values[i] * half + half;
    }
    Vec total{};
    ATOM_UNROLL for (int i = 0; i < kIndependent; i++)
      total += values[i];
    return total;
  });
  return 2.0 * kLanes * kIndependent * kSteps * num_threads / seconds;
}

}  // namespace
}  // namespace atom

// CPUs differ in how many streams at once it takes to saturate their prefetchers.
double atom_read_rate(AtomTensor memory, int64_t num_threads) {
  using atom::read_rate;
  return std::max(
      {read_rate<2>(memory, num_threads), read_rate<4>(memory, num_threads), read_rate<8>(memory, num_threads)});
}

double atom_arithmetic_rate(int64_t num_threads) { return atom::arithmetic_rate(num_threads); }
