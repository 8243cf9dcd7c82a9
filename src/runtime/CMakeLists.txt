packdot_layer(runtime
  SOURCES backends.cpp device.cpp kv_cache.cpp kv_options.cpp matrices.cpp offload.cpp own_index.cpp relay.cpp
          page_pool.cpp page_tables.cpp paged_attention.cpp pool_plan.cpp program_builder.cpp single_pass_cache.cpp
          state_pool.cpp kv/attention.cpp kv/page_cache.cpp kv/page_call.cpp kv/shortlist.cpp
          kv/steps.cpp kv/trace.cpp
  USES packdot_reference)

if(NOT EMSCRIPTEN)
  target_link_libraries(packdot_runtime PUBLIC packdot_cpu)
endif()

if(PACKDOT_HAS_CUDA)
  target_link_libraries(packdot_runtime PUBLIC packdot_cuda)
  set_property(SOURCE backends.cpp APPEND PROPERTY COMPILE_DEFINITIONS PACKDOT_WITH_CUDA)
endif()
if(PACKDOT_WEBGPU)
  target_link_libraries(packdot_runtime PUBLIC packdot_webgpu)
  set_property(SOURCE backends.cpp APPEND PROPERTY COMPILE_DEFINITIONS PACKDOT_WITH_WEBGPU)
endif()
