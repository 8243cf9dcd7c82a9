packdot_test(runtime SOURCES runtime_test.cpp USES packdot_runtime)
