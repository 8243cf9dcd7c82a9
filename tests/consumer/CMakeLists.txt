# Another project that uses packdot as docs/library.md says, and sets nothing else.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES CXX)

add_subdirectory(../.. packdot)

add_library(example OBJECT ${EXAMPLE})
target_link_libraries(example PRIVATE packdot_models)
# Lets the test compile the example without building the library a second time.
set_target_properties(example PROPERTIES OPTIMIZE_DEPENDENCIES ON)

add_executable(consumer)
target_link_libraries(consumer PRIVATE example)
