find_package(hwy 1.0.3 CONFIG REQUIRED)

packdot_layer(cpu SOURCES backend.cpp repack.cpp team.cpp USES packdot_ops)

# Compiles the kernels into the namespace `name`. No -m flag is involved: simd.h widens the
# instruction set for the kernels alone, so shared inline functions stay fit for any processor.
function(packdot_cpu_target name)
  if(PACKDOT_CPU_TARGET AND NOT name STREQUAL PACKDOT_CPU_TARGET)
    return()
  endif()
  add_library(packdot_cpu_${name} OBJECT
    attention.cpp elementwise.cpp embed.cpp linear.cpp linear_dense.cpp linear_integer.cpp rope.cpp
    convolution.cpp group_norm.cpp indexer.cpp page_reader.cpp pages.cpp shortlist.cpp target.cpp
    causal_convolution.cpp delta_net.cpp experts.cpp float_index.cpp head_linear.cpp residual.cpp
    lora.cpp route.cpp transposed_linear.cpp wide_attention.cpp)
  target_compile_definitions(packdot_cpu_${name} PRIVATE PACKDOT_TARGET=${name} ${ARGN})
  target_link_libraries(packdot_cpu_${name} PRIVATE packdot_ops hwy::hwy)
  # In one unit, the kernels would compete for the compiler's budget of inlining.
  set_target_properties(packdot_cpu_${name} PROPERTIES UNITY_BUILD OFF)
  target_sources(packdot_cpu PRIVATE $<TARGET_OBJECTS:packdot_cpu_${name}>)
  if(PACKDOT_NEON IN_LIST ARGN)
    # Here g++ reorders instructions before it assigns registers, which makes the kernels spill.
    target_compile_options(packdot_cpu_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  endif()
endfunction()

packdot_cpu_target(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  packdot_cpu_target(avx2 PACKDOT_AVX2)
  packdot_cpu_target(avx512 PACKDOT_AVX512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  packdot_cpu_target(neon PACKDOT_NEON)
  packdot_cpu_target(i8mm PACKDOT_NEON PACKDOT_I8MM)
endif()
if(PACKDOT_CPU_TARGET)
  if(NOT TARGET packdot_cpu_${PACKDOT_CPU_TARGET})
    message(FATAL_ERROR "${PACKDOT_CPU_TARGET} is no SIMD target of ${CMAKE_SYSTEM_PROCESSOR}")
  endif()
  target_compile_definitions(packdot_cpu PRIVATE
    PACKDOT_ONLY_TARGET=${PACKDOT_CPU_TARGET} PACKDOT_ONLY_NAME="${PACKDOT_CPU_TARGET}")
endif()
target_link_libraries(packdot_cpu PRIVATE hwy::hwy)
