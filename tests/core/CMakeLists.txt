packdot_test(core SOURCES core_test.cpp USES packdot_core)
