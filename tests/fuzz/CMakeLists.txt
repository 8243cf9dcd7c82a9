# Without libFuzzer these are only listed for clang-tidy.
add_library(fuzz_support OBJECT EXCLUDE_FROM_ALL support.cpp)
target_link_libraries(fuzz_support PUBLIC packdot_models)
target_include_directories(fuzz_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)

foreach(parser gguf safetensors npy bundle tokenizer template)
  add_executable(fuzz_${parser} EXCLUDE_FROM_ALL ${parser}.cpp)
  target_link_libraries(fuzz_${parser} PRIVATE fuzz_support)
  if(PACKDOT_FUZZ)
    target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
    set_target_properties(fuzz_${parser} PROPERTIES EXCLUDE_FROM_ALL OFF)
  endif()
endforeach()

if(PACKDOT_FUZZ)
  # Coverage of the kernels would slow every test, and guide the search nowhere.
  foreach(layer io text models)
    target_compile_options(packdot_${layer} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()
