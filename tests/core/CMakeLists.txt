packdot_test(core SOURCES cgroup_test.cpp core_test.cpp USES packdot_io)
