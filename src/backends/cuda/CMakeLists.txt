set(shards 13)

# shard_units(OUT FAMILY HEADER [COUNT]): the translation units that instantiate a family of kernels.
# There is one for each shard, or just COUNT for kernels that compile faster than their headers.
function(shard_units out family header)
  set(count ${shards})
  if(ARGC GREATER 3)
    set(count ${ARGV3})
  endif()
  math(EXPR last_unit "${count} - 1")
  math(EXPR last_shard "${shards} - 1")
  foreach(first RANGE ${last_unit})
    set(instances "")
    foreach(shard RANGE ${first} ${last_shard} ${count})
      string(APPEND instances "template ${family} kernels_in_shard<${family}, ${shard}>(SchemeId);\n")
    endforeach()
    set(unit ${CMAKE_CURRENT_BINARY_DIR}/${family}_${first}.cu)
    file(CONFIGURE OUTPUT ${unit} CONTENT [[
#include "backends/cuda/kernels/@header@"

namespace packdot::cuda {
@instances@}
]])
    list(APPEND units ${unit})
  endforeach()
  set(${out} ${units} PARENT_SCOPE)
endfunction()

# These use instructions that only sm_90 has, whatever architectures the rest is built for.
shard_units(gemm_units GemmKernels hopper/gemm_shard.cuh)
shard_units(matvec_units MatvecKernels hopper/matvec_shard.cuh)
shard_units(transposed_gemm_units TransposedGemmKernels hopper/transposed_shard.cuh 2)
packdot_layer(hopper_kernels
  SOURCES kernels/hopper/by_block.cu kernels/hopper/flash.cu kernels/hopper/folded_gemm.cu kernels/hopper/integer_matvec.cu kernels/hopper/picks.cu
          kernels/hopper/lora.cu kernels/hopper/scores.cu kernels/hopper/step.cu kernels/hopper/token_step.cu ${gemm_units} ${matvec_units}
          ${transposed_gemm_units}
  USES packdot_ops CUDA::cudart_static)
set_target_properties(packdot_hopper_kernels PROPERTIES CUDA_ARCHITECTURES OFF)
# ccache takes the short spelling, -gencode, for a debug option that ties it to the build folder.
target_compile_options(packdot_hopper_kernels PRIVATE --generate-code=arch=compute_90a,code=sm_90a)
target_compile_definitions(packdot_hopper_kernels PUBLIC PACKDOT_CUDA_SHARDS=${shards})

shard_units(portable_units SchemeKernels shard.cuh)
shard_units(transposed_units TransposedKernels transposed_shard.cuh 2)
packdot_layer(cuda
  SOURCES attention.cpp backend.cpp delta_net.cpp elementwise.cpp expert_matvec.cpp experts.cpp fold.cpp gpu.cpp indexer.cpp linear.cpp matmul.cpp
          norm.cpp page_sources.cpp pages.cpp picture.cpp repack.cpp reservations.cpp rope.cpp route.cpp
          select.cpp splits.cpp staging.cpp tile_rows.cpp token_attention.cpp wide_attention.cpp
          causal_convolution.cpp column_attention.cpp float_index.cpp head_linear.cpp residual.cpp lora.cpp kernels/lora.cu
          fetch.cpp matvec.cpp patch_map.cpp step.cpp transposed_linear.cpp kernels/fetch.cu kernels/step.cu
          hopper/by_block.cpp hopper/flash.cpp hopper/folded_gemm.cpp hopper/gemm.cpp hopper/matvec.cpp hopper/tensor_map.cpp
          kernels/attention.cu kernels/compress.cu kernels/elementwise.cu kernels/experts.cu kernels/route.cu kernels/index.cu
          kernels/causal_convolution.cu kernels/column_attention.cu kernels/float_index.cu kernels/residual.cu
          kernels/delta_chunks.cu kernels/delta_scan.cu kernels/delta_step.cu
          kernels/norm.cu kernels/pages.cu kernels/picture.cu kernels/rope.cu kernels/sample.cu kernels/scores.cu
          kernels/select.cu kernels/token_attention.cu kernels/wide_attention.cu ${portable_units}
          kernels/transposed_passes.cu ${transposed_units}
  USES packdot_hopper_kernels)
set_source_files_properties(kernels/compress.cu kernels/sample.cu PROPERTIES COMPILE_OPTIONS --fmad=false)

foreach(target packdot_cuda packdot_hopper_kernels)
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_STANDARD_REQUIRED ON)
  # Host and device code share the constexpr functions that describe layouts.
  target_compile_options(${target} PRIVATE
    $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)
endforeach()
