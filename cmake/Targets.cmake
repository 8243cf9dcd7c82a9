# packdot_layer(NAME SOURCES ... [USES ...]): one layer of the library, as packdot_NAME. It links
# only what it names, which keeps the layers in order.
function(packdot_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_library(packdot_${name} STATIC ${arg_SOURCES})
  target_include_directories(packdot_${name}
    PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(packdot_${name} PUBLIC ${arg_USES})
  # Kernels are divided into units on purpose, and newer versions of CMake would join those too.
  list(FILTER arg_SOURCES INCLUDE REGEX "\\.cu$")
  set_property(SOURCE ${arg_SOURCES} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# packdot_front_end(TARGET LAYER...): links layers to the command or to a language's bindings, which
# get the public headers and frontend/, but not the layers' own include path with src/ on it.
function(packdot_front_end target)
  # Before CMake 3.24, LINK_ONLY works only in an interface.
  add_library(${target}_layers INTERFACE)
  foreach(layer ${ARGN})
    target_link_libraries(${target}_layers INTERFACE $<LINK_ONLY:${layer}>)
  endforeach()
  target_link_libraries(${target} PRIVATE ${target}_layers fmt::fmt)
  target_include_directories(${target}
    PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/frontend)
endfunction()

# packdot_test(NAME SOURCES ... USES ... [LABELS ...]): a GoogleTest program, as test_NAME.
function(packdot_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES;LABELS")
  add_executable(test_${name} ${arg_SOURCES})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(test_${name} PRIVATE ${arg_USES} GTest::gtest_main)
  # Optimising assertion macros takes far longer than running them.
  target_compile_options(test_${name} PRIVATE $<$<CONFIG:Release>:-O1>)
  if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=address")
    # The library is what is being checked. Checks in the tests' own loops would triple their time.
    target_compile_options(test_${name} PRIVATE -fno-sanitize=address,undefined)
  endif()
  if(NOT arg_LABELS)
    set(arg_LABELS unit)
  endif()
  gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR} PROPERTIES LABELS "${arg_LABELS}")
endfunction()
