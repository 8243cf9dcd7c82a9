packdot_test(models
  SOURCES evaluation_test.cpp generate_test.cpp language_model_test.cpp tiny_model.cpp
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
set_tests_properties(Manual.LibraryExample PROPERTIES LABELS unit)
