// Prints this machine's two limits: bytes read from memory per second, and float32 operations per second.
#include <omp.h>

#include <algorithm>
#include <cstdio>
#include <vector>

#include "simd.h"

using namespace atom;

namespace {

volatile float keep;

template <class Work>
double seconds_on_all_threads(Work work) {
  const double start = omp_get_wtime();
#pragma omp parallel
  keep = sum(work(omp_get_thread_num(), omp_get_num_threads()));
  return omp_get_wtime() - start;
}

// CPUs differ in how many streams at once it takes to saturate their prefetchers.
template <int streams>
double bytes_per_second(const std::vector<Vec>& memory) {
  return memory.size() * sizeof(Vec) / seconds_on_all_threads([&](int thread, int threads) {
           const size_t length = memory.size() / threads / streams;
           const Vec* first = memory.data() + thread * streams * length;
           Bits seen{};
           for (size_t i = 0; i + 4 <= length; i += 4) ATOM_UNROLL
             for (int j = 0; j < 4 * streams; j++) seen |= Bits(first[j / 4 * length + i + j % 4]);
           return Vec(seen);
         });
}

double operations_per_second() {
  constexpr int64_t kSteps = 30'000'000, kIndependent = kRegisters - 4;
  return 2.0 * kLanes * kIndependent * kSteps * omp_get_max_threads() / seconds_on_all_threads([](int thread, int) {
           const Vec half = splat(0.5f + thread * 0.001f);
           Vec values[kIndependent], total{};
           ATOM_UNROLL for (int i = 0; i < kIndependent; i++)
             values[i] = half + float(i);
           for (int64_t step = 0; step < kSteps; step++) ATOM_UNROLL
             for (int i = 0; i < kIndependent; i++) values[i] = values[i] * half + half;
           ATOM_UNROLL for (int i = 0; i < kIndependent; i++)
             total += values[i];
           return total;
         });
}

}  // namespace

int main() {
  const std::vector<Vec> memory((1 << 30) / sizeof(Vec), splat(1.0f));
  double bandwidth = 0, arithmetic = 0;
  for (int repeat = 0; repeat < 7; repeat++) {
    bandwidth = std::max({bandwidth, bytes_per_second<1>(memory), bytes_per_second<2>(memory),
                          bytes_per_second<4>(memory), bytes_per_second<8>(memory)});
    arithmetic = std::max(arithmetic, operations_per_second());
  }
  std::printf("%g %g\n", bandwidth, arithmetic);
}
