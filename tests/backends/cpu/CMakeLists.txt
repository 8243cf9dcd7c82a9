packdot_test(cpu SOURCES cpu_test.cpp USES packdot_runtime LABELS ops)
