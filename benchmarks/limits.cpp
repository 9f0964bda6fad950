// One trial of each of this machine's limits: bytes read from memory, and float32 operations, per second.
#include <omp.h>

#include <algorithm>
#include <vector>

#include "vectors/lanes.h"

using namespace atom;

namespace {

volatile float keep;

template <class Work>
double seconds_on(int threads, Work work) {
  const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
  keep = sum(work(omp_get_thread_num()));
  return omp_get_wtime() - start;
}

template <int streams>
double read_rate(const std::vector<Vec>& memory, int threads) {
  const size_t length = memory.size() / threads / streams;
  const double seconds = seconds_on(threads, [&](int thread) {
    const Vec* first = memory.data() + thread * streams * length;
    Bits seen{};
    for (size_t i = 0; i + 4 <= length; i += 4) {
      ATOM_UNROLL for (int j = 0; j < 4 * streams; j++)
        seen |= Bits(first[j / 4 * length + i + j % 4]);
    }
    return Vec(seen);
  });
  return memory.size() * sizeof(Vec) / seconds;
}

}  // namespace

// CPUs differ in how many streams at once it takes to saturate their prefetchers.
extern "C" double bytes_per_second(int threads) {
  static const std::vector<Vec> memory((1 << 30) / sizeof(Vec), splat(1.0f));
  return std::max({read_rate<2>(memory, threads), read_rate<4>(memory, threads), read_rate<8>(memory, threads)});
}

extern "C" double flops_per_second(int threads) {
  constexpr int64_t kSteps = 30'000'000, kIndependent = kRegisters - 4;
  const double seconds = seconds_on(threads, [](int thread) {
    const Vec half = splat(0.5f + thread * 0.001f);
    Vec values[kIndependent], total{};
    ATOM_UNROLL for (int i = 0; i < kIndependent; i++)
      values[i] = half + float(i);
    for (int64_t step = 0; step < kSteps; step++) {
      ATOM_UNROLL for (int i = 0; i < kIndependent; i++)
        values[i] = values[i] * half + half;
    }
    ATOM_UNROLL for (int i = 0; i < kIndependent; i++)
      total += values[i];
    return total;
  });
  return 2.0 * kLanes * kIndependent * kSteps * threads / seconds;
}
