// Which builds this CPU can run. CMakeLists.txt has the instructions that each one uses.
#include <sys/auxv.h>

#include <string_view>

#include "runtime/boundary.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace {

// Some compilers cannot ask about it by name.
bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
}

// Also asks Linux for the tile registers, without which their first use ends the process.
bool may_use_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBf16TileAndInt8) == kBf16TileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace
#endif

bool atom_cpu_runs(const char* name) {
  const std::string_view isa = name;
#if defined(__x86_64__)
  // Every CPU with these two also has F16C, which some compilers cannot ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool avx512vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  const bool avx512bf16 = avx512vnni && __builtin_cpu_supports("avx512bf16");
  if (isa == "avx2") return avx2;
  if (isa == "avxvnni") return avx2 && has_avx_vnni();
  if (isa == "avx512") return avx512;
  if (isa == "avx512vnni") return avx512vnni;
  if (isa == "avx512bf16") return avx512bf16;
  if (isa == "amx") return avx512bf16 && may_use_amx();
#elif defined(__aarch64__)
  const bool dotprod = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
  if (isa == "dotprod") return dotprod;
  if (isa == "i8mm") return dotprod && getauxval(AT_HWCAP2) & HWCAP2_I8MM;
#endif
  return isa == "portable";
}
