# cuda_architectures(OUT): the default of CMAKE_CUDA_ARCHITECTURES, for CMAKE_CUDA_COMPILER.
function(cuda_architectures out)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE local ERROR_QUIET)
  string(REGEX MATCHALL "(1[0-9]|[89])\\.[0-9]" wanted "${local}")
  list(TRANSFORM wanted REPLACE "\\." "")
  if(PACKDOT_CUDA STREQUAL "CHECK")
    set(wanted 80 90)  # between them, they take every branch of the kernels
  elseif(PACKDOT_EVERY_GPU OR NOT wanted)
    set(wanted 80 86 89 90 100 120 newer)
  endif()

  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(each IN LISTS wanted)
    if(known MATCHES "sm_${each}\n")
      list(APPEND chosen ${each}-real)
    else()
      list(APPEND chosen 90-virtual)  # the driver compiles this PTX for any later GPU
    endif()
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  set(${out} ${chosen} PARENT_SCOPE)
endfunction()
