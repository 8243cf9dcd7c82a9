packdot_test(ops
  SOURCES attention_test.cpp checks_test.cpp elementwise_test.cpp harness.cpp linear_case.cpp
          linear_test.cpp pages_test.cpp shortlist_test.cpp reference_test.cpp rope_test.cpp
  USES packdot_runtime
  LABELS ops)
