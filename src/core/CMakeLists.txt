packdot_layer(core
  SOURCES digest.cpp file_range.cpp hadamard.cpp interrupt.cpp memory.cpp sizes.cpp tensor.cpp
          warning.cpp
  USES fmt::fmt)
target_link_libraries(packdot_core PRIVATE packdot::xxhash)
target_compile_features(packdot_core PUBLIC cxx_std_20)

if(EMSCRIPTEN)
  target_sources(packdot_core PRIVATE browser.cpp)
else()
  target_sources(packdot_core PRIVATE fork.cpp memory_budget.cpp parallel.cpp)
  if(APPLE)
    target_sources(packdot_core PRIVATE os_macos.cpp)
  else()
    target_sources(packdot_core PRIVATE cgroup.cpp os_linux.cpp)
  endif()
  target_link_libraries(packdot_core PUBLIC OpenMP::OpenMP_CXX)
endif()
