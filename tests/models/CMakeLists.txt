# The manual's examples are compiled from the pages themselves, so that the two cannot drift apart.
function(extract_example name)
  set(page ${PROJECT_SOURCE_DIR}/docs/${name}.md)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
  file(READ ${page} text)
  string(REGEX MATCH "```cpp\n([^`]*)```" example "${text}")
  file(CONFIGURE OUTPUT ${name}_example.cpp CONTENT "@CMAKE_MATCH_1@" @ONLY)
endfunction()

function(manual_example name)
  extract_example(${name})
  add_executable(${name}_example ${CMAKE_CURRENT_BINARY_DIR}/${name}_example.cpp)
  target_link_libraries(${name}_example PRIVATE packdot_models ${ARGN})
endfunction()

extract_example(families)
packdot_test(models
  SOURCES denoiser_test.cpp draft_test.cpp evaluation_test.cpp families_test.cpp family_passes_test.cpp
          generate_test.cpp kv_cache_test.cpp language_model_test.cpp layer_split_test.cpp memory_test.cpp placement_test.cpp
          range_test.cpp sparse_test.cpp recurrent_test.cpp tiny_model.cpp vae_test.cpp window_test.cpp
          ${CMAKE_CURRENT_BINARY_DIR}/families_example.cpp
  USES packdot_models)

manual_example(library)
if(TARGET packdot_png)
  manual_example(images packdot_png)
endif()
add_test(NAME Manual.LibraryExample COMMAND library_example)
add_test(NAME Manual.AsASubdirectory COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${PROJECT_SOURCE_DIR}/tests/consumer ${PROJECT_BINARY_DIR}/consumer
  --build-generator ${CMAKE_GENERATOR} --build-target example
  --build-options -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DPACKDOT_CUDA=${PACKDOT_HAS_CUDA}
    -DEXAMPLE=${CMAKE_CURRENT_BINARY_DIR}/library_example.cpp
    -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON -DCMAKE_DISABLE_FIND_PACKAGE_CURL=ON
    -DCMAKE_DISABLE_FIND_PACKAGE_PNG=ON)
set_tests_properties(Manual.LibraryExample Manual.AsASubdirectory PROPERTIES LABELS unit)
