set(shards 12)
math(EXPR last_shard "${shards} - 1")
foreach(shard RANGE ${last_shard})
  set(unit ${CMAKE_CURRENT_BINARY_DIR}/shard_${shard}.cu)
  file(CONFIGURE OUTPUT ${unit} CONTENT [[
#include "backends/cuda/kernels/shard.cuh"

template packdot::cuda::SchemeKernels packdot::cuda::kernels_in_shard<@shard@>(packdot::SchemeId);
]])
  list(APPEND shard_units ${unit})
endforeach()

packdot_layer(cuda
  SOURCES attention.cpp backend.cpp elementwise.cpp gpu.cpp linear.cpp repack.cpp rope.cpp
          kernels/attention.cu kernels/elementwise.cu kernels/rope.cu ${shard_units}
  USES packdot_ops CUDA::cudart_static)
target_compile_definitions(packdot_cuda PUBLIC PACKDOT_CUDA_SHARDS=${shards})
set_target_properties(packdot_cuda PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
# Host and device code share the constexpr functions that describe layouts.
target_compile_options(packdot_cuda PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)
