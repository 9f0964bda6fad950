cmake_minimum_required(VERSION 3.18)
project(atom_cpu LANGUAGES CXX)

find_package(OpenMP REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)

# Each instruction set is a whole library, and Python loads one of them. Within a single library the
# linker could hand an AVX-512 copy of an inline function to the portable path.
function(add_kernels isa)
  add_library(atom_${isa} MODULE ${sources})
  target_include_directories(atom_${isa} PRIVATE csrc src/atom_core/kernels/cpu)
  target_precompile_headers(atom_${isa} PRIVATE <algorithm> <cmath> <span> <vector> csrc/runtime/boundary.h csrc/vectors/vec.h)
  target_compile_features(atom_${isa} PRIVATE cxx_std_20)
  target_compile_options(atom_${isa} PRIVATE -O3 -ffp-contract=fast -fno-math-errno -Wall -Wextra -Werror=switch ${ARGN})
  target_link_libraries(atom_${isa} PRIVATE OpenMP::OpenMP_CXX)
  target_link_options(atom_${isa} PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/csrc/exports.map)
  if(ATOM_SANITIZE)
    target_compile_options(atom_${isa} PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(atom_${isa} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS atom_${isa} LIBRARY DESTINATION atom_core/kernels/cpu)
endfunction()

if(ATOM_EMULATE_AVX512)
  # For tests: AVX-512's vector width, tile shapes and bfloat16 products, in instructions that any CPU runs.
  add_kernels(avx512 -DATOM_EMULATE_AVX512 -O1 -Wno-psabi)
  return()
endif()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=skylake-avx512)
  add_kernels(avx512 ${avx512})
  add_kernels(avx512bf16 ${avx512} -mavx512bf16)
endif()
