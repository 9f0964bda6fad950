// Which builds this CPU can run. CMakeLists.txt has the instructions that each one uses.
#include <string_view>

#include "runtime/boundary.h"

bool atom_cpu_runs(const char* name) {
  const std::string_view isa = name;
#if defined(__x86_64__)
  // Every CPU with these two also has F16C, which some compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (isa == "avx2") return avx2;
  if (isa == "avx512") return avx512;
  if (isa == "avx512bf16") return avx512 && __builtin_cpu_supports("avx512bf16");
#endif
  return isa == "portable";
}
