packdot_test(runtime
  SOURCES kv_cache_test.cpp matrices_test.cpp offload_test.cpp page_pool_test.cpp runtime_test.cpp
  USES packdot_runtime)
packdot_test(kv_attention SOURCES kv_attention_test.cpp page_cache_test.cpp USES packdot_runtime)
