packdot_test(models
  SOURCES denoiser_test.cpp evaluation_test.cpp generate_test.cpp kv_cache_test.cpp
          language_model_test.cpp sparse_test.cpp tiny_model.cpp vae_test.cpp
  USES packdot_models)

# The manual's example is compiled from the page itself, so that the two cannot drift apart.
set(page ${PROJECT_SOURCE_DIR}/docs/library.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
string(REGEX MATCH "```cpp\n([^`]*)```" example "${text}")
file(CONFIGURE OUTPUT library_example.cpp CONTENT "@CMAKE_MATCH_1@" @ONLY)
add_executable(library_example ${CMAKE_CURRENT_BINARY_DIR}/library_example.cpp)
target_link_libraries(library_example PRIVATE packdot_models)
add_test(NAME Manual.LibraryExample COMMAND library_example)
add_test(NAME Manual.AsASubdirectory COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${PROJECT_SOURCE_DIR}/tests/consumer ${PROJECT_BINARY_DIR}/consumer
  --build-generator ${CMAKE_GENERATOR} --build-target example
  --build-options -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DPACKDOT_CUDA=${PACKDOT_HAS_CUDA}
    -DEXAMPLE=${CMAKE_CURRENT_BINARY_DIR}/library_example.cpp
    -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON -DCMAKE_DISABLE_FIND_PACKAGE_CURL=ON)
set_tests_properties(Manual.LibraryExample Manual.AsASubdirectory PROPERTIES LABELS unit)
