packdot_test(runtime SOURCES page_pool_test.cpp runtime_test.cpp USES packdot_runtime)
packdot_test(kv_attention SOURCES kv_attention_test.cpp kv_cache_test.cpp USES packdot_runtime)
