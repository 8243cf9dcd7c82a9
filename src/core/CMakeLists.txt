packdot_layer(core SOURCES memory.cpp parallel.cpp tensor.cpp USES fmt::fmt OpenMP::OpenMP_CXX)
