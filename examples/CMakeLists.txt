# A project of its own, as yours would be. It uses an installed packdot, or with
# -DPACKDOT_GIT=URL fetches and builds one.
cmake_minimum_required(VERSION 3.22)
project(packdot_examples LANGUAGES C CXX)

if(PACKDOT_GIT)
  include(FetchContent)
  FetchContent_Declare(packdot GIT_REPOSITORY ${PACKDOT_GIT} GIT_TAG main)
  FetchContent_MakeAvailable(packdot)
else()
  find_package(packdot 0.1 REQUIRED)
endif()

add_executable(answer answer.c)
target_link_libraries(answer PRIVATE packdot::packdot)

add_executable(attend attend.cpp)
target_link_libraries(attend PRIVATE packdot::packdot)
