packdot_layer(runtime
  SOURCES backends.cpp device.cpp page_pool.cpp
  USES packdot_cpu packdot_reference)

if(PACKDOT_HAS_CUDA)
  target_link_libraries(packdot_runtime PUBLIC packdot_cuda)
  set_property(SOURCE backends.cpp PROPERTY COMPILE_DEFINITIONS PACKDOT_WITH_CUDA)
endif()
