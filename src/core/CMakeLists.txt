packdot_layer(core
  SOURCES cgroup.cpp digest.cpp file_range.cpp hadamard.cpp interrupt.cpp memory.cpp parallel.cpp
          tensor.cpp
  USES fmt::fmt OpenMP::OpenMP_CXX)
target_compile_features(packdot_core PUBLIC cxx_std_20)
