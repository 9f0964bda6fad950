// Which builds this CPU can run. Asked of the portable build, before another one is loaded.

extern "C" bool atom_runs_avx2() {
#if defined(__x86_64__)
  // Every CPU with these two also has F16C, which some compilers cannot ask about.
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

extern "C" bool atom_runs_avx512() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#else
  return false;
#endif
}

extern "C" bool atom_runs_avx512bf16() {
#if defined(__x86_64__)
  return atom_runs_avx512() && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}
